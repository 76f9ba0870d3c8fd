"""Leave-one-subject-out cross-validation by PSIS, WAIC, and the comparison of fits."""

import hashlib
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from jointfit.assess.loo import Loo, standard_error
from jointfit.assess.marginal import gathered, marginal
from jointfit.assess.psis import left_out
from jointfit.data.episodes import observed_episodes
from jointfit.errors import InputError
from jointfit.latent.draws import Draws, evenly
from jointfit.latent.every_draw import Found
from jointfit.posterior.posterior import Posterior


def _marginal(
    posterior: Posterior, count: int, finish: Callable[[Found], np.ndarray], closer: float = 1.0
) -> np.ndarray:
    if not isinstance(count, int) or count < 100:
        raise InputError("'draws' must be a whole number of at least 100.")
    draws = Draws(posterior.frozen, posterior.pooled[evenly(count, len(posterior.pooled))])
    return gathered(marginal(draws, posterior.study, posterior.rule.own_nodes(), finish, closer))


def log_likelihoods(posterior: Posterior, draws: int) -> np.ndarray:
    """[draw, subject]."""
    return _marginal(posterior, draws, lambda found: found.draws)


def _scores(found: Found) -> np.ndarray:
    own = np.ascontiguousarray(found.draws.T)
    highest, penalty, (without, k) = own.max(1), own.var(1, ddof=1), left_out(own)
    within = highest + np.log(np.exp(own - highest[:, None]).mean(1))
    return np.array([without, within - without, k, within - penalty, penalty, found.error])


def loo(posterior: Posterior, draws: int, closer: float = 1.0) -> Loo:
    names = ("elpd_loo", "p_loo", "pareto_k", "elpd_waic", "p_waic", "integration_error")
    columns = dict(zip(names, _marginal(posterior, draws, _scores, closer), strict=True))
    return Loo(
        pd.DataFrame({"id": posterior.study.ids} | columns), min(draws, len(posterior.pooled))
    )


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(
        b"".join(np.asarray(array, float).tobytes() for array in arrays)
    ).hexdigest()


def _outcomes(posterior: Posterior) -> dict[str, object]:
    """What the likelihood is a density of. The names and the order of submodels do not matter."""
    spec, study, responses = posterior.frozen.spec, posterior.study, []
    for marker in posterior.frozen.markers:
        rows = study.markers[marker.name].visits
        at = marker.observed(rows, study.ids)
        limits = [at.known[side] for side in ("lower", "upper") if side in at.known]
        masses = marker.family.discrete or (marker.family.has_zeros and (at.y == 0).any())
        kind = marker.family.discrete, bool(masses)
        responses.append((_digest(rows.subject, rows.time, at.y, *limits), kind))
    return {
        "subjects": study.ids.tolist(),
        "responses (their values, transformation, detection limits or being discrete)": sorted(
            responses
        ),
        "follow-up times": _digest(*study.records[:3]),
        "sets of events": sorted(
            _digest(*study.events_of(k)[:2]) for k in range(len(posterior.frozen.hazards))
        ),
        "times at risk": sorted(
            _digest(*observed_episodes(spec, study, name)[0].joined()) for name in spec.events
        ),
    }


def require_comparable(posteriors: Mapping[str, Posterior]) -> None:
    if len(posteriors) < 2:
        raise InputError("Give at least two fits to compare.")
    (first, expected), *rest = (
        (name, _outcomes(posterior)) for name, posterior in posteriors.items()
    )
    for name, found in rest:
        for what in expected:
            if found[what] != expected[what]:
                raise InputError(
                    f"'{first}' and '{name}' have different {what}, so their likelihoods cannot "
                    "be compared."
                )


def compare(posteriors: Mapping[str, Posterior], draws: int) -> pd.DataFrame:
    """The integrals are refined until their error is small beside every standard error."""
    require_comparable(posteriors)
    results = {name: loo(posterior, draws) for name, posterior in posteriors.items()}
    smallest = _ranking(results)["se_diff"].iloc[1:].min()
    for name, result in results.items():
        if result.summary()["integration_error"] > max(smallest / 10, 0.05):
            results[name] = loo(posteriors[name], draws, closer=8)
    return _ranking(results)


def _ranking(results: Mapping[str, Loo]) -> pd.DataFrame:
    ranked = sorted(results, key=lambda name: -results[name].pointwise["elpd_loo"].sum())
    rows = []
    for name in ranked:
        gap = results[name].pointwise["elpd_loo"] - results[ranked[0]].pointwise["elpd_loo"]
        rows.append(
            {
                "model": name,
                "elpd_diff": gap.sum(),
                "se_diff": standard_error(gap),
                **results[name].summary(),
            }
        )
    return pd.DataFrame(rows)
