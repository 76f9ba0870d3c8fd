"""Where a nonlinear trajectory's parameters lie, and how far each must move to matter.

Default priors and starting values need a typical level and a scale for each named parameter. There
are two sources.

- A named curve knows the role of each argument. A rate, for one, is of the order of 1 over the
  spread of the times.
- Otherwise the user has given a prior, and one curve is fitted to all subjects together: the naive
  pooled fit. It may have several modes, so it is sought by differential evolution (Storn and Price
  1997). With each parameter written as its prior's centre plus z prior SDs, it minimises

      |z|² / 2 − w × the mean over visits of log p(y | curve).
"""

from math import ceil

import numpy as np

from jointfit.catalog.curves import Extent
from jointfit.data.study import Rows, Study
from jointfit.errors import InputError, listing
from jointfit.learning.marker_fit import rough_extras
from jointfit.likelihood.trajectory import family_parameters
from jointfit.spec.model import ModelSpec
from jointfit.spec.submodel import intercept_of, intercept_prior
from jointfit.structure.model import FrozenModel
from jointfit.structure.predictors import FrozenMarker

_MOST_VISITS = 500  # taken evenly over time; one curve needs no more, and each candidate reads all
# The weight w. One curve fits badly however many visits there are, so they count as this many.
_WORTH_IN_VISITS = 100
_SD_WITHOUT_PRIOR = 2  # in the scales that a named curve gives, which are only orders of magnitude

# The search. Only its region matters, since the pilot goes on from there.
_CANDIDATES = 40  # for each parameter
_GENERATIONS = 40
_REACH = 6  # prior SDs, beyond which the prior rules a value out
_LARGEST_FALL = 0.999  # of a positive parameter, as a share of its prior's centre
# A vague prior is mostly flat ground, so the first candidates lie at many distances from its
# centre: between these powers of 10, in prior SDs.
_LOG_FIRST_DISTANCES = (-3, 0.3)
_UNDEFINED = 1e3  # the loss of an undefined curve; the arcsinh of any finite loss is below it

# The moves among which a parameter's scale is chosen, in prior SDs. A prior may be far too wide or
# too narrow, and a scale is only needed to within a factor of √2.
_TRIAL_MOVES = 2.0 ** np.arange(-30, 12, 0.5)


def require_priors(spec: ModelSpec) -> None:
    for name, submodel in spec.submodels.items():
        curve = spec.markers[name].nonlinear if name in spec.markers else None
        roles = curve.roles if curve else {}
        lacking = [
            intercept_of(parameter)
            for parameter in submodel.parameters
            if not intercept_prior(submodel.priors, parameter) and parameter not in roles
        ]
        if lacking:
            raise InputError(
                f"In '{name}', give a prior for {listing(lacking, 30)}, as in priors = "
                f'{{ "{lacking[0]}" = "normal(0, 1)" }}. A named parameter has no natural scale, '
                "unless it is an argument of a named curve."
            )


def typical_from_roles(
    marker: FrozenMarker, visits: Rows, rough: np.ndarray
) -> dict[str, list[float]]:
    """The level and scale of each parameter that a named curve knows. `rough` holds the
    measurements, on the trajectory's scale."""
    typical = {}
    roles = marker.spec.nonlinear.roles if marker.spec.nonlinear else {}
    for name, (role, time, is_logged) in roles.items():
        t = marker.coding.code(time, visits.columns.__getitem__)
        if not t.std() > 0:
            raise InputError(f"The curve of '{marker.name}' needs '{time.text}' to vary.")
        if is_logged:
            response = Extent(np.exp(rough).mean(), np.exp(rough).std())
        else:
            response = Extent(rough.mean(), max(rough.std(), marker.family.link.least_scale))
        level, scale = role.typical(Extent(t.mean(), t.std()), response)
        typical[name] = [float(level), float(scale)]
    return typical


def _level_and_sd(marker: FrozenMarker, parameter: str) -> tuple[float, float]:
    if given := intercept_prior(marker.spec.priors, parameter):
        return given.typical()
    level, scale = marker.typical(parameter)
    return level, scale * _SD_WITHOUT_PRIOR


