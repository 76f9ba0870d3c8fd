"""From a model and a study to a posterior."""

from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from jointfit.data.audit import Audit
from jointfit.data.study import Study
from jointfit.errors import InputError, listing
from jointfit.learning.pilot import Pilot
from jointfit.posterior.estimates import Estimates
from jointfit.posterior.posterior import Posterior
from jointfit.posterior.surprise_limits import learned_limits
from jointfit.progress import silenced
from jointfit.sampling.refit import Refit
from jointfit.sampling.run import sample
from jointfit.sampling.sample import Interrupted, Sample
from jointfit.sampling.settings import Settings
from jointfit.spec.model import ModelSpec
from jointfit.structure.model import FrozenModel

# Five clusters of unequal sizes count for about this many equal ones.
_FEWEST_FOR_A_COEFFICIENT = 4


def require_suitable_sampler(spec: ModelSpec, settings: Settings) -> None:
    if settings.sampler not in ("auto", "marginal"):
        spec.refuse_sandwich(
            f'The sampler "{settings.sampler}"',
            "The sandwich covariance is of the likelihood with the random effects integrated out, "
            "which only the marginal sampler takes. Leave 'sampler' out.",
        )
    if spec.centre and settings.sampler == "metropolis":
        raise InputError("The Metropolis sampler is not supported together with centres.")
    if spec.steps and settings.sampler != "metropolis":
        raise InputError(
            f"'{spec.steps[0].text}' is a step in a trajectory, which has no gradient for "
            f'{settings.kernel} to follow. Use the Metropolis sampler (sampler="metropolis", '
            "or --sampler metropolis), or a smooth step such as expit(5 * (value(marker) - 1))."
        )


def require_supported_coefficients(posterior: Posterior) -> None:
    """A few clusters cannot show how clusters vary, so the sandwich would be falsely confident."""
    spec = posterior.frozen.spec
    counts = posterior.record.get("sandwich", {}).get("effective_clusters", {})
    if few := [name for name, count in counts.items() if count < _FEWEST_FOR_A_COEFFICIENT]:
        column = spec.cluster or spec.roster_id
        raise InputError(
            f"With {spec.sandwich_option}, each coefficient must rest on five or more levels of "
            f"'{column}', or its interval would be too narrow. These rest on fewer: "
            f"{listing(f'{name} ({counts[name]:.1f})' for name in few)}. Merge rare levels, put "
            f"the term in strata(), or model the dependence with (1 | {column}) instead."
        )


@silenced()  # The sampler has a bar of its own, which obeys the settings.
def draw_posterior(
    frozen: FrozenModel,
    study: Study,
    audit: Audit,
    pilot: Pilot,
    settings: Settings,
    checkpoint: Path | None = None,
) -> Posterior:
    def described(result: Sample) -> Posterior:
        result.record["versions"] = {name: version(name) for name in ("jointfit", "jax", "numpy")}
        result.record["subjects"] = len(study)
        posterior = Posterior(frozen, study=study, audit=audit, **result._asdict())
        result.record.update(learned_limits(posterior, study))
        return posterior

    try:
        return described(sample(frozen, study, pilot, settings, checkpoint))
    except Interrupted as stop:
        raise Interrupted(described(stop.partial)) from None


class Earlier(NamedTuple):
    """What a first fit hands to its refits. It can be pickled."""

    names: list[str]  # of its parameters
    refit: Refit

    @classmethod
    def of(cls, posterior: Posterior) -> "Earlier":
        """Only the marginal sampler's means are handed on, since they are of one mode."""
        record = posterior.record
        if record.get("sampler") != "marginal":
            return cls([], Refit())
        rule = posterior.rule if record["adaptations"] else None
        return cls(posterior.names, Refit(posterior.pooled.mean(0), rule))


@silenced()
def draw_again(
    frozen: FrozenModel, study: Study, pilot: Pilot, settings: Settings, earlier: Earlier
) -> Estimates:
    """The parameters alone, from data much like the `earlier` fit's."""
    names = [f"{parameter.submodel}: {parameter.term}" for parameter in frozen.parameters]
    # A fold's own knots move its coefficients a little, which is no harm to a start.
    refit = earlier.refit if names == earlier.names else Refit()
    result = sample(frozen, study, pilot, settings, refit=refit)
    return Estimates(frozen, result.values, result.diagnostics, result.record)
