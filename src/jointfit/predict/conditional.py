"""Subjects' futures, given what was known of them at a landmark.

Each subject's rules are refined for them alone, so the batch changes nothing.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import at_risk
from jointfit.catalog.backend import float64
from jointfit.data.study import Study
from jointfit.latent.densities import Quantity
from jointfit.latent.draws import Draws
from jointfit.latent.posterior import SubjectPosteriors, first_block, in_groups
from jointfit.likelihood.events import event_log_likelihood
from jointfit.likelihood.trajectory import subjects_given
from jointfit.predict.setup import time_rules
from jointfit.quadrature.refine import refine
from jointfit.quadrature.time import Rule

T = TypeVar("T")
TOLERANCE = 2.5e-4  # of a risk, for the rule over time and for that over the random effects
_SPREAD = np.array([0, 1.5, -1.5])  # where rules over time are compared, in posterior SDs


def each_subject(
    draws: Draws,
    study: Study,
    quantity: Callable[[Layout, np.ndarray, Rule], Quantity],
    results: int,
    finish: Callable[[SubjectPosteriors], T],
    tolerance: float = TOLERANCE,
) -> Iterator[tuple[np.ndarray, np.ndarray, T]]:
    """Groups of subjects, the error of their rule over time, and `finish` of their posteriors.

    `quantity` is given a layout of some subjects, and their positions in the study.
    """
    for own, members in draws.by_centre(study):
        work = partial(_of_group, own, study, quantity, finish, tolerance, members)
        for _, found in in_groups(study.of(members), results, work):
            yield from found


def _of_group(
    draws: Draws,
    study: Study,
    quantity: Callable[[Layout, np.ndarray, Rule], Quantity],
    finish: Callable[[SubjectPosteriors], T],
    tolerance: float,
    among: np.ndarray,
    group: np.ndarray,
) -> list[tuple[np.ndarray, np.ndarray, T]]:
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
        change = np.nan_to_num((fine - coarse) / np.maximum(abs(fine), 1))
        return np.asarray(abs(change[1:]).mean(1).max(0) + change[0].std(0) / 4)

    position, *_, errors = refine(under, rules, error, tolerance, len(subjects))
    found = []
    for k in np.unique(position):
        own = position == k
        chosen = first if own.all() and not k else posteriors(subjects[own], rules[k])
        found.append((subjects[own], errors[own], finish(chosen)))
    return found
