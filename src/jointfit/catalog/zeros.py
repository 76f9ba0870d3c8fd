"""Families with a chance of an exact zero, each made from a family without one."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jointfit.catalog.backend import Array, expit, log1mexp, namespace, softplus
from jointfit.catalog.family import Auxiliary, Extra, Family, Known, Link

# It is the last extra, and stays on the logit scale, where a tiny chance is not rounded to 0.
ZERO = Auxiliary("zero", link=Link("logit", lambda x: x, 0.0), typical=(-1.0, 1.0), formula="~ 1")


class Count(NamedTuple):
    """What truncating a count at zero needs."""

    minus_log_zero: Callable[[Array, Extra], Array]
    # The mean count after the first event of its process, given the first one's -log survival.
    rest: Callable[[np.random.Generator, Array, Array, Extra], Array]


def _rest_of_mixture(rng: np.random.Generator, mean: Array, first: Array, extra: Extra) -> Array:
    (size,) = extra
    time = np.minimum(size / mean * np.expm1(first / size), 1)
    return rng.gamma(size + 1, 1 / (size / mean + time)) * (1 - time)


POISSON = Count(
    lambda eta, extra: namespace(eta).exp(eta), lambda rng, mean, first, extra: abs(mean - first)
)
NEGATIVE_BINOMIAL = Count(
    lambda eta, extra: extra[0] * softplus(eta - namespace(eta).log(extra[0])), _rest_of_mixture
)


def _with_zeros(
    base: Family,
    log_density: Callable[[Array, Array, Extra, Known], Array],
    draw: Callable[[np.random.Generator, Array, Extra, Known], Array],
    mean: Callable[[Array, Extra], Array],
    remark: str,
) -> Family:
    def drawn(rng: np.random.Generator, eta: Array, extra: Extra, known: Known) -> Array:
        eta, zero = np.broadcast_arrays(eta, extra[-1])
        return draw(rng, eta, extra[:-1], known) * (rng.logistic(zero) < 0)

    return replace(
        base,
        log_density=log_density,
        draw=drawn,
        extras=(*base.extras, ZERO),
        known=(),
        own_mean=lambda eta, extra: expit(-extra[-1]) * mean(eta, extra[:-1]),
        has_zeros=True,
        has_plateaus=True,
        remark=remark,
    )


def hurdle(base: Family, count: Count | None = None) -> Family:
    """Every zero comes from the hurdle, so a count's own distribution is truncated."""

    def log_density(y: Array, eta: Array, extra: Extra, known: Known) -> Array:
        xp, (*own, zero) = namespace(eta), extra
        positive = base.log_density(xp.where(y > 0, y, 1.0), eta, own, known)
        if count:
            positive = positive - log1mexp(count.minus_log_zero(eta, own))
        return xp.where(y > 0, positive, zero) - softplus(zero)

    def above_zero(eta: Array, extra: Extra) -> Array:
        return -namespace(eta).expm1(-count.minus_log_zero(eta, extra)) if count else 1.0

    def truncated(rng: np.random.Generator, eta: Array, extra: Extra, known: Known) -> Array:
        assert count is not None
        first = -np.log1p(-rng.uniform(size=eta.shape) * above_zero(eta, extra))
        return 1 + rng.poisson(count.rest(rng, np.exp(eta), first, extra))

    found = _with_zeros(
        base,
        log_density,
        truncated if count else base.draw,
        lambda eta, extra: base.mean(eta, extra) / above_zero(eta, extra),
        " before truncation" * bool(count) + " if it is above 0, and logit P(0) = logit_zero",
    )
    if count:
        return found
    return replace(
        found,
        rough=lambda y, known: np.log(np.maximum(y, y[y > 0].min() / 2 if y.any() else 1)),
        in_support=lambda y, known: y >= 0,
        support="numbers from 0",
    )


def zero_inflated(base: Family) -> Family:
    """A zero may be a structural one, or the count's own."""

    def log_density(y: Array, eta: Array, extra: Extra, known: Known) -> Array:
        xp, (*own, zero) = namespace(eta), extra
        counted = base.log_density(y, eta, own, known)
        return xp.where(y > 0, counted, xp.logaddexp(counted, zero)) - softplus(zero)

    remark = " for the count, and logit P(structural 0) = logit_zero"
    return replace(_with_zeros(base, log_density, base.draw, base.mean, remark), log_concave=False)
