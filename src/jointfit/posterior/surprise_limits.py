"""How surprising a new subject's measurements may be before they are doubted.

Real residuals have heavier tails than any family, and often on one side only. So each limit is
what the study's own subjects reach, with a margin, and never under what chance could give.
"""

from typing import Any, NamedTuple

import numpy as np

from jointfit.data.study import Study
from jointfit.latent.draws import Draws, evenly
from jointfit.latent.surprise import surprises
from jointfit.posterior.estimates import Estimates

_LEAST = 7.0  # SDs. Real studies of a few hundred often reach 6, where half of them reach only 5.
_MARGIN = 1.5  # over the study's own worst
_ONE_IN = 500  # A large study has slips of its own, so its worst 1 in 500 subjects do not count.
_MOST_SUBJECTS = 5000  # which place that quantile well enough
_KEY = "surprise_limits"


class Limits(NamedTuple):
    """Of one marker, in SDs."""

    below: float = _LEAST
    above: float = _LEAST
    course: float = _LEAST


def learned_limits(estimates: Estimates, study: Study) -> dict[str, Any]:
    """An entry for the fit's record."""
    sample, limits = study.of(evenly(_MOST_SUBJECTS, len(study))), {}
    draws = Draws(estimates.frozen, estimates.pooled.mean(0, keepdims=True))
    for name, surprise in surprises(draws, sample).items():
        subject, (below, above) = sample.markers[name].visits.subject, np.zeros((2, len(sample)))
        np.fmax.at(below, subject, -surprise.of_visits)
        np.fmax.at(above, subject, surprise.of_visits)
        ordered = np.sort([below, above, surprise.of_courses])
        worst = ordered[:, -1 - len(sample) // _ONE_IN]
        limits[name] = np.fmax(_LEAST, (_MARGIN * worst).round(1)).tolist()
    return {_KEY: limits}


def limits_of(estimates: Estimates, marker: str) -> Limits:
    """Fits of multiply imputed data have the same measurements, so the first speaks for all."""
    record = estimates.record.get("pooled", [estimates.record])[0]
    return Limits(*record.get(_KEY, {}).get(marker, ()))
