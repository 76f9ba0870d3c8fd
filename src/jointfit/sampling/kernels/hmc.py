"""Split Hamiltonian Monte Carlo, after a move of each subject alone.

The whitened posterior is close to a standard normal, whose flow is a rotation. The integrator
takes that rotation exactly, and its kicks come only from the rest of the density (the order is
Casas, Sanz-Serna and Shaw's, 2022). Kicks may be in single precision: a path is only a proposal,
and the exact density decides on it.
"""

from collections.abc import Callable
from copy import copy
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.latent.normal import Expansion, from_gradients
from jointfit.quadrature.effects import sigma_points
from jointfit.sampling.kernels.kernel import (
    DIVERGENT_ENERGY,
    Info,
    Kernel,
    Metric,
    State,
    Tuning,
    is_on_side,
    record_draws,
    side_by_side,
    state_at,
    taken,
)
from jointfit.sampling.kernels.subjects import SubjectMoves, proposed
from jointfit.sampling.target import Program, Target, gradient, single_precision
from jointfit.structure.coordinates import CentreSite

# A quarter turn gives independent draws of a normal. Near a half turn, draws only change sign,
# which flatters the bulk ESS while the tails stop mixing.
_PATH = (0.9, 2.3)
_LONGER = 0.25  # with z held, which leaves draws a little alike
_WITH_FRAILTY = 1.6  # times as long: few events leave a frailty tied to its SD, even in z
_MOST_STEPS = 200
_LOCAL_SHARE = 0.15  # of the subjects' own moves, for one whom fresh draws seldom suit
_COHORT_SHARE = 0.6  # of a cohort's draws move its subjects, on whom theta hardly depends


class Plan(NamedTuple):
    """Of one draw. With a step of 0, the state is only evaluated."""

    step: Array
    steps: Array
    angle: Array  # of the subjects' own move; 0 for none
    with_value: Array
    side: Array  # a path is refused if it ends with other signs than these


class Noise(NamedTuple):
    px: Array
    pz: Array
    normal: Array
    choice: Array
    thresholds: Array  # exponential, for each subject
    threshold: Array


