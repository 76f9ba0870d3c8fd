"""The prior distributions. On a positive parameter, one on the whole line is truncated at 0."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from jointfit.catalog.backend import Array, namespace


class Distribution(NamedTuple):
    arguments: tuple[str, ...]
    log_kernel: Callable[..., Array]  # up to a constant
    # From a chance, the arguments and whether it is cut off at 0: the value that is exceeded with
    # that chance. SciPy's own distributions are slow to import.
    exceeded: Callable[..., Array]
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


def _normal_exceeded(chance: np.ndarray, mean: float, sd: float, positive: bool) -> Array:
    if positive:
        chance = chance * special.ndtr(mean / sd)
    return mean - sd * special.ndtri(chance)


def _student_exceeded(
    chance: np.ndarray, df: float, mean: float, sd: float, positive: bool
) -> Array:
    if positive:
        chance = chance * special.stdtr(df, mean / sd)
    return mean - sd * special.stdtrit(df, chance)


DISTRIBUTIONS = {
    "normal": Distribution(("mean", "sd"), _normal, _normal_exceeded),
    "student_t": Distribution(("df", "mean", "sd"), _student, _student_exceeded),
    "cauchy": Distribution(
        ("mean", "sd"),
        lambda x, mean, sd: _student(x, 1.0, mean, sd),
        lambda chance, mean, sd, positive: _student_exceeded(chance, 1.0, mean, sd, positive),
    ),
    "half_normal": Distribution(
        ("sd",),
        lambda x, sd: _normal(x, 0.0, sd),
        lambda chance, sd, positive: _normal_exceeded(chance, 0.0, sd, positive),
        positive=True,
    ),
    "half_student_t": Distribution(
        ("df", "sd"),
        lambda x, df, sd: _student(x, df, 0.0, sd),
        lambda chance, df, sd, positive: _student_exceeded(chance, df, 0.0, sd, positive),
        positive=True,
    ),
    "half_cauchy": Distribution(
        ("sd",),
        lambda x, sd: _student(x, 1.0, 0.0, sd),
        lambda chance, sd, positive: _student_exceeded(chance, 1.0, 0.0, sd, positive),
        positive=True,
    ),
    "exponential": Distribution(
        ("rate",),
        lambda x, rate: -rate * x,
        lambda chance, rate, _: -np.log(chance) / rate,
        positive=True,
    ),
    "gamma": Distribution(
        ("shape", "rate"),
        _gamma,
        lambda chance, shape, rate, _: special.gammainccinv(shape, chance) / rate,
        positive=True,
    ),
    "lognormal": Distribution(
        ("mean", "sd"),
        _lognormal,
        lambda chance, mean, sd, _: np.exp(_normal_exceeded(chance, mean, sd, positive=False)),
        positive=True,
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
        exceeded = DISTRIBUTIONS[self.name].exceeded
        return np.asarray(exceeded(1 - probability, *self.arguments, positive))


def prior(name: str, *arguments: float) -> Prior:
    return Prior(name, tuple(float(a) for a in arguments))
