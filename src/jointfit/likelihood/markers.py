"""The markers' part of the likelihood."""

from collections.abc import Sequence

from jointfit.arrays.blocks import per_subject
from jointfit.arrays.visits import Sums, Visits
from jointfit.catalog.backend import Array, namespace, stored, weighted_rows
from jointfit.catalog.families import FAMILIES, HALF_LOG_TWO_PI
from jointfit.likelihood.trajectory import Subjects, family_parameters, linear
from jointfit.structure.form import Form, MarkerForm, cut


def at_visits(
    form: Form, marker: MarkerForm, subjects: Subjects, visits: Visits
) -> tuple[Array, Sequence[Array]]:
    """The family's linear predictor and its own parameters."""
    predictors = linear(subjects.in_rows(visits.owner), marker.name, visits.parts)
    m, extras = family_parameters(form, marker, subjects.values, predictors, visits.live)
    return m + visits.observed.offset, extras


def marker_log_likelihood(
    form: Form, marker: MarkerForm, subjects: Subjects, visits: Visits
) -> Array:
    """Each subject's, from their visits."""
    xp, (eta, extras) = namespace(subjects.values), at_visits(form, marker, subjects, visits)
    y, _, known = visits.observed
    density = FAMILIES[marker.family].log_density(y, xp.where(visits.live, eta, 1.0), extras, known)
    return per_subject(
        stored(xp.where(visits.live, density, 0.0)), visits.owner, subjects.effects.shape[-1]
    )


def conjugate_terms(form: Form, marker: MarkerForm, values: Array, sums: Sums) -> tuple[Array, ...]:
    """A plain Gaussian marker's log-likelihood is constant + linear'b − b' precision b / 2."""
    xp, sigma = namespace(values), values[marker.extras[0]]
    change = cut(values, form.predictor(marker.name).fixed) - sums.anchor
    weights = xp.concatenate([xp.ones(1, change.dtype), -change])
    squares = ((weights[:, None] * weights)[..., None] * sums.squares).sum((0, 1))
    constant = -0.5 * squares / sigma**2 - sums.count * (xp.log(sigma) + HALF_LOG_TWO_PI)
    weight = stored(sigma**-2)
    return weight * sums.zz, weight * (sums.zr - weighted_rows(change, sums.xz)), constant