def _path(
    program: Program, quick: Target, metric: Metric, pace: Array, start: State, n: Noise, plan: Plan
) -> tuple[State, Array]:
    """Its end, with the last gradient, and its gain in kinetic energy."""

    def halves(own: Array) -> tuple[Callable[..., Any], Array]:
        cos, sin = jax.lax.optimization_barrier((jnp.cos(own / 2), jnp.sin(own / 2)))
        return lambda q, p: (cos * q + sin * p, cos * p - sin * q), 2 * sin

    (turn_x, kick_x), (turn_z, kick_z) = (
        halves(plan.step),
        halves(plan.step * (0 if pace is None else pace)),
    )

    def leap(_: Array, carried: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, px, pz = carried
        (x, px), (z, pz) = (
            turn_x(state.x, px),
            (state.z, pz) if pace is None else turn_z(state.z, pz),
        )
        grad_theta, grad_z = gradient(program, quick, metric.theta(x), z)
        grad_x = metric.in_x(grad_theta)
        x, px = turn_x(x, px + jnp.where(kick_x != 0, kick_x * (grad_x + x), 0))
        if pace is not None:
            z, pz = turn_z(z, pz + jnp.where(kick_z != 0, kick_z * (grad_z + z), 0))
        return state._replace(x=x, z=z, grad_x=grad_x, grad_z=grad_z), px, pz

    end, px, pz = jax.lax.fori_loop(0, plan.steps, leap, (start, n.px, n.pz))
    return end, 0.5 * ((px**2 - n.px**2).sum() + (pz**2 - n.pz**2).sum())


def _transitions(
    program: Program,
    targets: tuple[Target, Target],
    moves: SubjectMoves,
    metric: Metric,
    state: State,
    inputs: tuple[Plan, Noise],
    count: Array,
) -> tuple[State, Info, Array]:
    def transition(state: State, inputs: tuple[Plan, Noise]) -> tuple[State, Info]:
        plan, noise = inputs

        def of_subjects(old: State) -> tuple[State, Array, Array]:
            z, ratio = proposed(moves.mixture, old.z, noise.normal, noise.choice, plan.angle)
            return old._replace(z=z), ratio + noise.thresholds, jnp.array(jnp.inf)

        def along_path(old: State) -> tuple[State, Array, Array]:
            end, gain = _path(program, targets[1], metric, moves.pace, old, noise, plan)
            return end, jnp.full(old.own.shape, -jnp.inf), gain

        def evaluated(new: State) -> State:
            found = state_at(program, targets[0], metric, new.x, new.z)
            return found._replace(grad_x=new.grad_x, grad_z=new.grad_z)

        def move(kind: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
            """In a loop, so that the density is compiled once."""
            old = carried[0]
            new, slack, gain = jax.lax.cond(kind == 0, of_subjects, along_path, old)
            new = jax.lax.cond(plan.with_value, evaluated, lambda same: same, new)
            error = gain - (new.own - old.own).sum() - (new.rest - old.rest)
            allowed = (error < noise.threshold) & is_on_side(plan.side, metric.theta(new.x))
            whole = (kind == 1) & (allowed | (plan.step == 0))
            return old.moved_to(new, new.own - old.own + slack > 0, whole), error

        state, error = jax.lax.fori_loop((plan.angle == 0) * 1, 2, move, (state, jnp.zeros(())))
        sound = error < DIVERGENT_ENERGY  # false for NaN
        energy = 0.5 * ((noise.px**2).sum() + (noise.pz**2).sum()) - state.log_density
        chance = jnp.where(sound, jnp.exp(-jnp.maximum(error, 0)), 0.0)
        return state, Info.of(state, energy, ~sound, plan.steps, chance)

    return record_draws(transition, state, inputs, count)


_advance = compiled(_transitions)


@compiled
def _advance_batched(
    program: Program,
    targets: tuple[Target, Target],
    moves: SubjectMoves,
    metric: Metric,
    states: list[State],
    plans: Plan,
    keys: Array,
    count: Array,
) -> list[tuple[State, Info, Array]]:
    """All the chains in one program, along the same paths, with noise made on the device."""

    def one(state: State, key: Array) -> tuple[State, Array, Array]:
        own = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), 6)
        kinds = [jax.random.normal] * 3 + [jax.random.uniform] + [jax.random.exponential] * 2
        shapes = _shapes(moves, len(state.x), state.z.shape)
        noise = (
            draw(k, (len(plans.step), *s)) for draw, k, s in zip(kinds, own, shapes, strict=True)
        )
        return _transitions(program, targets, moves, metric, state, (plans, Noise(*noise)), count)

    results = jax.vmap(one)(jax.tree.map(lambda *parts: jnp.stack(parts), *states), keys)
    return [jax.tree.map(lambda x, k=k: x[k], results) for k in range(len(states))]


def _shapes(moves: SubjectMoves, size: int, z_shape: tuple[int, ...]) -> Noise:
    pz, choice = (
        () if part is None else s for part, s in zip(moves, (z_shape, z_shape[::2]), strict=True)
    )
    return Noise((size,), pz, z_shape, choice, z_shape[::2], ())


