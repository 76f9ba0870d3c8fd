"""From a model and a study to a posterior."""

from importlib.metadata import version
from pathlib import Path

from jointfit.data.audit import Audit
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.learning.pilot import Pilot
from jointfit.posterior.posterior import Posterior
from jointfit.posterior.surprise_limits import learned_limits
from jointfit.progress import silenced
from jointfit.sampling.run import sample
from jointfit.sampling.sample import Interrupted, Sample
from jointfit.sampling.settings import Settings
from jointfit.spec.model import ModelSpec
from jointfit.structure.model import FrozenModel


def require_suitable_sampler(spec: ModelSpec, settings: Settings) -> None:
    if spec.centre and settings.sampler == "metropolis":
        raise InputError("The Metropolis sampler is not supported together with centres.")
    if spec.steps and settings.sampler != "metropolis":
        raise InputError(
            f"'{spec.steps[0].text}' is a step in a trajectory, which has no gradient for "
            f'{settings.kernel} to follow. Use the Metropolis sampler (sampler="metropolis", '
            "or --sampler metropolis), or a smooth step such as expit(5 * (value(marker) - 1))."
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
