"""Which hazards have to be followed together to predict something, and what they remember.

Given the random effects, a subject's future depends on their state, on the counts that previous()
reads, and on the time of an earlier event, which a reset clock or time_of() reads. One such time is
remembered. A recurrent event that no other hazard reads, and that reads none, runs apart from the
rest.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jointfit.errors import InputError, listing
from jointfit.spec.expression import columns_in, reads_marker
from jointfit.spec.model import ModelSpec
from jointfit.spec.states import ANY, STAYS
from jointfit.spec.syntax import Node
from jointfit.structure.model import FrozenModel
from jointfit.terms.coding import argument

OUT = -2  # the target of an event after which nothing more is followed
_MOST_COUNTS = 400  # combinations


class Flow(NamedTuple):
    hazard: str
    sources: tuple[int, ...]
    target: int
    ages: bool  # whether it reads the process's clock
    resets: bool  # that clock
    counter: int | None  # the axis of the count that it raises
    shape: tuple[int, ...]  # the sizes of the counts' axes, with 1 for any that it does not read


class Process(NamedTuple):
    flows: tuple[Flow, ...]
    states: int  # the transient ones
    aged: tuple[int, ...]  # the states in which the clock matters
    counts: tuple[int, ...]
    rounds: int  # of further events within one step of time
    is_apart: bool


def _reading(node: Node, column: str) -> Iterator[Node]:
    """The largest parts of an expression that read this column and nothing else."""
    if columns_in(node) == [column] and not reads_marker(node):
        yield node
    elif column in columns_in(node):
        for arg in node.args:
            yield from _reading(arg, column)


def count_terms(
    frozen: FrozenModel, column: str, counts: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """Each expression of a previous() alone: its hazard, and its values at these counts."""
    return [
        (hazard.name, hazard.coding.evaluate(part, {column: counts}.__getitem__))
        for hazard in frozen.hazards
        for factor in hazard.spec.factors
        for part in _reading(argument(factor), column)
    ]


def count_shapes(frozen: FrozenModel) -> dict[str, tuple[int, ...]]:
    """By hazard: how many values of each count it can tell apart, or 1 if it does not read it."""
    sizes, reads = [], []
    for column in frozen.spec.counted:
        counts = np.arange(frozen.constants.highest_counts[column] + 1.0)
        terms = count_terms(frozen, column, counts)
        values = np.array([of_term for _, of_term in terms], object)
        sizes.append(
            2 + int(np.flatnonzero((values[:, 1:] != values[:, :-1]).any(0)).max(initial=-1))
        )
        reads.append({hazard for hazard, _ in terms})
    return {
        name: tuple(size if name in own else 1 for size, own in zip(sizes, reads, strict=True))
        for name in frozen.events
    }


def restarts_of(spec: ModelSpec, name: str) -> list[tuple[int, ...]]:
    """For each distinct clock that a hazard reads: the hazards whose events restart it. A reset
    baseline has a clock, and so has each time_of(). One that nothing can restart is left out."""
    event, hazard, states = spec.events[name], list(spec.events).index(name), spec.states
    clocks: list[tuple[int, ...]] = [(k,) for c, k in spec.timed.items() if c in event.columns]
    if event.resets and event.recurrent:
        clocks.append((hazard,))
    elif event.resets:
        ways_in = (k for k, target in enumerate(states.targets) if target == states.sources[hazard])
        clocks.append(tuple(ways_in))
    return list(dict.fromkeys(filter(None, clocks)))


def _shared_clock(spec: ModelSpec, targets: dict[str, int]) -> tuple[list[str], set[int], set[int]]:
    """Among the hazards with these targets: those that read a clock that can restart, those that
    restart it, and the states in which its time has to be remembered."""
    names, states = list(spec.events), spec.states
    followed = {names.index(name) for name, target in targets.items() if target != OUT}
    clocks = {name: restarts_of(spec, name) for name in targets}
    clocks = {name: own for name, own in clocks.items() if any(followed & set(c) for c in own)}
    restarting = followed & {k for own in clocks.values() for clock in own for k in clock}
    remembering: set[int] = set()
    for name, (clock, *others) in clocks.items():
        needed_in = states.leading_to(names.index(name), without=clock)
        remembering |= set(needed_in)
        overwriting = [
            k for k in restarting - set(clock) if states.targets[k] in (STAYS, *needed_in)
        ]
        if others or overwriting:
            events = sorted({*clock, *overwriting, *(k for other in others for k in other)})
            raise InputError(
                f"Predictions are not supported when hazards that depend on each other run on "
                f"different reset clocks, or read different time_of(). For {listing(clocks)}, the "
                f"times of {listing(names[k] for k in events)} would have to be followed at once. "
                "Keep one of them, and put the other hazards on the study's clock."
            )
    return list(clocks), restarting, remembering


def process_for(frozen: FrozenModel, event: str | None = None, first: bool = False) -> Process:
    """The one that gives the states, and this event's count or the risk of its `first`."""
    spec, states, shapes = frozen.spec, frozen.spec.states, count_shapes(frozen)
    names = list(spec.events)
    counted = [names[k] for k in spec.counted.values()]

    def with_what_they_read(own: set[str]) -> set[str]:
        read = {
            c for name in own for c, size in zip(counted, shapes[name], strict=True) if size > 1
        }
        read |= {
            names[k]
            for name in own
            for c, k in spec.timed.items()
            if c in spec.events[name].columns
        }
        return own if read <= own else with_what_they_read(own | read)

    core = with_what_they_read({name for name in frozen.events if not spec.events[name].recurrent})
    own = with_what_they_read({event} if event else set())
    is_apart = bool(own) and not own & core
    members = [name for name in names if name in own or (name in core and not is_apart)]
    stops = event if first and event and states.can_repeat(names.index(event)) else None
    targets = {
        name: OUT if name == stops else states.targets[names.index(name)] for name in members
    }
    transient = (0,) if is_apart else states.transient

    def sources(name: str) -> tuple[int, ...]:
        source = states.sources[names.index(name)]
        return transient if source == ANY else (source,)

    ageing, restarting, remembering = _shared_clock(spec, targets)
    aged = tuple(state for state in transient if state in remembering)
    counts = np.broadcast_shapes((1,) * len(counted), *(shapes[name] for name in members))
    if math.prod(counts) > _MOST_COUNTS:
        raise InputError(
            f"Predictions are supported for up to {_MOST_COUNTS} combinations of counts. Bound "
            f"them, as in pmin(previous({counted[0]}), 3)."
        )
    flows = []
    for name in members:
        axis = counted.index(name) if name in counted and counts[counted.index(name)] > 1 else None
        resets = names.index(name) in restarting
        flows.append(
            Flow(name, sources(name), targets[name], name in ageing, resets, axis, shapes[name])
        )
    repeats = any(
        flow.counter is not None
        or (flow.target >= 0 and states.can_repeat(names.index(flow.hazard)))
        for flow in flows
    )
    return Process(
        tuple(flows), len(transient), aged, counts, len(transient) + 3 * repeats, is_apart
    )