class GradientKernel(Kernel):
    def slope(self, metric: Metric, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        return side_by_side(self.gradient(metric, x, self.in_blocks(z))[1])

    def expansion(self, metric: Metric, x: np.ndarray) -> Expansion:
        q = self.form.effects
        points = sigma_points(q).points if q > 2 else q**0.5 * np.vstack([np.eye(q), -np.eye(q)])
        return from_gradients(np.array([self.slope(metric, x, z[:, None]) for z in points]), points)


class HMC(GradientKernel):
    has_paces = True

    def __init__(self, layout: Layout, target: Target, is_single: bool = True) -> None:
        super().__init__(layout, target)
        self.is_single, self.quick = is_single, self.target
        if is_single:
            self.quick = Target(self.target[0], *self.placement.put(single_precision(target[1:])))

    def with_target(self, **parts: Any) -> Self:
        other = super().with_target(**parts)
        other.quick = other.target
        if self.is_single:
            other.quick = self.quick._replace(**self.placement.put(single_precision(parts)))
        return other

    def with_centres(self, site: CentreSite | None) -> Self:
        other = super().with_centres(site)
        other.quick = self.quick._replace(coordinates=other.target.coordinates)
        return other

    def in_double_precision(self) -> Self:
        other = copy(self)
        other.is_single, other.quick = False, self.target
        return other

    def _run(self, metric: Metric, state: State, inputs: Any, count: int) -> Any:
        targets = self.target, self.quick
        return _advance(self.program, targets, self.moves, metric, state, inputs, count)

    def _evaluated(self, metric: Metric, x: np.ndarray, z: Array, with_value: bool) -> State:
        """By a path of no length, so that nothing more is compiled."""
        z, zeros = np.asarray(z), np.zeros(self.z_shape)
        blank = State(x, z, np.zeros(self.z_shape[::2]), np.zeros(()), zeros, 0 * x, zeros)
        once = 0.0, int(not with_value), 0.0, with_value, np.zeros(len(x))
        plan = Plan(*(np.repeat([part], self.batch, 0) for part in once))
        noise = Noise(*(np.zeros((self.batch, *s)) for s in _shapes(self.moves, len(x), z.shape)))
        state: State = self._run(metric, blank, (plan, noise), 1)[0]
        return state

    def state_at(self, metric: Metric, x: np.ndarray, z: Array) -> State:
        return jax.device_get(self._evaluated(metric, x, z, True))  # type: ignore[no-any-return]

    def gradient(self, metric: Metric, x: np.ndarray, z: Array) -> tuple[np.ndarray, np.ndarray]:
        state = self._evaluated(metric, x, z, False)
        return np.asarray(state.grad_x), np.asarray(state.grad_z)

    def _plans(self, tuning: Tuning, rng: np.random.Generator) -> Plan:
        frozen = self.layout.frozen
        length = tuning.reach * (_WITH_FRAILTY if frozen.spec.frail and not self.holds_z else 1)
        path = length * rng.uniform(*_PATH, self.batch) + _LONGER * self.holds_z
        steps = np.minimum(np.ceil(path / tuning.step), _MOST_STEPS).astype(int)
        angle = np.where(rng.uniform(size=self.batch) < _LOCAL_SHARE, 0.5, np.pi / 2)
        step = np.minimum(path / steps, tuning.step)
        if self.holds_z and not frozen.is_nonlinear:
            angle *= rng.uniform(size=self.batch) < _COHORT_SHARE
        side = self.sides(tuning)
        return Plan(step, steps, angle * bool(self.form.effects), np.ones(self.batch, bool), side)

    def advance(
        self, state: State, tuning: Tuning, rng: np.random.Generator, count: int
    ) -> tuple[State, Info, np.ndarray]:
        kinds = [rng.standard_normal] * 3 + [rng.random] + [rng.standard_exponential] * 2
        shapes = _shapes(self.moves, self.form.size, self.z_shape)
        plans = self._plans(tuning, rng)
        counts = [count, count, *[count * plans.angle.any()] * 3, count]
        noise = Noise(
            *(self.noise(kind, n, *s) for kind, n, s in zip(kinds, counts, shapes, strict=True))
        )
        return taken(self._run(tuning.metric, state, (plans, noise), count), count)

    def advance_together(
        self, states: list[State], tuning: Tuning, rngs: list[np.random.Generator], count: int
    ) -> list[tuple[State, Info, Array]]:
        if not self.placement.batched:
            return super().advance_together(states, tuning, rngs, count)
        keys = np.array([rng.integers(2**32, size=2, dtype=np.uint32) for rng in rngs])
        given = (self.target, self.quick), self.moves, tuning.metric, states
        results = _advance_batched(self.program, *given, self._plans(tuning, rngs[0]), keys, count)
        return [taken(result, count, on_device=self.batch == 1) for result in results]
