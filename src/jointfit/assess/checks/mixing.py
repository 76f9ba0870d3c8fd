"""Checks of the chains."""

from collections.abc import Iterator

import numpy as np

from jointfit.assess.checks.verdicts import Check, numerical, skipped
from jointfit.posterior.posterior import Posterior
from jointfit.sampling.accuracy import TOLERANCE
from jointfit.sampling.convergence import LEAST_ESS, MOST_R_HAT, MOST_SUBJECT_R_HAT, Diagnostics

_LEAST_BFMI = 0.3
_INTEGRATED = {"parameters": "stand-in likelihood", "effects": "integrals over the random effects"}


def mixing_checks(posterior: Posterior) -> Iterator[Check]:
    found, names = Diagnostics.of(posterior.values), posterior.names
    longer = (
        "Leave 'draws' unset or raise 'max_draws'. If that fails, simplify the model or tighten "
        "its priors."
    )
    yield numerical(
        "R-hat",
        found.r_hat.max(),
        "at most",
        MOST_R_HAT,
        f"The largest, of {names[found.r_hat.argmax()]}.",
        longer,
    )
    for part, ess in (("bulk", found.ess_bulk), ("tail", found.ess_tail)):
        yield numerical(
            f"{part} ESS",
            ess.min(),
            "at least",
            LEAST_ESS,
            f"The smallest, of {names[ess.argmin()]}.",
            longer,
        )
    if "subjects_r_hat" in posterior.record and posterior.frozen.effects:
        yield numerical(
            "R-hat of the random effects",
            posterior.record["subjects_r_hat"],
            "at most",
            MOST_SUBJECT_R_HAT,
            "The largest of any subject.",
            longer,
        )
    for over, error in posterior.record.get("marginal_error", {}).items():
        yield numerical(
            f"marginal sampler: {_INTEGRATED[over]}",
            error,
            "at most",
            TOLERANCE,
            "Its largest error in any parameter, in posterior SDs, as measured in the fit.",
            'Fit with sampler="hmc".',
        )
    if "energy" not in posterior.stats:
        yield from (
            skipped(name, "Metropolis has no such diagnostic.")
            for name in ("divergences", "energy")
        )
        return
    reshape = (
        "Use a less steep association, fewer random effects or tighter priors; or try another "
        "sampler."
    )
    yield numerical(
        "divergences",
        posterior.stats["diverging"].sum(),
        "at most",
        0,
        "Among the kept draws.",
        reshape,
    )
    energy = posterior.stats["energy"]
    fraction = np.mean(np.diff(energy) ** 2, 1) / energy.var(1)
    yield numerical(
        "energy",
        fraction.min(),
        "at least",
        _LEAST_BFMI,
        "The smallest E-BFMI of a chain.",
        reshape,
    )
