"""Where a nonlinear trajectory's parameters lie, and how far each must move to matter."""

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

_MOST_VISITS = 500
_WORTH = 100  # measurements, beside the prior: one curve fits badly, however many there are
_CANDIDATES = 40  # for each parameter
_REACH = 6  # prior SDs
_STEPS = 2.0 ** np.arange(-30, 12, 0.5)  # in prior SDs


def require_priors(spec: ModelSpec) -> None:
    for owner, part in spec.submodels.items():
        curve = spec.markers[owner].nonlinear if owner in spec.markers else None
        bare = [
            intercept_of(name)
            for name in part.parameters
            if not (intercept_prior(part.priors, name) or (curve and name in curve.roles))
        ]
        if bare:
            raise InputError(
                f"In '{owner}', give a prior for {listing(bare, 30)}, as in priors = "
                f'{{ "{bare[0]}" = "normal(0, 1)" }}. A named parameter has no natural scale, '
                "unless it is an argument of a named curve."
            )


def from_roles(marker: FrozenMarker, visits: Rows, rough: np.ndarray) -> dict[str, list[float]]:
    """The centre and scale of each parameter that a named curve knows."""
    found, least = {}, marker.family.link.least_scale
    roles = marker.spec.nonlinear.roles if marker.spec.nonlinear else {}
    for name, (role, time, is_logged) in roles.items():
        t = marker.coding.code(time, visits.columns.__getitem__)
        if not t.std() > 0:
            raise InputError(f"The curve of '{marker.name}' needs '{time.text}' to vary.")
        y = np.exp(rough) if is_logged else rough
        response = Extent(y.mean(), max(y.std(), least * (not is_logged)))
        found[name] = [*map(float, role.typical(Extent(t.mean(), t.std()), response))]
    return found


class Pooled:
    """One curve for all subjects, with every parameter at its intercept."""

    def __init__(self, frozen: FrozenModel, marker: FrozenMarker, study: Study) -> None:
        rows = study.markers[marker.name].visits
        order = np.argsort(rows.time, kind="stable")
        rows = rows.where(order[:: -(-len(order) // _MOST_VISITS)])
        self.form, self.marker = frozen.form, marker
        self.observed, self.names = marker.observed(rows, study.ids), list(marker.spec.parameters)
        self.leaves = {
            name: marker.coding.products(own, rows.columns.__getitem__)[0]
            for name, own in marker.products(()).items()
        }
        priors = [intercept_prior(marker.spec.priors, name) for name in self.names]
        self.centre, self.sd = np.array(
            [
                given.typical() if given else np.multiply(marker.typical(name), (1, 2))
                for name, given in zip(self.names, priors, strict=True)
            ]
        ).T
        self.positive = np.array(
            [frozen.parameters[k].positive for k in frozen.positions(marker.name, "unknown")]
        )

    def curve(self, x: np.ndarray) -> np.ndarray:
        """From [parameter, candidate] to [candidate, visit]."""
        variables = self.leaves | dict(zip(self.names, x[..., None], strict=True))
        own = self.form.marker(self.marker.name)._replace(extras=())
        return np.asarray(family_parameters(self.form, own, (), variables)[0])

    def start(self) -> np.ndarray:
        """By a global search."""
        from scipy.optimize import differential_evolution

        (y, offset, known), extras = self.observed, rough_extras(self.marker, self.observed.y)

        def loss(z: np.ndarray) -> np.ndarray:
            with np.errstate(all="ignore"):
                m = self.curve(self.centre[:, None] + self.sd[:, None] * z)
                fit = self.marker.family.log_density(y, m + offset, extras, known)
                total = 0.5 * (z**2).sum(0) - _WORTH * fit.mean(-1)
            return np.where(np.isfinite(total), np.arcsinh(total), 1e3)

        rng, count = np.random.default_rng(0), _CANDIDATES * len(self.names)
        low = np.where(self.positive, -0.999 * self.centre / self.sd, -_REACH)
        # A vague prior is mostly flat ground, so the first candidates are at many scales.
        first = rng.normal(size=(count, len(low))) * 10 ** rng.uniform(-3, 0.3, (count, len(low)))
        found = differential_evolution(
            loss,
            [(own, _REACH) for own in low],
            init=first,
            seed=rng,
            maxiter=40,
            tol=0,
            polish=False,
            vectorized=True,
            updating="deferred",
        )
        if found.fun >= 1e3:
            raise InputError(
                f"The trajectory of '{self.marker.name}' is undefined at some visits, wherever its "
                "priors put the parameters. Check the formula, as for the log of a negative number."
            )
        return np.asarray(self.centre + self.sd * found.x)

    def typical(self) -> dict[str, list[float]]:
        """The scale is the least move that changes the curve by the response's SD, or by half as
        much as any can. It is what a linear model's coefficient gets."""
        x, found = self.start(), {}
        here = self.curve(x[:, None])
        for k, (name, axis) in enumerate(zip(self.names, np.eye(len(x)), strict=True)):
            steps = self.sd[k] * _STEPS
            with np.errstate(all="ignore"):
                moved = [self.curve(x[:, None] + s * np.outer(axis, steps)) for s in (1, -1)]
                change = np.fmax(*(np.sqrt(((own - here) ** 2).mean(-1)) for own in moved))
            change = np.nan_to_num(change, nan=np.inf)
            enough = change >= min(self.marker.constants.response[1], change.max() / 2)
            found[name] = [
                float(x[k]),
                float(steps[enough.argmax()] if change.any() else self.sd[k]),
            ]
        return found
