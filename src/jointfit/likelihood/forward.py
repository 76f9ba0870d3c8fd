"""State probabilities, expected counts and risks, given the random effects.

The forward equations are stepped over a grid. Probability is held by state, by counts, and by the
cell in which a clock was last reset. Whoever arrives within a cell is spread evenly over it, and
may move again. That is exact for a constant rate of recurrence however high, keeps the total at 1,
and is otherwise of second order in the step. These functions take NumPy or JAX arrays.

A reset baseline depends only on the clock's age, so probability moves up one age at each step. With
time_of(), a hazard depends on the event's own time, so probability stays in the slot of that time.
"""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from jointfit.arrays.grids import Grid, Grids
from jointfit.arrays.spans import Span
from jointfit.catalog.backend import Array, along_subjects, mapped, namespace, scanned, stored
from jointfit.likelihood.hazard import increments, log_baseline, node_weights
from jointfit.likelihood.trajectory import Subjects
from jointfit.spec.states import STAYS
from jointfit.structure.form import Form
from jointfit.structure.model import FrozenModel
from jointfit.structure.processes import Flow, Process, process_for

STATES, TIME_IN_STATES, RISKS, COUNTS = "states", "time in states", "risks", "counts"
_HIGHEST = 1e6  # cumulative hazard within a cell


class Rate(NamedTuple):
    """A cell's cumulative hazard is `relative` times one of the baseline's integrals."""

    relative: Array  # [cell, *counts, 1, subject]
    unreset: Array  # [cell, 1, subject]: for those whose clock has run since before the landmark
    # [age, subject], by cells since the reset. The first is twice the mean exposure in that cell.
    by_age: Array


class SlotRate(NamedTuple):
    """A cell's cumulative hazard, by the slot in which the clock was last reset."""

    whole: Array  # [cell, *counts, slot, subject]
    new: Array  # [cell, *counts, 1, subject]: twice the mean exposure of those reset in that cell


def _by_cell(form: Form, subjects: Subjects, name: str, spans: Span, cells: int) -> Array:
    """A hazard's integrals over some stacked spans, as [span, cell, subject]."""
    xp = namespace(subjects.values)
    shares = mapped(xp, lambda span: increments(form, subjects, span)[name], spans)
    return xp.minimum(abs(shares.reshape(len(shares), cells, -1, shares.shape[-1]).sum(2)), 1e100)


def _slot_rate(
    form: Form, subjects: Subjects, grid: Grid, name: str, shape: tuple[int, ...]
) -> SlotRate:
    assert grid.slots is not None
    cells, slots, n = grid.slots.share.shape
    first = _by_cell(form, subjects, name, grid.by_slot[name].first, 1).reshape(*shape, slots, n)
    later = _by_cell(form, subjects, name, grid.by_slot[name].later, cells).swapaxes(0, 1)
    share, starts_in = (x.reshape(cells, *[1] * len(shape), slots, n) for x in grid.slots)
    whole = later.reshape(cells, *shape, slots, n) + starts_in * first
    return SlotRate(stored(whole), 2 * (share * first).sum(-2, keepdims=True))


def _rate(
    form: Form, subjects: Subjects, grid: Grid, name: str, shape: tuple[int, ...]
) -> Rate | SlotRate:
    if name in grid.by_slot:
        return _slot_rate(form, subjects, grid, name, shape)
    xp, (_, cells, n) = namespace(subjects.values), grid.reached.shape
    totals = _by_cell(form, subjects, name, grid.hazards[name], cells)
    relative = stored(totals.swapaxes(0, 1).reshape(cells, *shape, 1, n))
    if name not in grid.ages:
        return Rate(relative, None, None)
    (span, position), hazard = grid.ages[name], next(h for h in form.hazards if h.name == name)
    shares = xp.exp(log_baseline(hazard, subjects, span.at.baselines[name]))
    shares = (shares * node_weights(hazard, subjects, span)).reshape(position.shape) / grid.step
    whole, late = shares.sum(1), (shares * position).sum(1)[:cells]
    early, unreset = whole[:cells] - late, whole[cells:-1] - whole[-1] * np.eye(cells, 1)
    by_age = xp.concatenate([2 * early[:1], late[:-1] + early[1:]])
    return Rate(relative, abs(unreset[:, None]), abs(by_age))


