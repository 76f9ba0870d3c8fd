"""The prior distributions. On a positive parameter, one on the whole line is truncated at 0."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, namespace


class Distribution(NamedTuple):
    arguments: tuple[str, ...]
    log_kernel: Callable[..., Array]  # up to a constant
    freeze: Callable[..., object]  # (scipy.stats, *arguments) -> a frozen SciPy distribution
    positive: bool = False


def _normal(x: Array, mean: Array, sd: Array) -> Array:
    return -0.5 * ((x - mean) / sd) ** 2


def _student(x: Array, df: Array, mean: Array, sd: Array) -> Array:
    return -0.5 * (df + 1) * namespace(x).log1p(((x - mean) / sd) ** 2 / df)


def _gamma(x: Array, shape: Array, rate: Array) -> Array:
    return (shape - 1) * namespace(x).log(x) - rate * x


def _lognormal(x: Array, mean: Array, sd: Array) -> Array:
    log = namespace(x).log(x)
    return _normal(log, mean, sd) - log


DISTRIBUTIONS = {
    "normal": Distribution(("mean", "sd"), _normal, lambda s, m, sd: s.norm(m, sd)),
    "student_t": Distribution(("df", "mean", "sd"), _student, lambda s, *a: s.t(*a)),
    "cauchy": Distribution(
        ("mean", "sd"), lambda x, m, sd: _student(x, 1.0, m, sd), lambda s, *a: s.cauchy(*a)
    ),
    "half_normal": Distribution(
        ("sd",), lambda x, sd: _normal(x, 0.0, sd), lambda s, sd: s.norm(0, sd), True
    ),
    "half_student_t": Distribution(
        ("df", "sd"),
        lambda x, df, sd: _student(x, df, 0.0, sd),
        lambda s, df, sd: s.t(df, 0, sd),
        True,
    ),
    "half_cauchy": Distribution(
        ("sd",), lambda x, sd: _student(x, 1.0, 0.0, sd), lambda s, sd: s.cauchy(0, sd), True
    ),
    "exponential": Distribution(
        ("rate",), lambda x, rate: -rate * x, lambda s, rate: s.expon(0, 1 / rate), True
    ),
    "gamma": Distribution(
        ("shape", "rate"), _gamma, lambda s, shape, rate: s.gamma(shape, 0, 1 / rate), True
    ),
    "lognormal": Distribution(
        ("mean", "sd"), _lognormal, lambda s, m, sd: s.lognorm(sd, 0, math.exp(m)), True
    ),
}

# These two are joint priors on several parameters, with their own code in the target.
LKJ = "lkj"
HORSESHOE = "horseshoe"
ARGUMENTS = {name: entry.arguments for name, entry in DISTRIBUTIONS.items()} | {
    LKJ: ("eta",),
    HORSESHOE: ("scale", "slab"),
}


class Prior(NamedTuple):
    name: str
    arguments: tuple[float, ...]

    def __str__(self) -> str:
        return f"{self.name}({', '.join(f'{a:.4g}' for a in self.arguments)})"

    def typical(self) -> tuple[float, float]:
        """A centre and a scale."""
        if not DISTRIBUTIONS[self.name].positive:
            return self.arguments[-2], self.arguments[-1]
        low, median, high = self.quantile(np.array([0.16, 0.5, 0.84]), True)
        return float(median), float(high - low) / 2

    def quantile(self, probability: np.ndarray, positive: bool) -> np.ndarray:
        from scipy import stats

        frozen: Array = DISTRIBUTIONS[self.name].freeze(stats, *self.arguments)
        return np.asarray(frozen.isf((1 - probability) * (frozen.sf(0) if positive else 1.0)))


def prior(name: str, *arguments: float) -> Prior:
    return Prior(name, tuple(float(a) for a in arguments))
