"""The event records' part of the likelihood."""

from collections.abc import Sequence

from jointfit.arrays.blocks import per_subject
from jointfit.arrays.spans import AtRisk
from jointfit.catalog.backend import Array, log1mexp, namespace
from jointfit.likelihood.hazard import cumulative_hazards, log_hazards
from jointfit.likelihood.trajectory import Subjects
from jointfit.structure.form import Form


def event_log_likelihood(form: Form, subjects: Subjects, risks: Sequence[AtRisk]) -> Array:
    """Each subject's sum over episodes of δ log h(stop) − ∫ h."""
    xp, count = namespace(subjects.values), subjects.effects.shape[-1]
    total = xp.zeros(count, subjects.values.dtype)
    for span, events, window in risks:
        total = total - sum(cumulative_hazards(form, subjects, span).values())
        if events is not None:
            live = sum(events.of.values()) > 0
            rates = log_hazards(form, subjects.in_rows(events.owner), events.at, live)
            own = sum(xp.where(events.of[name], rate, 0.0) for name, rate in rates.items())
            total = total + per_subject(own, events.owner, count)
        if window is not None:
            within = per_subject(window.weights, window.owner, count) > 0
            (chance,) = cumulative_hazards(form, subjects, window).values()
            total = total + xp.where(within, log1mexp(xp.where(within, chance, 1.0)), 0.0)
    return total
