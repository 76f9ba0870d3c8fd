"""The one hazard function, and its integral. Fitting, checks and simulation all come here."""

from collections.abc import Callable, Mapping
from functools import cache

from jointfit.arrays.blocks import per_subject
from jointfit.arrays.features import TimeFeatures
from jointfit.arrays.spans import Span
from jointfit.catalog.associations import ASSOCIATIONS
from jointfit.catalog.backend import Array, namespace, stored
from jointfit.catalog.baselines import BASELINES
from jointfit.catalog.splines import truncated_cubics
from jointfit.likelihood.trajectory import Subjects, trajectory
from jointfit.likelihood.weights import power_law_factors, step_pieces
from jointfit.spec.expression import Association, evaluate
from jointfit.spec.predictor import MAIN
from jointfit.spec.syntax import Node
from jointfit.structure.form import Form, HazardForm, cut

Forced = Mapping[Node | Association, Array]
"""Values to use in place of some readings or comparisons."""


def reader(
    form: Form,
    subjects: Subjects,
    at: TimeFeatures,
    live: Array = True,
    forced: Forced | None = None,
) -> Callable[[Node], Array]:
    """A function that evaluates expressions of the trajectories."""
    xp = namespace(subjects.values)
    given: dict[Node | Association, Array] = dict(zip(form.leaves, at.leaves, strict=False))
    given.update(forced or {})

    @cache
    def reading(association: Association) -> Array:
        if association in given:
            return given[association]
        return trajectory(form, subjects, association, at.readings[association], live)

    def known(node: Node) -> Array:
        # Masking on both sides of an expression keeps padding from putting NaN in a gradient.
        if node.calls(*ASSOCIATIONS):
            return xp.where(live, reading(Association.of(node)), 1.0)
        return given.get(node)

    def read(node: Node) -> Array:
        if node.calls(*ASSOCIATIONS):
            return reading(Association.of(node))
        return xp.where(live, evaluate(node, known, dict(form.functions)), 0.0)

    return read


def hazard_parts(
    form: Form, name: str, at: TimeFeatures, read: Callable[[Node], Array]
) -> list[Array]:
    """What multiplies each of a subject's coefficients."""
    parts = list(at.hazards[name][MAIN])
    for k, factors in enumerate(form.predictor(name).readings):
        for factor in factors:
            parts[k] = parts[k] * read(factor)
    return parts


def _of_levels(
    hazard: HazardForm, subjects: Subjects, function: Callable[[Array], Array] = lambda x: x
) -> Array:
    """A function of the Intercept and the baseline's coefficients, as [..., subject or 1]."""
    own, strata = cut(subjects.values, hazard.levels), subjects.features.strata[hazard.name]
    if own.ndim > 1:
        return function((own.reshape(hazard.strata, -1, own.shape[1]) * strata[:, None]).sum(0))
    found = function(own.reshape(hazard.strata, -1).T)
    return found if len(strata) == 1 else found @ strata


def log_baseline(hazard: HazardForm, subjects: Subjects, basis: Array) -> Array:
    levels = _of_levels(hazard, subjects)
    return stored(levels[0] + BASELINES[hazard.baseline].curve(levels[1:], basis))


def node_weights(hazard: HazardForm, subjects: Subjects, span: Span) -> Array:
    if hazard.name not in span.from_zero:
        return span.weights
    factors = stored(_of_levels(hazard, subjects, lambda x: power_law_factors(x[1], *span.panel)))
    own = namespace(factors).where(span.from_zero[hazard.name][:, None], factors, 1.0)
    return span.weights * own.reshape(span.weights.shape)


def log_hazards(
    form: Form,
    subjects: Subjects,
    at: TimeFeatures,
    live: Array = True,
    forced: Forced | None = None,
) -> dict[str, Array]:
    """log h of each hazard that `at` is for, as [node, row]. It has meaning only where `live`.

    Where `at` has no baseline, it is the relative hazard.
    """
    read, results = reader(form, subjects, at, live, forced), {}
    for hazard in (hazard for hazard in form.hazards if hazard.name in at.hazards):
        name = hazard.name
        total = log_baseline(hazard, subjects, at.baselines[name]) if at.baselines else 0.0
        parts = hazard_parts(form, name, at, read)
        for coefficient, part in zip(subjects.coefficients[name, MAIN], parts, strict=True):
            total = total + coefficient * part
        smooths = zip(hazard.smooths, subjects.features.smooths[name], strict=True)
        for (argument, penalised), (knots, mixing) in smooths:
            weights = (cut(subjects.values, penalised).T @ mixing).T
            total = total + truncated_cubics(read(argument), knots, weights)
        for term in hazard.shared_terms:
            total = total + read(term)
        results[name] = total
    return results


def increments(form: Form, subjects: Subjects, span: Span) -> dict[str, Array]:
    """Each node's share of each cumulative hazard, as [node, row]."""
    xp, rows, live = namespace(subjects.values), subjects.in_rows(span.owner), span.weights != 0
    pieces: list[tuple[Array, Forced]] = [(1.0, {})]
    used = [
        f for p in form.predictors if p.key[0] in span.at.hazards for own in p.readings for f in own
    ]
    used += [node for h in form.hazards if h.name in span.at.hazards for node, _ in h.smooths]
    used += [node for h in form.hazards if h.name in span.at.hazards for node in h.shared_terms]
    if steps := [step for step in form.steps if any(step in f.walk() for f in used)]:
        read = reader(form, rows, span.at, live)
        gaps = {s: xp.broadcast_to(read(s.args[0]) - read(s.args[1]), live.shape) for s in steps}
        pieces = step_pieces(gaps, *span.panel)
    totals: dict[str, Array] = {}
    for share, sides in pieces:
        for name, log_hazard in log_hazards(form, rows, span.at, live, sides).items():
            rate = share * xp.exp(xp.where(live, log_hazard, 0.0))
            totals[name] = totals[name] + rate if name in totals else rate
    return {
        hazard.name: stored(totals[hazard.name]) * node_weights(hazard, rows, span)
        for hazard in form.hazards
        if hazard.name in totals
    }


def cumulative_hazards(form: Form, subjects: Subjects, span: Span) -> dict[str, Array]:
    """Each hazard's integral over the span, as [subject]."""
    # Some weights can be negative. Far out in the tails, where the rule no longer resolves the
    # hazard, a negative sum would otherwise look like an excellent fit.
    return {
        name: abs(per_subject(shares, span.owner, subjects.effects.shape[-1]))
        for name, shares in increments(form, subjects, span).items()
    }