def _exposure(xp: Any, total: Array, arrives: bool) -> Array:
    """The mean share of a cell that is spent in place, from its start or from an even arrival."""
    small = total < 1e-4
    safe = xp.where(small, 1.0, total)
    whole = (1 - xp.exp(-safe)) / safe
    return (
        xp.where(small, 0.5 - total / 6, (1 - whole) / safe)
        if arrives
        else xp.where(small, 1 - total / 2, whole)
    )


def _counted(xp: Any, mass: Array, axis: int) -> Array:
    own = xp.moveaxis(mass, axis, 0)
    return xp.moveaxis(xp.concatenate([0 * own[:1], own[:-2], own[-2:-1] + own[-1:]]), 0, axis)


def _step(
    xp: Any, process: Process, held: list[Array], rates: dict[str, Rate | SlotRate], landing: Array
) -> tuple[list[Array], Array]:
    """Gives the change in each state, the count of each flow, and the share of the cell alive.
    With slots, `landing` is the share of this cell's resets that each takes."""

    def rate(flow: Flow, is_new: bool) -> Array:
        if isinstance(given := rates[flow.hazard], SlotRate):
            if not flow.ages:
                return xp.minimum(given.whole[..., -1:, :], _HIGHEST)
            return xp.minimum(given.new if is_new else given.whole, _HIGHEST)
        relative, baseline, by_age = given
        if flow.ages:
            baseline = by_age[:1] if is_new else xp.concatenate([by_age[1:], baseline])
        return xp.minimum(relative if baseline is None else relative * baseline, _HIGHEST)

    def summed(mass: Array) -> Array:
        return mass.reshape(-1, mass.shape[-1]).sum(0)

    # By state, and by whether the clock was reset within this cell.
    arriving = {(state, False): mass for state, mass in enumerate(held)}
    kept: dict[tuple[int, bool], Array] = {}
    alive = 0 * summed(held[0])
    counts = dict.fromkeys(process.flows, alive)
    for turn in range(process.rounds + 1):
        onward: dict[tuple[int, bool], Array] = {}
        for (state, is_new), mass in arriving.items():
            own = {flow: rate(flow, is_new) for flow in process.flows if state in flow.sources}
            moving = [f for f in own if f.target != STAYS or f.resets or f.counter is not None]
            total = sum((own[flow] for flow in moving), np.zeros((1, 1)))
            share = _exposure(xp, total, turn > 0)
            for loop in [f for f in moving if is_new and f.target == STAYS and f.counter is None]:
                mass = mass / (1 - own[loop] * share)  # they come straight back: a geometric sum
                moving.remove(loop)
            exposure = mass * share
            kept[state, is_new] = kept.get((state, is_new), 0) + mass - total * exposure
            alive = alive + summed(exposure)
            for flow in own:
                moved = own[flow] * exposure
                target = state if flow.target == STAYS else flow.target
                if flow.resets or target not in process.aged:
                    moved = moved.sum(-2, keepdims=True)
                counts[flow] = counts[flow] + summed(moved)
                if flow in moving and 0 <= target < process.states:
                    key = target, target in process.aged and (flow.resets or is_new)
                    moved = moved if flow.counter is None else _counted(xp, moved, flow.counter)
                    onward[key] = onward.get(key, 0) + moved
        arriving = onward
    for key, mass in arriving.items():
        kept[key] = kept.get(key, 0) + mass
    after = [kept[state, False] for state in range(process.states)]
    changes = [
        summed(own)
        + (summed(kept[state, True]) if (state, True) in kept else 0)
        - summed(held[state])
        for state, own in enumerate(after)
    ]
    for state in process.aged:
        old = after[state]
        new = kept.get((state, True), 0 * old[..., :1, :])
        if landing is None:
            after[state] = xp.concatenate([new, old[..., :-2, :], old[..., -1:, :]], -2)
        else:
            after[state] = old + new * landing
    return after, xp.stack([*changes, *counts.values(), alive])


