"""Subjects' futures, given what was known of them at a landmark.

A prediction is a ratio of two integrals over the random effects b, at each draw of θ:

    E[g | history] = ∫ g(b) p(history | b) p(b) db / ∫ p(history | b) p(b) db.

This is dynamic prediction (Rizopoulos 2011). Both g and the history hold integrals over time too.
This module chooses each subject's rule over time, hands them to `latent`, and looks at every error
that comes back.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import at_risk
from jointfit.catalog.backend import float64
from jointfit.data.study import Study
from jointfit.errors import ConvergenceWarning, InputError, listing
from jointfit.latent.draws import Draws
from jointfit.latent.groups import in_groups
from jointfit.latent.mixture import effective_points
from jointfit.latent.posterior import ROUGH, SubjectPosteriors, first_block
from jointfit.latent.summary import Summary
from jointfit.latent.tiles import Quantity
from jointfit.likelihood.events import event_log_likelihood
from jointfit.likelihood.trajectory import subjects_given
from jointfit.posterior.intervals import weighted_interval
from jointfit.predict.setup import time_rules
from jointfit.quadrature.refine import refine
from jointfit.quadrature.time import Rule

T = TypeVar("T")
# Of a risk. The rules over time and over the random effects each get a quarter of the 0.001 that is
# allowed in an estimate.
TOLERANCE = 2.5e-4
_ERRORS_SUMMED = 3  # of the rule over time, that over the effects, and the surface
# Rules over time are compared at these multiples of a posterior SD, along the diagonal of z. They
# span most of the posterior, and leave out the far tails, which weigh little.
_SPREAD = np.array([0, 1.5, -1.5])
# An error δ(b) in the history's log density moves the mean of g by Cov(g, δ), which is at most
# SD(g) SD(δ). A risk's SD is at most 1/2, and half of that is taken as usual.
_USUAL_SD = 0.25
# Points for an interval that includes the random effects. The parameters' uncertainty needs more
# of them, and a study with many events has little.
_POINTS = 4096
_FEWER_POINTS = 512
_MANY_EVENTS = 2000
_FEWEST_EFFECTIVE = 50  # of those points. With fewer, a 95% interval's end rests on one.

MakeQuantity = Callable[[Layout, np.ndarray, Rule], Quantity]
"""From a layout of some subjects, their positions in the study, and a rule over time."""
Finish = Callable[[np.ndarray, SubjectPosteriors], tuple[np.ndarray, T]]
"""From some subjects' positions and posteriors, to each one's error and any result."""


def require_defined(ids: np.ndarray, summary: Summary) -> None:
    if (undefined := ~summary.is_finite()).any():
        raise InputError(
            "The hazard is undefined for plausible trajectories of subjects "
            f"{listing(ids[undefined])}. Check their measurements."
        )


def spread_of(posteriors: SubjectPosteriors, level: float) -> dict[str, np.ndarray]:
    """The quantity's median and interval, over the parameters and the random effects alike."""
    events = sum(sum(hazard.constants.events) for hazard in posteriors.draws.frozen.hazards)
    weights, values = posteriors.sample(_FEWER_POINTS if events > _MANY_EVENTS else _POINTS)
    effective = effective_points(weights)
    if (effective < min(_FEWEST_EFFECTIVE, len(weights) / 2)).any():
        _warn(f"An interval rests on only {effective.min():.0f} effective points.")
    return weighted_interval(weights, values, level)


def _warn(what: str) -> None:
    advice = "Their histories are very unlike the study's: check their values and units."
    warnings.warn(f"{what} {advice}", ConvergenceWarning, stacklevel=6)


