"""A block of subjects' joint density, in two parts: one that is exactly normal in the random
effects, and the rest."""

from typing import NamedTuple

import numpy as np

from jointfit.arrays.features import SubjectFeatures
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import AtRisk, at_risk
from jointfit.arrays.visits import Sums, Visits, sums, visits
from jointfit.catalog.backend import Array, namespace, total
from jointfit.likelihood import centres
from jointfit.likelihood.effects import EffectsDistribution
from jointfit.likelihood.events import event_log_likelihood
from jointfit.likelihood.markers import conjugate_terms, marker_log_likelihood
from jointfit.likelihood.population import Population
from jointfit.likelihood.trajectory import Subjects
from jointfit.quadrature.time import Rule
from jointfit.structure.form import Form


class Block(NamedTuple):
    real: Array  # [subject]: false for padding
    features: SubjectFeatures
    sums: dict[str, Sums]  # of the conjugate markers
    visits: dict[str, Visits]  # of the others
    risks: tuple[AtRisk, ...]


def block_arrays(layout: Layout, rule: Rule, values: np.ndarray, each: bool = False) -> Block:
    """`values` are any that are near the truth. With `each`, a subject's constant is their own."""
    form, markers = layout.frozen.form, layout.frozen.markers
    return Block(
        layout.blocks.real,
        layout.subjects,
        {
            m.name: sums(layout, m, values[form.predictor(m.name).fixed], each)
            for m in markers
            if m.conjugate
        },
        {m.name: visits(layout, m) for m in markers if not m.conjugate},
        at_risk(layout, rule),
    )


def normal_part(form: Form, population: Population, block: Block) -> tuple[Array, Array, Array]:
    """The precision, the linear term and the constant of the effects' own density times the
    conjugate markers'. The constant leaves out the former's."""
    xp, q, n = namespace(population.values), form.effects, block.real.shape[-1]
    prior = EffectsDistribution.of(population).normal_approximation()
    precision = xp.broadcast_to(prior.precision[..., None], (q, q, n))
    linear = xp.broadcast_to(prior.linear[..., None], (q, n))
    constant = xp.zeros(1, precision.dtype)
    for name, own in block.sums.items():
        effects = form.predictor(name).effects
        square, line, rest = conjugate_terms(form, form.marker(name), population.values, own)
        if (k := sum(position < q for position in effects)) < len(effects):
            u = centres.of_subjects(form, population.values, block.features)[
                np.array(effects[k:]) - q
            ]
            shift = total(square[:, k + j] * row for j, row in enumerate(u))
            each = total(u * (line[k:] - 0.5 * shift[k:]))
            rest = rest + (each if rest.shape == each.shape else each.sum())
            square, line = square[:k, :k], line[:k] - shift[:k]
        precision = precision + _placed(square, effects[:k], q)
        linear, constant = linear + _placed(line, effects[:k], q), constant + rest
    return precision, linear, constant


def _placed(x: Array, positions: tuple[int, ...], q: int) -> Array:
    """A vector or a matrix for each subject, among zeros for the other effects."""
    xp, axes = namespace(x), x.ndim - 1
    if positions[-1] - positions[0] < len(positions):
        return xp.pad(x, [(positions[0], q - 1 - positions[-1])] * axes + [(0, 0)])
    index = np.array([positions.index(k) if k in positions else len(x) for k in range(q)])
    return xp.pad(x, [(0, 1)] * axes + [(0, 0)])[np.ix_(*[index] * axes)]


def other_part(form: Form, subjects: Subjects, block: Block) -> Array:
    """Each subject's log-likelihood of their events and of the markers that are not conjugate."""
    found = event_log_likelihood(form, subjects, block.risks)
    for name, own in block.visits.items():
        found = found + marker_log_likelihood(form, form.marker(name), subjects, own)
    return found