def _evolved(
    process: Process, cells: int, rates: dict[str, Rate | SlotRate], initial: Array, landing: Array
) -> Array:
    """[what `_step` gives, cell, subject]."""
    xp, held = namespace(initial, *(rate[0] for rate in rates.values())), []
    remembered = cells if landing is None else landing.shape[1]
    for state in range(process.states):
        start = np.zeros((*process.counts, remembered if state in process.aged else 1, 1))
        start[(0,) * len(process.counts) + (-1,)] = 1
        held.append(start * (initial.sum(0) if process.is_apart else initial[state]))
    # These are the same in every cell, so they are not scanned over.
    by_age = {name: rate.by_age for name, rate in rates.items() if isinstance(rate, Rate)}

    def with_ages(rates: dict[str, Any], ages: dict[str, Array]) -> dict[str, Any]:
        return rates | {name: rates[name]._replace(by_age=ages[name]) for name in ages}

    def step(held: list[Array], cell: tuple[Any, ...]) -> tuple[list[Array], Array]:
        return _step(xp, process, held, with_ages(cell[0], by_age), cell[1])

    by_cell = with_ages(rates, dict.fromkeys(by_age)), landing, np.zeros(cells)
    return scanned(xp, step, held, by_cell).swapaxes(0, 1)


@dataclass(frozen=True)
class Forward:
    """Called with a form, some subjects and their grids, it gives [quantity and horizon, subject].
    The quantities are each of those `wanted`, for every state or every event."""

    wanted: tuple[str, ...]
    core: Process | None
    events: tuple[tuple[str, Process], ...]

    @classmethod
    def of(cls, frozen: FrozenModel, *wanted: str) -> "Forward":
        names = frozen.events if {RISKS, COUNTS} & set(wanted) else []
        events = tuple((name, process_for(frozen, name, RISKS in wanted)) for name in names)
        alone = wanted in ((RISKS,), (COUNTS,)) and not any(own.is_apart for _, own in events)
        return cls(wanted, None if alone else process_for(frozen), events)

    def _on(self, form: Form, subjects: Subjects, initial: Array, grid: Grid) -> Array:
        xp, cells = namespace(subjects.values), grid.reached.shape[1]
        rate = cache(partial(_rate, form, subjects, grid))
        landing = grid.slots.share if grid.slots else None

        @cache
        def run(process: Process) -> Array:
            rates = {flow.hazard: rate(flow.hazard, flow.shape) for flow in process.flows}
            return along_subjects(xp, partial(_evolved, process, cells))(rates, initial, landing)

        def count(name: str, process: Process) -> Array:
            own = run(process)[process.states + [f.hazard for f in process.flows].index(name)]
            return own * run(self.core)[-1] if process.is_apart else own

        def change(state: int, core: Process) -> Array:
            if state < core.states:
                return run(core)[state]
            return sum(count(flow.hazard, core) for flow in core.flows if flow.target == state)

        found = []
        for kind in self.wanted:
            if kind in (RISKS, COUNTS):
                rows = [count(*event) for event in self.events]
            else:
                assert self.core is not None
                rows = [change(state, self.core) for state in range(len(initial))]
            weights = grid.area if kind == TIME_IN_STATES else grid.reached
            found.append((xp.stack(rows)[:, None] * weights).sum(2))
        return xp.concatenate(found)

    def __call__(self, form: Form, subjects: Subjects, grids: Grids) -> Array:
        xp, (each, initial, distance) = namespace(subjects.values), grids
        at_start = {
            STATES: initial[:, None] + 0 * distance,
            TIME_IN_STATES: initial[:, None] * distance,
        }
        none = np.zeros((len(self.events), *distance.shape))
        found = mapped(xp, partial(self._on, form, subjects, initial), each).sum(0)
        found = found + xp.concatenate([at_start.get(kind, none) for kind in self.wanted])
        return found.reshape(-1, found.shape[-1])
