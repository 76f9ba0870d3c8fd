"""Kolmogorov's forward equations, dp/dt = p Q(t), solved one cell of time after another.

Each state's probability is held as *mass* [*counts, clock, subject]: by the counts of earlier
events, and by when a clock was last reset. The clock's last entry is for those whose clock has run
since before the landmark, and it is the only entry in a state where no hazard reads the clock.

Within a cell the hazards are taken as constant. Let Λ be the integral over the cell of all the
hazards that move someone. The mean share of the cell that is spent in place is then

    e = (1 − exp(−Λ)) / Λ    for mass that is there from its start, and
    (1 − e) / Λ              for mass that arrives evenly over it.

A hazard whose integral is λ moves λ × mass × that share. What it moves is spread evenly over the
cell, and may move again in the next *round*. The scheme keeps the total at 1, is exact for a
constant rate of recurrence however high, and is otherwise of second order in the cell's length.

These functions take NumPy or JAX arrays.
"""

from typing import Any, NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, namespace, scanned
from jointfit.likelihood.cell_hazards import ByAge, BySlot, CellHazard
from jointfit.spec.states import STAYS
from jointfit.structure.processes import Flow, Process

_HIGHEST = 1e6  # A cell's cumulative hazard is cut here: it empties a state, and nothing overflows.
_SERIES_BELOW = 1e-4  # For a smaller Λ, the shares cancel, and two terms of their series do better.


class Solution(NamedTuple):
    """What happens in each cell."""

    changes: Array  # [transient state, cell, subject]: in its probability
    counts: Array  # [flow, cell, subject]: the expected number of events
    alive: Array  # [cell, subject]: the expected share of the cell that is spent in those states

    @classmethod
    def of(cls, process: Process, stacked: Array) -> "Solution":
        return cls(stacked[: process.states], stacked[process.states : -1], stacked[-1])


class _Place(NamedTuple):
    state: int
    just_reset: bool  # whether the clock was reset within this cell


def solved(
    process: Process, cells: int, hazards: dict[str, CellHazard], initial: Array, landing: Array
) -> Array:
    """The parts of a `Solution`, stacked. `initial` is [state, subject]. With slots, `landing`
    [cell, slot, subject] is the share of a cell's resets that each takes, and otherwise None."""
    xp = namespace(initial, *(next(iter(hazard)) for hazard in hazards.values()))
    clock_length = cells if landing is None else landing.shape[1]
    masses = []
    for state in range(process.states):
        start = np.zeros((*process.counts, clock_length if state in process.aged else 1, 1))
        start[(0,) * len(process.counts) + (-1,)] = 1  # There is no event and no reset as yet.
        masses.append(start * (initial.sum(0) if process.is_apart else initial[state]))

    # The integrals by age are the same in every cell, so they are left out of the scan.
    by_age = {name: h.by_age for name, h in hazards.items() if isinstance(h, ByAge)}

    def with_ages(hazards: dict[str, Any], ages: dict[str, Array]) -> dict[str, Any]:
        return hazards | {name: hazards[name]._replace(by_age=ages[name]) for name in ages}

    def step(masses: list[Array], cell: tuple[Any, ...]) -> tuple[list[Array], Array]:
        hazards_in_cell, landing_in_cell, _ = cell
        return _step(xp, process, masses, with_ages(hazards_in_cell, by_age), landing_in_cell)

    # The zeros give the scan its length even if there is no hazard.
    by_cell = (with_ages(hazards, dict.fromkeys(by_age)), landing, np.zeros(cells))
    return scanned(xp, step, masses, by_cell).swapaxes(0, 1)


def _step(
    xp: Any, process: Process, before: list[Array], hazards: dict[str, CellHazard], landing: Array
) -> tuple[list[Array], Array]:
    """The masses at the end of one cell, and that cell's part of the solution."""
    cell = _Cell(xp, process, hazards, before[0])
    arriving = {_Place(state, False): mass for state, mass in enumerate(before)}
    for number in range(process.rounds + 1):
        arriving = cell.round(arriving, from_its_start=number == 0)
    for place, mass in arriving.items():  # After the last round, they stay where they have come to.
        _add(cell.staying, place, mass)

    after = []
    changes = []
    for state in range(process.states):
        mass = cell.staying[_Place(state, False)]
        just_reset = cell.staying.get(_Place(state, True))
        probability = _total(mass) if just_reset is None else _total(mass) + _total(just_reset)
        changes.append(probability - _total(before[state]))
        if state in process.aged:
            mass = _with_clock_advanced(xp, mass, just_reset, landing)
        after.append(mass)
    return after, xp.stack([*changes, *cell.counts.values(), cell.alive])


