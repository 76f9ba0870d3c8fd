"""HMC within each of two modes, and jumps between them.

The modes lie on either side of a plane, and each has its own metric and sites. A jump takes theta
to the like place in the other mode. The random effects cannot be carried along, so it compares
importance estimates with them integrated out, and then picks one particle for each subject. With
the current effects among the particles, that is exact (Andrieu, Doucet and Holenstein 2010).
"""

from copy import copy
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.sampling.kernels.kernel import Info, Kernel, Metric, State, Tuning
from jointfit.sampling.target import Program, Target, log_density

_PARTICLES = 16
_DRAWS_BETWEEN = 2


@compiled
def _shares(program: Program, target: Target, theta: Array, z: Array) -> tuple[Array, Array]:
    own, rest = jax.lax.map(lambda one: log_density(program, target, theta, one)[:2], z)
    return own, rest[0]


class Particles(NamedTuple):
    z: np.ndarray  # [particle, block, effect, subject]
    log_weights: np.ndarray  # [particle, block, subject]
    log_density: float  # of the mode's standardised theta, estimated

    def one_each(self, rng: np.random.Generator) -> np.ndarray:
        chosen = (self.log_weights + rng.gumbel(size=self.log_weights.shape)).argmax(0)
        return np.asarray(np.take_along_axis(self.z, chosen[None, :, None], 0)[0])


class Mode(NamedTuple):
    kernel: Kernel
    tuning: Tuning
    shape: Metric  # theta's mean and a triangular root of its covariance, so that modes line up
    leaving: float = 1.0  # the chance that a jump is tried

    def holds(self, theta: np.ndarray) -> bool:
        assert self.tuning.side is not None
        return bool(self.tuning.side @ theta >= 0)

    def particles(self, theta: np.ndarray, rng: np.random.Generator, z: Array = None) -> Particles:
        kernel = self.kernel
        particles = rng.standard_normal((_PARTICLES, *kernel.z_shape))
        if z is not None:
            particles[0] = z
        own, rest = jax.device_get(_shares(kernel.program, kernel.target, theta, particles))
        logs = np.nan_to_num(own, nan=-1e300, neginf=-1e300) + (particles**2).sum(2) / 2
        most, volume = logs.max(0), np.log(np.diag(self.shape.cholesky)).sum()
        total = (most + np.log(np.exp(logs - most).sum(0))).sum() + rest + volume
        return Particles(particles, logs, float(total))

    def image(self, theta: np.ndarray, other: "Mode") -> np.ndarray:
        return np.asarray(other.shape.theta(self.shape.whiten(theta)))


class Jumping(Kernel):
    """A state's x is in the first mode's metric, and its z under the sites of its own mode."""

    def __init__(self, first: Mode, second: Mode) -> None:
        super().__init__(first.kernel.layout, first.kernel.target)
        self.modes = first, second

    def with_target(self, **parts: Any) -> Self:
        other = copy(self)
        first, second = (m._replace(kernel=m.kernel.with_target(**parts)) for m in self.modes)
        other.modes = first, second
        return other

    def _own_and_other(self, theta: np.ndarray) -> tuple[Mode, Mode]:
        return self.modes if self.modes[0].holds(theta) else self.modes[::-1]

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        kernel, tuning, *_ = self._own_and_other(metric.theta(x))[0]
        own = tuning.metric.whiten(metric.theta(x))
        return kernel.state_at(tuning.metric, own, z)._replace(x=x)

    def _jumped(self, state: State, metric: Metric, rng: np.random.Generator) -> State:
        theta = metric.theta(state.x)
        own, other = self._own_and_other(theta)
        if rng.random() > own.leaving or not other.holds(image := own.image(theta, other)):
            return state
        here, there = own.particles(theta, rng, state.z), other.particles(image, rng)
        gain = there.log_density - here.log_density + np.log(other.leaving / own.leaving)
        if not gain + rng.standard_exponential() > 0:
            return state
        return self.state_at(metric, metric.whiten(image), there.one_each(rng))

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        metric, records, effects = tuning.metric, [], []
        for done in range(0, count, _DRAWS_BETWEEN):
            state = self._jumped(state, metric, rng)
            kernel, own, *_ = self._own_and_other(theta := metric.theta(state.x))[0]
            state, info, b = kernel.advance(
                state._replace(x=own.metric.whiten(theta)),
                own._replace(step=own.step * tuning.step / self.modes[0].tuning.step),
                rng,
                min(_DRAWS_BETWEEN, count - done),
            )
            records.append(info._replace(x=metric.whiten(own.metric.theta(info.x))))
            effects.append(b)
            state = state._replace(x=records[-1].x[-1])
        joined = Info(*map(np.concatenate, zip(*records, strict=True)))
        return state, joined, np.concatenate(effects)
