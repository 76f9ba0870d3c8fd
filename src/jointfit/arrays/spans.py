"""Time at risk as quadrature nodes, and events as points.

Given the random effects, a subject's log-likelihood of their events is

    Σ over events of log h(T) − ∫ h(t) dt,    with ∫ h(t) dt ≈ Σₖ wₖ h(tₖ).

The time at risk is cut into *panels* wherever the hazard has a kink or a jump, and each panel gets
a Gauss-Legendre rule. A *span* holds the weights wₖ, and the features from which h(tₖ) is computed.

Panels are packed in tiles (`blocks.py`), and each slot is then opened out into its nodes. Say that
the baseline jumps at t = 2, that two subjects leave at 3 and at 1, and that the rule has two nodes:

    panels [slot, row]         t [node, row]        weights [node, row]
    (0, 2)   (0, 1)            0.42   0.21          1     0.5
                               1.58   0.79          1     0.5
    (2, 3)   padding           2.21   end           0.5   0
                               2.79   end           0.5   0

Padding sits at the study's end, where every feature is finite, since 0 times NaN would be NaN.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import numpy as np

from jointfit.arrays.features import Features, TimeFeatures
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.data.episodes import Episodes, Intervals, episodes_of
from jointfit.quadrature.time import Rule, make_panels, shared_nodes, unit_rule
from jointfit.terms.timeline import Breaks

_ROW_COST = 4  # gathering a row of tiles costs about as much as the hazard at this many times
# Where subjects differ in their number of panels or events, a dense row has at least this many
# slots. Then most patients' arrays have one shape, and share their compiled code.
_STANDARD_SLOTS = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span:
    """A quadrature rule over some of each subject's time."""

    at: TimeFeatures
    weights: Array  # [node, row], 0 for padding
    owner: Array | None  # each row's subject; None when there is one row for each
    # By hazard, [panel, row]: whether a panel starts at its clock's 0. A Weibull hazard may be
    # infinite there, so the likelihood gives that panel weights for a power of t.
    from_zero: dict[str, Array]
    panel: tuple[str, int] = field(metadata={"static": True})  # its rule's kind, and its nodes


class Events(NamedTuple):
    at: TimeFeatures
    of: dict[str, Array]  # by hazard, [slot, row]: whether the event is one of that hazard
    owner: Array | None


class AtRisk(NamedTuple):
    """Hazards that share their episodes."""

    span: Span
    events: Events | None  # those at a known time
    window: Span | None  # the intervals that hold the others


def at_risk(layout: Layout, rule: Rule) -> tuple[AtRisk, ...]:
    """The whole study, for each group of hazards."""
    groups = episodes_of(layout.frozen.spec, layout.study, layout.frozen.origin)
    return tuple(
        AtRisk(
            span=_time_at_risk(layout, episodes, rule),
            events=_events(layout, episodes),
            window=_windows(layout, episodes, rule),
        )
        for episodes in groups
    )


def span(
    layout: Layout,
    hazards: Collection[str],
    intervals: Intervals,
    rule: Rule,
    cuts: Iterable[np.ndarray] = (),
) -> Span:
    """Panels also end at the `cuts`, each of which has a time for every subject."""
    blocks = layout.blocks
    breaks = layout.features.breaks
    events = [layout.frozen.spec.events[name] for name in hazards]
    resets = any(event.resets for event in events)
    at_cuts = [Breaks(subject=np.arange(len(t)), time=t) for t in cuts]
    panels = make_panels(intervals, Breaks.union([breaks, *at_cuts]), rule, resets)
    is_ragged = len(breaks.time) > 0 or (resets and any(event.recurrent for event in events))
    tiles = blocks.tiles(
        intervals.subject[panels.subject],
        row_cost=_ROW_COST / rule.order,
        slots=_STANDARD_SLOTS if is_ragged else 1,
    )
    # Padding has the position −1, so it reads the panel that is added at the end.
    starts = np.append(panels.start, layout.frozen.end)
    lengths = np.append(panels.stop - panels.start, 0)

    def build(block: int) -> Span:
        subject = blocks.in_rows(tiles, block)
        item = tiles.item[block]
        in_rows = on_panels(layout.features, hazards, subject, starts[item], lengths[item], rule)
        return replace(in_rows, owner=tiles.owner_in(block))

    return blocks.stack(build)