def each_subject(
    draws: Draws,
    study: Study,
    quantity: MakeQuantity,
    results: int,
    finish: Finish[T],
    tolerance: float = TOLERANCE,
) -> Iterator[tuple[np.ndarray, T]]:
    """Groups of subjects, and their results. Each subject has about `results` numbers at once."""
    for suited, members in draws.by_centre(study):
        work = partial(_of_group, suited, study, quantity, finish, tolerance, members)
        for _, parts in in_groups(study.of(members), results, work):
            for subjects, errors, result in parts:
                if (rough := ~(errors < max(ROUGH, _ERRORS_SUMMED * tolerance))).any():
                    _warn(
                        f"The predictions for subjects {listing(study.ids[subjects[rough]])} could "
                        f"be integrated only to about {errors.max():.2g}."
                    )
                yield subjects, result


def _of_group(
    draws: Draws,
    study: Study,
    quantity: MakeQuantity,
    finish: Finish[T],
    tolerance: float,
    among: np.ndarray,
    group: np.ndarray,
) -> list[tuple[np.ndarray, np.ndarray, T]]:
    """Those of a group who need the same rule over time, their errors and their result.

    The `group` holds positions in `among`, which holds positions in the study.
    """
    subjects = among[group]
    rules = time_rules(draws.frozen)

    def posteriors_of(some: np.ndarray, rule: Rule) -> SubjectPosteriors:
        layout = _layout_of(draws, study, some)
        return SubjectPosteriors(draws, layout, rule, quantity(layout, some, rule), len(study))

    under_first_rule = posteriors_of(subjects, rules[0])
    effects = _trial_effects(under_first_rule)

    def under(rule: Rule, members: np.ndarray) -> np.ndarray:
        return _given_effects(
            draws, study, quantity, subjects[members], effects[..., members], rule
        )

    in_time = refine(under, rules, _error_in_time, tolerance, len(subjects))
    parts = []
    for position in np.unique(in_time.position):
        has_rule = in_time.position == position
        if position == 0 and has_rule.all():
            posteriors = under_first_rule
        else:
            posteriors = posteriors_of(subjects[has_rule], rules[position])
        errors, result = finish(subjects[has_rule], posteriors)
        parts.append((subjects[has_rule], in_time.error[has_rule] + errors, result))
    return parts


def _layout_of(draws: Draws, study: Study, subjects: np.ndarray) -> Layout:
    return Layout.of(draws.frozen, study.of(subjects), len(subjects), dense=True)


def _trial_effects(posteriors: SubjectPosteriors) -> np.ndarray:
    """[effect, trial, subject]: the random effects at which rules over time are compared."""
    mean, factor = posteriors.exact.plus(posteriors.approximation).moments()
    diagonal_length = max(len(mean), 1) ** 0.5
    return np.asarray(mean[:, None] + factor.sum(1)[:, None] * _SPREAD[:, None] / diagonal_length)


def _given_effects(
    draws: Draws,
    study: Study,
    quantity: MakeQuantity,
    subjects: np.ndarray,
    effects: np.ndarray,
    rule: Rule,
) -> np.ndarray:
    """[row, trial, subject], at the mean of θ. Row 0 is the log-likelihood of the events in the
    history, and the quantities follow."""
    form = draws.frozen.form
    repeated = np.tile(subjects, len(_SPREAD))
    layout = _layout_of(draws, study, repeated)
    b = effects.reshape(len(effects), len(repeated))
    given = subjects_given(form, draws.given(Draws.MEAN).values, b, first_block(layout.subjects))
    wanted = quantity(layout, repeated, rule)
    with np.errstate(all="ignore"), float64():
        past = event_log_likelihood(form, given, first_block(at_risk(layout, rule)))
        rows = np.vstack([past, wanted.function(form, given, wanted.arrays)])
    return rows.reshape(-1, len(_SPREAD), len(subjects))


def _error_in_time(coarse: np.ndarray, fine: np.ndarray) -> np.ndarray:
    """The worst quantity's change, and how much that of the history's density tilts its mean."""
    agree = (fine == coarse) | (np.isnan(fine) & np.isnan(coarse))
    change = np.where(agree, 0, fine - coarse)
    of_quantity = abs(change[1:] / np.fmax(abs(fine[1:]), 1)).mean(1).max(0)
    tilt = _USUAL_SD * change[0].std(0)
    return np.asarray(of_quantity + tilt)
