"""Time at risk as quadrature nodes, and events as points."""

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Span:
    """A quadrature rule over some of each subject's time."""

    at: TimeFeatures
    weights: Array  # [node, row], 0 for padding
    owner: Array | None  # each row's subject; None when there is one row for each
    from_zero: dict[
        str, Array
    ]  # by hazard, [panel, row]: whether it needs weights for a power of t
    panel: tuple[str, int] = field(metadata={"static": True})


class Events(NamedTuple):
    at: TimeFeatures
    of: dict[str, Array]  # by hazard, [slot, row]: whether the event is its own
    owner: Array | None


class AtRisk(NamedTuple):
    """Hazards that share their episodes."""

    span: Span
    events: Events | None  # those at a known time
    window: Span | None  # the intervals that hold the others


def span(
    layout: Layout,
    hazards: Collection[str],
    intervals: Intervals,
    rule: Rule,
    cuts: Iterable[np.ndarray] = (),
) -> Span:
    """Panels also end at the `cuts`, each of which has a time for every subject."""
    blocks, breaks = layout.blocks, layout.features.breaks
    own = [Breaks(subject=np.arange(len(t)), time=t) for t in cuts]
    spec = layout.frozen.spec
    resets = any(spec.events[name].resets for name in hazards)
    panels = make_panels(intervals, Breaks.union([breaks, *own]), rule, resets)
    ragged = len(breaks.time) or any(spec.events[name].recurrent and resets for name in hazards)
    tiles = blocks.tiles(intervals.subject[panels.subject], 4 / rule.order, 4 if ragged else 1)
    # Padding has no length, and sits at a time where every feature is finite.
    starts = np.append(panels.start, layout.frozen.end)
    lengths = np.append(panels.stop - panels.start, 0)

    def build(k: int) -> Span:
        subject, item = blocks.in_rows(tiles, k), tiles.item[k]
        found = on_panels(layout.features, hazards, subject, starts[item], lengths[item], rule)
        return replace(found, owner=tiles.owner_in(k))

    return blocks.stack(build)


def nodes_on(start: np.ndarray, length: np.ndarray, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
    """The times and the weights [node, row] of panels [panel, row]."""
    (nodes, weights), rows = unit_rule(rule.kind, rule.order), start.shape[-1]
    t = start[:, None] + length[:, None] * nodes[:, None]
    return t.reshape(-1, rows), (length[:, None] * weights[:, None]).reshape(-1, rows)


def on_panels(
    features: Features,
    hazards: Collection[str],
    subject: np.ndarray,
    start: np.ndarray,
    length: np.ndarray,
    rule: Rule,
) -> Span:
    t, weights = nodes_on(start, length, rule)
    singular = (
        h.name for h in features.frozen.hazards if h.name in hazards and h.baseline.power_law
    )
    from_zero = {
        name: start == features.zero(name, subject, start + length / 2) for name in singular
    }
    return Span(features.at(subject, t, hazards), weights, None, from_zero, (rule.kind, rule.order))


def _shared_span(layout: Layout, hazards: Collection[str], stop: np.ndarray, rule: Rule) -> Span:
    frozen, blocks, features = layout.frozen, layout.blocks, layout.features

    def build(k: int) -> Span:
        subject = blocks.subject[k]
        t, weights = shared_nodes(
            frozen.origin, stop[subject], features.breaks.shared, rule, frozen.end
        )
        at = features.at(subject, t, hazards)
        return Span(at, weights * blocks.real[k], None, {}, (rule.kind, rule.order))

    return blocks.stack(build)


def _events(layout: Layout, episodes: Episodes) -> Events | None:
    subject, _, stop = episodes.at_risk
    exact = np.any(list(episodes.events.values()), 0) & (episodes.upper == stop)
    spec = layout.frozen.spec
    # One patient's history has the same shape as another's, so that they share compiled code.
    slots = max(
        4 * spec.states.can_repeat(k) or 1
        for k, name in enumerate(spec.events)
        if name in episodes.events
    )
    if (
        not exact.any()
        and spec.states.is_terminal[[name in episodes.events for name in spec.events]].all()
    ):
        return None
    tiles, time = (
        layout.blocks.tiles(subject[exact], 4, slots),
        np.append(stop[exact], layout.frozen.end),
    )
    own = {name: np.append(which[exact], False) for name, which in episodes.events.items()}

    def build(k: int) -> Events:
        at = layout.features.at(layout.blocks.in_rows(tiles, k), time[tiles.item[k]], own)
        return Events(at, {name: own[name][tiles.item[k]] for name in own}, tiles.owner_in(k))

    return layout.blocks.stack(build)


def at_risk(layout: Layout, rule: Rule) -> tuple[AtRisk, ...]:
    found, spec, origin = [], layout.frozen.spec, layout.frozen.origin
    for episodes in episodes_of(spec, layout.study, origin):
        (subject, _, stop), upper, hazards = episodes
        resets = any(spec.events[name].resets for name in hazards)
        own = episodes.at_risk if resets else episodes.at_risk.joined()
        throughout = (
            np.array_equal(own.stop, layout.study.records.exit) and (own.start == origin).all()
        )
        if rule.shared and throughout and not resets:
            whole = _shared_span(layout, hazards, own.stop, rule)
        else:
            whole = span(layout, hazards, own, rule.own_nodes())
        windows = Intervals(subject, stop, upper)
        window = span(layout, hazards, windows, rule.own_nodes()) if (upper > stop).any() else None
        found.append(AtRisk(whole, _events(layout, episodes), window))
    return tuple(found)
