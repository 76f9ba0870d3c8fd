"""A kernel within each of several modes, and jumps between them.

The modes differ in some associations' signs, and each has its own metric and sites. A jump takes
theta to the like place in another mode. The random effects cannot be carried along, so it compares
importance estimates with them integrated out, and then picks one particle for each subject. With
the current effects among the particles, that is exact (Andrieu, Doucet and Holenstein 2010).
"""

from copy import copy
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.likelihood.population import recoded
from jointfit.sampling.kernels.kernel import Info, Kernel, Metric, State, Tuning, is_on_side
from jointfit.sampling.target import Program, Target, log_density

_PARTICLES = 16
_DRAWS_BETWEEN = 2
_EAGERNESS = 2.0  # the chance of trying a jump to a lighter mode, over its odds
_FEWEST_TRIED = 0.02  # the least such chance, in case the odds are far out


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

    def holds(self, theta: np.ndarray) -> np.ndarray:
        return np.asarray(is_on_side(self.tuning.side, theta))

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
    """A state's x is in the first mode's metric and coordinates. Its z is under the sites of the
    mode that it is in."""

    def __init__(self, modes: list[Mode], weights: np.ndarray) -> None:
        """The `weights` may be rough, since they only decide which jumps are tried."""
        first = modes[0].kernel
        super().__init__(first.layout, first.target._replace(coordinates=first.coordinates))
        self.modes, self.weights, self.uses_gradients = modes, weights, first.uses_gradients
        # Most jumps to a lighter mode would be refused, so fewer are tried.
        odds = weights / np.maximum(weights[:, None], np.finfo(float).tiny)
        chances = np.clip(odds, _FEWEST_TRIED / _EAGERNESS, 1 / _EAGERNESS) * _EAGERNESS
        np.fill_diagonal(chances, 0)
        chances /= np.maximum(chances.sum(1, keepdims=True), 1)
        np.fill_diagonal(chances, np.maximum(1 - chances.sum(1), 0))
        self.proposals = chances  # [from, to]

    @property
    def thinning(self) -> int:
        return self.modes[0].kernel.thinning

    def with_target(self, **parts: Any) -> Self:
        other = copy(self)
        other.modes = [m._replace(kernel=m.kernel.with_target(**parts)) for m in self.modes]
        return other

    def from_mode(self, mode: Mode, theta: np.ndarray) -> np.ndarray:
        """From a mode's coordinates, which differ in the centres' site, to the first mode's."""
        if mode is self.modes[0]:
            return theta
        return recoded(self.form, mode.kernel.coordinates, self.coordinates, theta)

    def _located(self, theta: np.ndarray) -> tuple[int, np.ndarray]:
        """The number of the mode that holds theta, and theta in that mode's coordinates."""
        number = int(np.argmax([mode.holds(theta) for mode in self.modes]))
        if number:
            coordinates = self.modes[number].kernel.coordinates
            theta = recoded(self.form, self.coordinates, coordinates, theta)
        return number, theta

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        number, theta = self._located(metric.theta(x))
        kernel, tuning, _ = self.modes[number]
        return kernel.state_at(tuning.metric, tuning.metric.whiten(theta), z)._replace(x=x)

    def _jumped(self, state: State, metric: Metric, rng: np.random.Generator) -> State:
        origin, theta = self._located(metric.theta(state.x))
        goal = rng.choice(len(self.modes), p=self.proposals[origin])
        old, new = self.modes[origin], self.modes[goal]
        if goal == origin or not new.holds(image := old.image(theta, new)):
            return state
        here, there = old.particles(theta, rng, state.z), new.particles(image, rng)
        log_ratio = there.log_density - here.log_density
        log_ratio += np.log(self.proposals[goal, origin] / self.proposals[origin, goal])
        if not log_ratio + rng.standard_exponential() > 0:
            return state
        x = metric.whiten(self.from_mode(new, image))
        return self.state_at(metric, x, there.one_each(rng))

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        metric, records, effects = tuning.metric, [], []
        shortening = tuning.step / self.modes[0].tuning.step
        for done in range(0, count, _DRAWS_BETWEEN):
            state = self._jumped(state, metric, rng)
            number, theta = self._located(metric.theta(state.x))
            mode = self.modes[number]
            state, info, b = mode.kernel.advance(
                state._replace(x=mode.tuning.metric.whiten(theta)),
                mode.tuning._replace(step=shortening * mode.tuning.step),
                rng,
                min(_DRAWS_BETWEEN, count - done),
            )
            draws = self.from_mode(mode, mode.tuning.metric.theta(info.x))
            records.append(info._replace(x=metric.whiten(draws)))
            effects.append(b)
            state = state._replace(x=records[-1].x[-1])
        joined = Info(*map(np.concatenate, zip(*records, strict=True)))
        return state, joined, np.concatenate(effects)
