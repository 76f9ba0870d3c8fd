"""Find the marginal posterior's highest mode, from several starts.

The first start is the rough values. A term that the markers barely measure acts as a frailty, which
can give its association a mode on each side of zero (see `sampling.signs`). So each association
also starts at its mirror image, and at the size of a frailty if it is much smaller than that.
With the random effects integrated out, the modes' heights can be compared. If two have mass, one
stand-in cannot speak for both, and the fit is left to the sampler that jumps between them.
"""

import numpy as np

from jointfit.likelihood.population import unconstrain
from jointfit.sampling.marginal.likelihood import Marginal
from jointfit.sampling.marginal.posterior import (
    Refused,
    approximated,
    design,
    gradients_at,
    summit_from,
)
from jointfit.sampling.marginal.search import Summit
from jointfit.sampling.marginal.stand_in import fitted_stand_in
from jointfit.sampling.metric import Metric
from jointfit.sampling.start import rough_metric

# A mode that is this much lower has under 0.1% of the mass, unless it is far wider.
_NO_MASS = 15.0
_DISTINCT = 2.0  # posterior SDs. Nearer summits are the same mode.
_VALLEY = 0.5  # in the log density. A shallower one is within the rules' error.
_FRAILTY = 1.0  # a standardised association whose term makes subjects differ plainly


def highest_mode(
    pilot: Marginal, everyone: Marginal, values: np.ndarray, rng: np.random.Generator
) -> Metric:
    """Laplace's approximation there, as far as the pilot can tell. The pilot may be everyone."""
    frozen, plain = pilot.layout.frozen, pilot.plain
    errors = np.diag(rough_metric(frozen, pilot.layout.study, values).cholesky)
    variances = np.append(errors**2, np.ones(frozen.form.size - len(errors)))
    theta = unconstrain(frozen.form, plain.coordinates, values)
    summit = _adapted_summit(pilot, theta, np.diag(variances))
    # The first points were placed before any association was known.
    summit = _adapted_summit(pilot, summit.theta, summit.covariance)
    if not np.isfinite(summit.value):
        raise Refused("the likelihood is not finite at the starting values")

    near = Metric(summit.theta, np.linalg.cholesky(summit.covariance))
    points = design(plain, near, rng)
    near = approximated(
        plain, fitted_stand_in(points, gradients_at(pilot, points), with_cubes=False), near
    )
    known = summit._replace(covariance=near.covariance)
    for position, parameter in enumerate(frozen.parameters):
        if parameter.kind == "association" and not parameter.positive:
            for start in _other_starts(known.theta[position]):
                known = _higher(known, position, start, pilot, everyone)
    return near._replace(origin=known.theta)


def _adapted_summit(marginal: Marginal, theta: np.ndarray, covariance: np.ndarray) -> Summit:
    marginal.adapt(theta)
    return summit_from(marginal, theta, covariance)


def _other_starts(association: float) -> list[float]:
    far = np.copysign(max(abs(association), _FRAILTY), association)
    return [-far, far] if abs(association) < _FRAILTY / 2 else [-far]


def _same_mode(known: Summit, position: int) -> float:
    """How near an association must come to the known one. That may be the valley between two modes,
    where the slope is 0 too and the SD looks huge."""
    return float(min(_DISTINCT * np.sqrt(known.covariance[position, position]), _FRAILTY / 2))


def _higher(
    known: Summit, position: int, start: float, pilot: Marginal, everyone: Marginal
) -> Summit:
    """The pilot's known mode, or a higher one that this association reaches from its `start`."""
    other = _another(known, position, start, pilot)
    # The pilot's own evidence is without its scale, and everyone's would only be stronger.
    if other is None or (known.value - other.value) / pilot.scale > _NO_MASS:
        return known
    first, second = (_height(everyone, summit.theta, known.covariance) for summit in (known, other))
    if abs(first.theta[position] - second.theta[position]) < _same_mode(known, position):
        return known
    if not abs(first.value - second.value) > _NO_MASS:
        # Two climbs can end far apart on one wide summit, but then no valley lies between them.
        between = _close_value(everyone, (first.theta + second.theta) / 2)
        if not between > min(first.value, second.value) - _VALLEY:
            parameter = pilot.layout.frozen.parameters[position]
            raise Refused(f"{parameter.submodel}: {parameter.term} has two modes")
    return known if first.value > second.value else other._replace(covariance=known.covariance)


def _another(known: Summit, position: int, start: float, pilot: Marginal) -> Summit | None:
    """None if the climb leads back. The association is held at first, while the other parameters
    come to suit it."""
    theta, home = known.theta.copy(), known.theta[position]
    theta[position] = start
    with_it = known.covariance[position]
    given_it = known.covariance - np.outer(with_it, with_it) / with_it[position]
    # It is back once it is near the known mode, or has crossed zero towards it.
    reach = max(_same_mode(known, position), abs(home) if start * home < 0 else 0)

    def is_back(theta: np.ndarray) -> bool:
        return bool((theta[position] - home) * np.sign(start - home) < reach)

    held = _adapted_summit(pilot, theta, given_it)
    free = summit_from(pilot, held.theta, known.covariance, is_back)
    return None if is_back(free.theta) else free


def _height(everyone: Marginal, theta: np.ndarray, covariance: np.ndarray) -> Summit:
    summit = _adapted_summit(everyone, theta, covariance)
    return summit._replace(value=_close_value(everyone, summit.theta))


def _close_value(everyone: Marginal, theta: np.ndarray) -> float:
    """By large rules, since a small one's error differs from mode to mode."""
    everyone.adapt(theta)
    point = everyone.plain.of(theta)
    return float(everyone.close_value(point.plain) + point.log_prior)