class PooledCurve:
    """One curve for all subjects, with every parameter at its intercept."""

    def __init__(self, frozen: FrozenModel, marker: FrozenMarker, study: Study) -> None:
        visits = study.markers[marker.name].visits
        by_time = np.argsort(visits.time, kind="stable")
        visits = visits.where(by_time[:: ceil(len(by_time) / _MOST_VISITS)])
        self.form = frozen.form
        self.marker = marker
        self.observed = marker.observed(visits, study.ids)
        self.leaves = {
            name: marker.coding.products(products, visits.columns.__getitem__)[0]
            for name, products in marker.products(()).items()
        }
        self.names = list(marker.spec.parameters)
        priors = np.array([_level_and_sd(marker, name) for name in self.names])
        self.prior_level, self.prior_sd = priors.T
        unknowns = frozen.positions(marker.name, "unknown")
        self.is_positive = np.array([frozen.parameters[k].positive for k in unknowns])

    def curve(self, parameters: np.ndarray) -> np.ndarray:
        """From [parameter, candidate] to [candidate, visit]."""
        variables = self.leaves | dict(zip(self.names, parameters[..., None], strict=True))
        mean_alone = self.form.marker(self.marker.name)._replace(extras=())
        m, _ = family_parameters(self.form, mean_alone, (), variables)
        return np.asarray(m)

    def best_fit(self) -> np.ndarray:
        from scipy.optimize import differential_evolution

        y, offset, known = self.observed
        extras = rough_extras(self.marker, y)

        def loss(z: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                m = self.curve(self.prior_level[:, None] + self.prior_sd[:, None] * z)
                log_density = self.marker.family.log_density(y, m + offset, extras, known)
                total = 0.5 * (z**2).sum(0) - _WORTH_IN_VISITS * log_density.mean(-1)
            # The arcsinh keeps the order of the losses, and keeps their squares from overflowing.
            return np.where(np.isfinite(total), np.arcsinh(total), _UNDEFINED)

        rng = np.random.default_rng(0)  # the constants must not depend on a fit's seed
        shape = (_CANDIDATES * len(self.names), len(self.names))
        candidates = rng.normal(size=shape) * 10 ** rng.uniform(*_LOG_FIRST_DISTANCES, shape)
        near_zero = -_LARGEST_FALL * self.prior_level / self.prior_sd
        best = differential_evolution(
            loss,
            [(lowest, _REACH) for lowest in np.where(self.is_positive, near_zero, -_REACH)],
            init=candidates,
            seed=rng,
            maxiter=_GENERATIONS,
            tol=0,
            polish=False,
            vectorized=True,
            updating="deferred",
        )
        if best.fun >= _UNDEFINED:
            raise InputError(
                f"The trajectory of '{self.marker.name}' is undefined at some visits, wherever its "
                "priors put the parameters. Check the formula, as for the log of a negative number."
            )
        return np.asarray(self.prior_level + self.prior_sd * best.x)

    def typical(self) -> dict[str, list[float]]:
        """Each parameter's level, which is its best fit, and its scale."""
        best = self.best_fit()
        return {name: [float(best[k]), self._scale(best, k)] for k, name in enumerate(self.names)}

    def _scale(self, best: np.ndarray, parameter: int) -> float:
        """The least move that changes the curve by the response's SD, in root mean square, or by
        half as much as any move can. The former is what a linear model's coefficient gets."""
        moves = self.prior_sd[parameter] * _TRIAL_MOVES
        displacements = np.outer(np.eye(len(best))[parameter], moves)
        fitted = self.curve(best[:, None])

        def change_at(parameters: np.ndarray) -> np.ndarray:
            return np.asarray(np.sqrt(((self.curve(parameters) - fitted) ** 2).mean(-1)))

        with np.errstate(all="ignore"):
            upwards = change_at(best[:, None] + displacements)
            downwards = change_at(best[:, None] - displacements)
        change = np.nan_to_num(np.fmax(upwards, downwards), nan=np.inf)
        if not change.any():
            return float(self.prior_sd[parameter])
        is_enough = change >= min(self.marker.response_scale, change.max() / 2)
        return float(moves[is_enough.argmax()])
