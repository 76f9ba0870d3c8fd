"""The priors' quantiles, against SciPy's distributions."""

import numpy as np
import pytest
from scipy import stats

from jointfit.catalog.priors import DISTRIBUTIONS, prior

TWINS = {
    "normal": ((-1, 2), stats.norm(-1, 2)),
    "student_t": ((3, 1, 2), stats.t(3, 1, 2)),
    "cauchy": ((1, 2), stats.cauchy(1, 2)),
    "half_normal": ((2,), stats.halfnorm(0, 2)),
    "half_student_t": ((3, 2), stats.t(3, 0, 2)),
    "half_cauchy": ((2,), stats.halfcauchy(0, 2)),
    "exponential": ((4,), stats.expon(0, 1 / 4)),
    "gamma": ((3, 4), stats.gamma(3, 0, 1 / 4)),
    "lognormal": ((1, 2), stats.lognorm(2, 0, np.e)),
}
CHANCES = np.array([0.001, 0.25, 0.5, 0.999])


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_quantiles_whole_and_cut_off_at_zero(name):
    arguments, twin = TWINS[name]
    above_zero = prior(name, *arguments).quantile(CHANCES, positive=True)
    assert 1 - twin.sf(above_zero) / twin.sf(0) == pytest.approx(CHANCES)
    if not DISTRIBUTIONS[name].positive:
        whole = prior(name, *arguments).quantile(CHANCES, positive=False)
        assert twin.cdf(whole) == pytest.approx(CHANCES)
