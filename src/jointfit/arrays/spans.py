"""Time at risk as quadrature nodes, and events as points."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from jointfit.arrays.features import TimeFeatures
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
    from_zero: Array | None  # [panel, row]: whether it needs weights for a power of t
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
    panels = make_panels(intervals, Breaks.union([breaks, *own]), rule)
    tiles = blocks.tiles(
        intervals.subject[panels.subject], 4 / rule.order, 4 if len(breaks.time) else 1
    )
    nodes, weights = unit_rule(rule.kind, rule.order)
    # Padding has no length, and sits at a time where every feature is finite.
    starts = np.append(panels.start, layout.frozen.end)
    lengths = np.append(panels.stop - panels.start, 0)
    singular = any(h.baseline.power_law for h in layout.frozen.hazards if h.name in hazards)

    def build(k: int) -> Span:
        subject = blocks.in_rows(tiles, k)
        start, length = starts[tiles.item[k]][:, None], lengths[tiles.item[k]][:, None]
        t = (start + length * nodes[:, None]).reshape(-1, len(subject))
        return Span(
            at=layout.features.at(subject, t, hazards),
            weights=(length * weights[:, None]).reshape(t.shape),
            owner=tiles.owner_in(k),
            from_zero=start[:, 0] == 0 if singular else None,
            panel=(rule.kind, rule.order),
        )

    return blocks.stack(build)


def _shared_span(layout: Layout, hazards: Collection[str], stop: np.ndarray, rule: Rule) -> Span:
    frozen, blocks, features = layout.frozen, layout.blocks, layout.features

    def build(k: int) -> Span:
        subject = blocks.subject[k]
        t, weights = shared_nodes(
            frozen.origin, stop[subject], features.breaks.shared, rule, frozen.end
        )
        at = features.at(subject, t, hazards)
        return Span(at, weights * blocks.real[k], None, None, (rule.kind, rule.order))

    return blocks.stack(build)


def _events(layout: Layout, episodes: Episodes) -> Events | None:
    subject, _, stop = episodes.at_risk
    exact = np.any(list(episodes.events.values()), 0) & (episodes.upper == stop)
    if not exact.any():
        return None
    tiles, time = layout.blocks.tiles(subject[exact], 4), np.append(stop[exact], layout.frozen.end)
    own = {name: np.append(which[exact], False) for name, which in episodes.events.items()}

    def build(k: int) -> Events:
        at = layout.features.at(layout.blocks.in_rows(tiles, k), time[tiles.item[k]], own)
        return Events(at, {name: own[name][tiles.item[k]] for name in own}, tiles.owner_in(k))

    return layout.blocks.stack(build)


def at_risk(layout: Layout, rule: Rule) -> tuple[AtRisk, ...]:
    found, origin = [], layout.frozen.origin
    for episodes in episodes_of(layout.frozen.spec, layout.study, origin):
        (subject, start, stop), upper, hazards = episodes
        if rule.shared and len(stop) == len(layout.study) and (start == origin).all():
            whole = _shared_span(layout, hazards, stop, rule)
        else:
            whole = span(layout, hazards, episodes.at_risk, rule.own_nodes())
        windows = Intervals(subject, stop, upper)
        window = span(layout, hazards, windows, rule.own_nodes()) if (upper > stop).any() else None
        found.append(AtRisk(whole, _events(layout, episodes), window))
    return tuple(found)
