"""Subjects' futures, given what was known of them at a landmark.

A prediction is a ratio of two integrals over the random effects b, at each draw of θ:

    E[g | history] = ∫ g(b) p(history | b) p(b) db / ∫ p(history | b) p(b) db.

Both g and the history hold integrals over time too. This module chooses each subject's rule over
time, hands them to `latent`, and looks at every error that comes back.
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
from jointfit.latent.posterior import SubjectPosteriors, first_block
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
ROUGH = 0.005  # an error that shows in a risk's second digit, and so is worth a warning
_ERRORS_SUMMED = 3  # of the rule over time, that over the effects, and the surface
_SPREAD = np.array([0, 1.5, -1.5])  # where rules over time are compared, in posterior SDs
# Points for an interval that includes the random effects. The parameters' own uncertainty needs
# more of them, and a study with this many events has little.
_POINTS, _FEWER_POINTS, _MANY_EVENTS = 4096, 512, 2000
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
    effective = 1 / (weights**2).sum(0)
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
    """Those of a group who need the same rule over time, their errors and their result."""
    subjects = among[group]
    frozen, form, rules = draws.frozen, draws.frozen.form, time_rules(draws.frozen)

    def layout_of(subjects: np.ndarray) -> Layout:
        return Layout.of(frozen, study.of(subjects), len(subjects), dense=True)

    def posteriors(subjects: np.ndarray, rule: Rule) -> SubjectPosteriors:
        layout = layout_of(subjects)
        return SubjectPosteriors(draws, layout, rule, quantity(layout, subjects, rule), len(study))

    first = posteriors(subjects, rules[0])
    mean, factor = first.exact.plus(first.approximation).moments()
    b = mean[:, None] + factor.sum(1)[:, None] * _SPREAD[:, None] / max(form.effects, 1) ** 0.5

    def under(rule: Rule, members: np.ndarray) -> np.ndarray:
        repeated = np.tile(subjects[members], len(_SPREAD))
        layout, values = layout_of(repeated), draws.given(-1).values
        given = subjects_given(
            form,
            values,
            b[..., members].reshape(len(b), len(repeated)),
            first_block(layout.subjects),
        )
        function, arrays, _ = quantity(layout, repeated, rule)
        with np.errstate(all="ignore"), float64():
            past = event_log_likelihood(form, given, first_block(at_risk(layout, rule)))
            return np.vstack([past, function(form, given, arrays)]).reshape(
                -1, len(_SPREAD), len(members)
            )

    def error(coarse: np.ndarray, fine: np.ndarray) -> np.ndarray:
        """The quantity's own change, and how much that of the history's density tilts it."""
        agree = (fine == coarse) | (np.isnan(fine) & np.isnan(coarse))
        change = np.where(agree, 0, (fine - coarse) / np.maximum(abs(fine), 1))
        return np.asarray(abs(change[1:]).mean(1).max(0) + change[0].std(0) / 4)

    in_time = refine(under, rules, error, tolerance, len(subjects))
    parts = []
    for position in np.unique(in_time.position):
        theirs = in_time.position == position
        is_first = theirs.all() and not position
        chosen = first if is_first else posteriors(subjects[theirs], rules[position])
        errors, result = finish(subjects[theirs], chosen)
        parts.append((subjects[theirs], in_time.error[theirs] + errors, result))
    return parts
