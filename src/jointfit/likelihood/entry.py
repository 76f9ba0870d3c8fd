"""The chance of having survived to entry, which divides a late entrant's likelihood.

It depends on the parameters alone. Among subjects with equal covariates its logarithm is a smooth
function of the time of entry, so a few weighted entry times stand in for all of theirs.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np

from jointfit.arrays.blocks import Blocks
from jointfit.arrays.features import SubjectFeatures
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import Span, span
from jointfit.catalog.backend import Array
from jointfit.data.episodes import episodes_of
from jointfit.likelihood.effects import EffectsDistribution
from jointfit.likelihood.hazard import cumulative_hazards
from jointfit.likelihood.population import Population
from jointfit.likelihood.trajectory import subjects_given
from jointfit.quadrature.effects import entry_rule
from jointfit.quadrature.time import Rule
from jointfit.structure.form import Form

_TIMES = 12  # that stand in for those of one pattern, on each panel
_BLOCK_NUMBERS = 400_000


class Entry(NamedTuple):
    features: SubjectFeatures
    spans: tuple[Span, ...]
    weight: Array  # [subject]
    points: Array
    log_weights: Array


def entry_arrays(layout: Layout, rule: Rule) -> Entry | None:
    if not layout.is_delayed:
        return None
    frozen, (subject, time, weight) = layout.frozen, _stand_ins(layout, rule.panels)
    study, points = (
        layout.study.without_visits().of(subject).at_entry(time),
        entry_rule(frozen.form.effects, rule.entry_level),
    )
    most = max(8, _BLOCK_NUMBERS // (len(points.points) * rule.nodes))
    size = 8 * -(-len(study) // -(-len(study) // most) // 8)
    blocks = Blocks(len(study), size, placement=layout.blocks.placement)
    own = replace(layout, study=study, blocks=blocks)
    before = tuple(
        span(own, episodes.events, episodes.at_risk, rule.own_nodes())
        for episodes in episodes_of(frozen.spec, study, frozen.origin)
        if (episodes.at_risk.stop > episodes.at_risk.start).any()
    )
    return Entry(own.subjects, before, blocks.pack(weight), *blocks.stack(lambda _: points))


def _stand_ins(layout: Layout, panels: int) -> tuple[np.ndarray, ...]:
    """Subjects, entry times and weights, by polynomial interpolation in the time of entry."""
    entry, origin, breaks = layout.study.records.entry, layout.frozen.origin, layout.features.breaks
    late = np.flatnonzero(entry > origin)
    pattern = layout.study.patterns()[late]
    # A power of t is not smooth at 0, so the pieces shrink towards it.
    near_zero = entry.max() * 0.25 ** np.arange(1, 4) if origin == 0 else []
    edges = np.unique([*np.linspace(origin, entry.max(), panels + 1), *breaks.shared, *near_zero])
    nodes, found, alone = (
        np.cos(np.pi * (np.arange(_TIMES) + 0.5) / _TIMES),
        [],
        np.ones(len(late), bool),
    )
    to_nodes = np.linalg.inv(np.polynomial.chebyshev.chebvander(nodes, _TIMES - 1))
    for common in np.flatnonzero(np.bincount(pattern) > _TIMES):
        for low, high in pairwise(edges):
            members = (pattern == common) & (entry[late] > low) & (entry[late] <= high)
            t = entry[late[members]]
            if len(t) > _TIMES and low > 0:
                middle, half = (t.max() + t.min()) / 2, np.ptp(t) / 2
                moments = np.polynomial.chebyshev.chebvander((t - middle) / (half or 1), _TIMES - 1)
                first = np.full(_TIMES, late[members][0])
                found.append((first, middle + half * nodes, moments.sum(0) @ to_nodes))
                alone[members] = False
    found.append((late[alone], entry[late[alone]], np.ones(alone.sum())))
    return tuple(map(np.concatenate, zip(*found, strict=True)))


def log_entry_probability(form: Form, population: Population, entry: Entry) -> Array:
    """Of one block, averaged over the random effects and summed over its subjects."""

    def given(point: Array) -> Array:
        b = point[:, None] + 0 * entry.weight
        subjects = subjects_given(form, population.values, b, entry.features)
        totals = (cumulative_hazards(form, subjects, own).values() for own in entry.spans)
        return -sum(map(sum, totals))

    effects = EffectsDistribution.of(population).at(entry.points.T)
    logs = jax.nn.logsumexp(jax.vmap(given)(effects.T) + entry.log_weights[:, None], axis=0)
    return (entry.weight * logs).sum()
