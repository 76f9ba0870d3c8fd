"""Draws of θ from the exact prior times the stand-in, by Hamiltonian Monte Carlo.

The data are not read here, so a draw costs microseconds. The prior is kept exact because it need
not be normal: that of a P-spline is a funnel. The paths are `moves.hamiltonian`'s, with no z.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array
from jointfit.sampling.adaptation import StepSize, from_draws
from jointfit.sampling.convergence import Diagnostics
from jointfit.sampling.density import State
from jointfit.sampling.marginal.coordinates import Plain, plain_point
from jointfit.sampling.marginal.stand_in import StandIn
from jointfit.sampling.metric import Metric
from jointfit.sampling.moves.hamiltonian import Momentum, move_along_path
from jointfit.sampling.settings import Settings
from jointfit.structure.coordinates import Coordinates
from jointfit.structure.form import Form

_BATCH = 20  # draws of each chain in one compiled call
_STAGES = (5, 10, 5)  # of warm-up, in batches. The metric is renewed between them.
_WHITE_DRAWS_PER_PARAMETER = 10  # for which Laplace's approximation counts, in that renewal
_FIRST_STEP, _LARGEST_STEP = 0.5, 1.0
_ACCEPTANCE = 0.95  # Steps are so cheap that they may as well be short.
# A path of a quarter turn gives an independent draw from a normal. It varies, to suit other shapes.
_PATH = (0.35 * np.pi, 0.75 * np.pi)
_DIVERGENT = 1000.0  # an error in the energy, as in Stan
_MOST_SHORTENINGS = 3  # of the step, by half, after a divergence
_DISPERSION = 1.5  # of the starting points, in posterior SDs
_FIRST_GOAL = 500  # draws of each chain


class Kept(NamedTuple):
    """Each is [chain, draw, ...]."""

    x: Array
    log_density: Array
    energy: Array
    error: Array  # in the energy, over the path
    steps: Array


class Target(NamedTuple):
    coordinates: Coordinates
    inverse: Array  # of their matrix
    stand_in: Any  # a StandIn, or whatever else has its `log_likelihood`
    metric: Metric


def transitions(
    form: Form, target: Target, x: Array, step: Array, noise: tuple[Array, Array, Array]
) -> Kept:
    """The noise is momenta, exponential thresholds and numbers of steps, by draw and chain."""

    def log_density(x: Array) -> Array:
        plain, log_prior = plain_point(
            form, target.coordinates, target.inverse, target.metric.theta(x)
        )
        return log_prior + target.stand_in.log_likelihood(plain)

    def transition(x: Array, momentum: Array, threshold: Array, steps: Array) -> Kept:
        none = jnp.zeros(0)
        path = move_along_path(
            State(x, none, none, none, none, grad_x=x, grad_z=none),
            gradient=lambda x, z: (jax.grad(log_density)(x), z),
            momentum=Momentum(momentum, none),
            step=step,
            steps=steps,
            pace=None,
        )
        before, after = jax.vmap(log_density)(jnp.stack([x, path.state.x]))
        error = before - after - path.log_ratio
        is_accepted = error < threshold
        energy = 0.5 * momentum @ momentum - before
        here = jnp.where(is_accepted, path.state.x, x)
        return Kept(here, jnp.where(is_accepted, after, before), energy, error, steps)

    def of_chains(x: Array, noise: tuple[Array, Array, Array]) -> tuple[Array, Kept]:
        kept = jax.vmap(transition)(x, *noise)
        return kept.x, kept

    return jax.tree.map(lambda x: x.swapaxes(0, 1), jax.lax.scan(of_chains, x, noise)[1])  # type: ignore[no-any-return]


_compiled_transitions = compiled(transitions, optimised=False)


class Drawn(NamedTuple):
    theta: np.ndarray  # [chain, draw, coordinate]
    values: np.ndarray
    stats: dict[str, np.ndarray]
    diagnostics: Diagnostics
    step: float


class Chains:
    def __init__(
        self, plain: Plain, stand_in: Any, metric: Metric, count: int, rng: np.random.Generator
    ) -> None:
        """The `metric` is Laplace's approximation."""
        self.plain = plain
        self.target = Target(plain.coordinates, plain.inverse, stand_in, metric)
        self.transitions = partial(_compiled_transitions, plain.form)
        self.rng = rng
        self.x = _DISPERSION * rng.standard_normal((count, len(metric.origin)))
        self.step = np.array([_FIRST_STEP])

    def batch(self, step: float) -> Kept:
        shape = (_BATCH, len(self.x))
        noise = (
            self.rng.standard_normal((_BATCH, *self.x.shape)),
            self.rng.standard_exponential(shape),
            np.ceil(self.rng.uniform(*_PATH, shape) / step).astype(int),
        )
        kept = Kept(*map(np.asarray, self.transitions(self.target, self.x, step, noise)))
        self.x = kept.x[:, -1]
        return kept

    def _warm_up(self) -> None:
        for stage, batches in enumerate(_STAGES, 1):
            size = StepSize(self.step, np.array([_ACCEPTANCE]), _LARGEST_STEP)
            visited = []
            for _ in range(batches):
                kept = self.batch(size.trial.item())
                size.update(np.array([_acceptance(kept.error).mean()]))
                visited.append(np.concatenate(kept.x))
            self.step = size.settled
            if stage < len(_STAGES):
                x, old = np.concatenate(visited[1:]), self.target.metric
                factor = from_draws(x, _WHITE_DRAWS_PER_PARAMETER * x.shape[1])
                new = Metric(old.theta(x.mean(0)), old.cholesky @ factor)
                self.target = self.target._replace(metric=new)
                self.x = new.whiten(old.theta(self.x))

    def drawn(self, settings: Settings) -> Drawn:
        """Until they have converged, or as many as the settings ask for."""
        self._warm_up()
        goal = settings.draws or min(_FIRST_GOAL, settings.max_draws)
        step, shortenings = self.step.item(), 0
        batches: list[Kept] = []
        while True:
            while len(batches) * _BATCH < goal:
                batches.append(self.batch(step))
                if _is_divergent(batches[-1].error).any() and shortenings < _MOST_SHORTENINGS:
                    step, shortenings, batches = step / 2, shortenings + 1, []
            kept = Kept(*(np.concatenate(x, 1)[:, :goal] for x in zip(*batches, strict=True)))
            theta = self.target.metric.theta(kept.x)
            values = self.plain.values(theta)
            diagnostics = Diagnostics.of(values)
            if diagnostics.converged or settings.draws or goal >= settings.max_draws:
                break
            goal = min(2 * goal, settings.max_draws)
        stats = {
            "lp": kept.log_density,
            "diverging": _is_divergent(kept.error),
            "n_steps": kept.steps,
            "acceptance_rate": _acceptance(kept.error),
            "energy": kept.energy,
        }
        return Drawn(theta, values, stats, diagnostics, step)


def compile_chains(plain: Plain, count: int) -> None:
    """Have their program ready, by running it on a stand-in that says nothing."""
    size = plain.form.size
    zeros = np.zeros(size)
    flat = StandIn(zeros, zeros + 1, zeros, np.eye(size), np.eye(size), zeros)
    Chains(plain, flat, Metric(zeros, np.eye(size)), count, np.random.default_rng(0)).batch(
        _LARGEST_STEP
    )


def _acceptance(error: np.ndarray) -> np.ndarray:
    return np.asarray(np.exp(-np.maximum(np.nan_to_num(error, nan=np.inf), 0)))


def _is_divergent(error: np.ndarray) -> np.ndarray:
    return np.asarray(~(error < _DIVERGENT))