class _Cell:
    """The running totals of one cell, over its rounds."""

    def __init__(
        self, xp: Any, process: Process, hazards: dict[str, CellHazard], like: Array
    ) -> None:
        self.xp = xp
        self.process = process
        self.hazards = hazards
        self.staying: dict[_Place, Array] = {}  # to the end of the cell
        self.alive = xp.zeros(like.shape[-1], like.dtype)
        self.counts = dict.fromkeys(process.flows, self.alive)

    def round(self, arriving: dict[_Place, Array], from_its_start: bool) -> dict[_Place, Array]:
        """Let each mass have its next event, and return what that moves to transient states."""
        onward: dict[_Place, Array] = {}
        for place, mass in arriving.items():
            flows = [flow for flow in self.process.flows if place.state in flow.sources]
            integrals = {flow: self._integral(flow, place.just_reset) for flow in flows}
            moving = [flow for flow in flows if _moves(flow)]
            leaving = sum((integrals[flow] for flow in moving), np.zeros((1, 1)))
            share = _share_in_place(self.xp, leaving, from_its_start)
            # Those who reset a clock that was just reset come straight back, again and again. That
            # is a geometric series, which is summed here and needs no further rounds.
            loops = [f for f in moving if place.just_reset and f.target == STAYS and not _counts(f)]
            for loop in loops:
                mass = mass / (1 - integrals[loop] * share)
            exposure = mass * share
            self.staying[place] = self.staying.get(place, 0) + mass - leaving * exposure
            self.alive = self.alive + _total(exposure)
            for flow in flows:
                moved = integrals[flow] * exposure
                target = place.state if flow.target == STAYS else flow.target
                has_clock = target in self.process.aged
                if flow.resets or not has_clock:  # The clock's last reset is forgotten.
                    moved = moved.sum(-2, keepdims=True)
                self.counts[flow] = self.counts[flow] + _total(moved)
                if flow in moving and flow not in loops and 0 <= target < self.process.states:
                    if flow.counter is not None:
                        moved = _with_count_raised(self.xp, moved, flow.counter)
                    just_reset = has_clock and (flow.resets or place.just_reset)
                    _add(onward, _Place(target, just_reset), moved)
        return onward

    def _integral(self, flow: Flow, just_reset: bool) -> Array:
        """Of a flow's hazard over this cell, as [*counts, clock or 1, subject]."""
        hazard = self.hazards[flow.hazard]
        if isinstance(hazard, BySlot):
            if not flow.ages:
                integral = hazard.whole[..., -1:, :]
            else:
                integral = hazard.new if just_reset else hazard.whole
        elif hazard.unreset is None:
            integral = hazard.relative
        elif not flow.ages:
            integral = hazard.relative * hazard.unreset
        elif just_reset:
            integral = hazard.relative * hazard.by_age[:1]
        else:
            integral = hazard.relative * self.xp.concatenate([hazard.by_age[1:], hazard.unreset])
        return self.xp.minimum(integral, _HIGHEST)


def _counts(flow: Flow) -> bool:
    return flow.counter is not None


def _moves(flow: Flow) -> bool:
    """Whether its event changes the state, the clock or a count. If not, it is only tallied."""
    return flow.target != STAYS or flow.resets or _counts(flow)


def _add(masses: dict[_Place, Array], place: _Place, mass: Array) -> None:
    masses[place] = masses.get(place, 0) + mass


def _total(mass: Array) -> Array:
    """Over the counts and the clock, as [subject]."""
    return mass.reshape(-1, mass.shape[-1]).sum(0)


def _share_in_place(xp: Any, leaving: Array, from_its_start: bool) -> Array:
    """The mean share of a cell that is spent in place, from its start or from an even arrival."""
    is_small = leaving < _SERIES_BELOW
    safe = xp.where(is_small, 1.0, leaving)
    share = (1 - xp.exp(-safe)) / safe
    if from_its_start:
        return xp.where(is_small, 1 - leaving / 2, share)
    return xp.where(is_small, 0.5 - leaving / 6, (1 - share) / safe)


def _with_count_raised(xp: Any, mass: Array, axis: int) -> Array:
    """The highest count stands for all those above it too."""
    by_count = xp.moveaxis(mass, axis, 0)
    raised = [xp.zeros_like(by_count[:1]), by_count[:-2], by_count[-2:-1] + by_count[-1:]]
    return xp.moveaxis(xp.concatenate(raised), 0, axis)


def _with_clock_advanced(xp: Any, mass: Array, just_reset: Array | None, landing: Array) -> Array:
    """By age, mass moves up one at each step. By slot, it stays in the slot of its reset."""
    if just_reset is None:
        just_reset = xp.zeros_like(mass[..., :1, :])
    if landing is not None:
        return mass + just_reset * landing
    # The oldest age is still empty, and the last entry holds those who have had no reset.
    return xp.concatenate([just_reset, mass[..., :-2, :], mass[..., -1:, :]], -2)
