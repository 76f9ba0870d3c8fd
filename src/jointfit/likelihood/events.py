"""The event records' part of the likelihood, given the random effects.

Each episode at risk contributes

    δ log h(stop) − H(start, stop),

where δ is 1 if it ends in an event at a known time. An event that is known only to lie in
(stop, upper] adds log(1 − exp(−H(stop, upper))) instead of the first term.
"""

from collections.abc import Sequence

from jointfit.arrays.blocks import per_subject
from jointfit.arrays.spans import AtRisk, Events, Span
from jointfit.catalog.backend import Array, log1mexp, namespace
from jointfit.likelihood.hazard import cumulative_hazards, log_hazards
from jointfit.likelihood.trajectory import Subjects
from jointfit.structure.form import Form


def event_log_likelihood(form: Form, subjects: Subjects, risks: Sequence[AtRisk]) -> Array:
    """Each subject's, summed over their episodes."""
    xp = namespace(subjects.values)
    total = xp.zeros(subjects.effects.shape[-1], subjects.values.dtype)
    for risk in risks:
        total = total - sum(cumulative_hazards(form, subjects, risk.span).values())
        if risk.events is not None:
            total = total + _at_known_times(form, subjects, risk.events)
        if risk.window is not None:
            total = total + _in_intervals(form, subjects, risk.window)
    return total


def _at_known_times(form: Form, subjects: Subjects, events: Events) -> Array:
    xp = namespace(subjects.values)
    live = sum(events.of.values()) > 0
    hazards = log_hazards(form, subjects.in_rows(events.owner), events.at, live)
    of_cause = sum(xp.where(events.of[name], hazard, 0.0) for name, hazard in hazards.items())
    return per_subject(of_cause, events.owner, subjects.effects.shape[-1])


def _in_intervals(form: Form, subjects: Subjects, window: Span) -> Array:
    xp = namespace(subjects.values)
    has_interval = per_subject(window.weights, window.owner, subjects.effects.shape[-1]) > 0
    (cumulative,) = cumulative_hazards(form, subjects, window).values()  # Nothing competes.
    # The inner mask keeps the logarithm of 0 out of the gradient.
    return xp.where(has_interval, log1mexp(xp.where(has_interval, cumulative, 1.0)), 0.0)