def nodes_on(start: np.ndarray, length: np.ndarray, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
    """The times and the weights [node, row] of panels [panel, row]."""
    unit_nodes, unit_weights = unit_rule(rule.kind, rule.order)
    t = start[:, None] + length[:, None] * unit_nodes[:, None]
    weights = length[:, None] * unit_weights[:, None]
    rows = start.shape[-1]
    return t.reshape(-1, rows), weights.reshape(-1, rows)


def on_panels(
    features: Features,
    hazards: Collection[str],
    subject: np.ndarray,
    start: np.ndarray,
    length: np.ndarray,
    rule: Rule,
) -> Span:
    """For one block, whose rows have these subjects and these panels [panel, row]."""
    t, weights = nodes_on(start, length, rule)
    from_zero = {
        hazard.name: start == features.zero(hazard.name, subject, start + length / 2)
        for hazard in features.frozen.hazards
        if hazard.name in hazards and hazard.baseline.power_law
    }
    return Span(features.at(subject, t, hazards), weights, None, from_zero, (rule.kind, rule.order))


def _time_at_risk(layout: Layout, episodes: Episodes, rule: Rule) -> Span:
    hazards = episodes.events.keys()
    if any(layout.frozen.spec.events[name].resets for name in hazards):
        return span(layout, hazards, episodes.at_risk, rule.own_nodes())
    # On the study's clock, episodes that follow each other can be integrated as one.
    joined = episodes.at_risk.joined()
    is_from_origin = (joined.start == layout.frozen.origin).all()
    if rule.shared and is_from_origin and np.array_equal(joined.stop, layout.study.records.exit):
        return _on_shared_nodes(layout, hazards, joined.stop, rule)
    return span(layout, hazards, joined, rule.own_nodes())


def _on_shared_nodes(
    layout: Layout, hazards: Collection[str], stop: np.ndarray, rule: Rule
) -> Span:
    """All of a block's subjects have the same times, and differ in their weights alone."""
    frozen = layout.frozen
    breaks = layout.features.breaks.shared

    def build(block: int) -> Span:
        subject = layout.blocks.subject[block]
        t, weights = shared_nodes(frozen.origin, stop[subject], breaks, rule, frozen.end)
        at = layout.features.at(subject, t, hazards)
        return Span(at, weights * layout.blocks.real[block], None, {}, (rule.kind, rule.order))

    return layout.blocks.stack(build)


def _windows(layout: Layout, episodes: Episodes, rule: Rule) -> Span | None:
    """Of interval-censored events, from when the subject was last known to be free of them."""
    subject, _, stop = episodes.at_risk
    if not (episodes.upper > stop).any():
        return None
    return span(layout, episodes.events, Intervals(subject, stop, episodes.upper), rule.own_nodes())


def _events(layout: Layout, episodes: Episodes) -> Events | None:
    spec = layout.frozen.spec
    subject, _, stop = episodes.at_risk
    is_exact = np.any(list(episodes.events.values()), 0) & (episodes.upper == stop)
    hazards = [k for k, name in enumerate(spec.events) if name in episodes.events]
    # A patient who is predicted for has had no terminal event. They may have had any other, and
    # its arrays are kept even when empty, so that all patients have one shape.
    if not is_exact.any() and spec.states.is_terminal[hazards].all():
        return None
    slots = _STANDARD_SLOTS if any(map(spec.states.can_repeat, hazards)) else 1
    tiles = layout.blocks.tiles(subject[is_exact], _ROW_COST, slots)
    # Padding reads the last entry: a time at which nothing happens.
    time = np.append(stop[is_exact], layout.frozen.end)
    is_of = {name: np.append(ends[is_exact], False) for name, ends in episodes.events.items()}

    def build(block: int) -> Events:
        item = tiles.item[block]
        at = layout.features.at(layout.blocks.in_rows(tiles, block), time[item], is_of)
        return Events(at, {name: is_of[name][item] for name in is_of}, tiles.owner_in(block))

    return layout.blocks.stack(build)
