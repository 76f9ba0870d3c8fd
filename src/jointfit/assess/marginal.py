"""Each subject's likelihood, with their random effects integrated out."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import pandas as pd

from jointfit.arrays.layout import Layout
from jointfit.data.study import Study
from jointfit.latent.draws import Draws
from jointfit.latent.every_draw import Found
from jointfit.latent.posterior import SubjectPosteriors, in_groups
from jointfit.quadrature.refine import refine
from jointfit.quadrature.time import Rule
from jointfit.structure.model import FrozenModel

T = TypeVar("T")
_VARIANTS = 16  # of the Sobol points, so that subjects' errors cancel
_OF_TOTAL = 0.005  # the tolerance of the rule over time, at given parameters


def marginal(
    draws: Draws, study: Study, rule: Rule, finish: Callable[[Found], T], closer: float = 1.0
) -> Iterator[tuple[np.ndarray, T]]:
    """Groups of subjects, and `finish` of their log-likelihoods [draw, subject] and errors."""
    frozen = draws.frozen
    # A product rule errs in the same direction for everyone, but is cheap to refine.
    tolerance = (2e-4 if frozen.suits_a_product_rule else 3e-3) / closer

    def integrals(own: Study, subjects: np.ndarray) -> Found:
        layout = Layout.of(frozen, own, len(own), dense=True)
        found = SubjectPosteriors(
            draws, layout, rule, None, len(study), subjects % _VARIANTS
        ).log_integral(tolerance)
        return Found(found.draws[:, 0], found.error[0])

    def work(subjects: np.ndarray) -> T:
        own = study.of(subjects)
        found = integrals(own, subjects)
        if Layout.of(frozen, own).is_delayed:  # the divisor is the likelihood of surviving to entry
            divisor = integrals(own.at_entry(own.records.entry), subjects)
            found = Found(found.draws - divisor.draws, found.error - divisor.error)
        return finish(found)

    return in_groups(study, len(draws), work)


def gathered(groups: Iterator[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Along the last axis, in the study's order."""
    subjects, found = zip(*groups, strict=True)
    return np.asarray(np.concatenate(found, -1)[..., np.argsort(np.concatenate(subjects))])


def marginal_at(frozen: FrozenModel, study: Study, values: np.ndarray) -> pd.DataFrame:
    """At one vector of values, with every rule refined until it no longer matters."""
    draws, rules = (
        Draws(frozen, values[None]),
        Layout.of(frozen, study).initial_rule().own_nodes().ladder(),
    )

    def under(rule: Rule, _: np.ndarray) -> np.ndarray:
        return gathered(marginal(draws, study, rule, np.vstack, closer=5))[..., None]

    _, coarse, fine, _ = refine(under, rules[:5], lambda a, b: abs(a - b)[0].sum(), _OF_TOTAL)
    error = abs(fine[1]) + abs(fine[0] - coarse[0])
    return pd.DataFrame({"id": study.ids, "log_likelihood": fine[0, :, 0], "error": error[:, 0]})
