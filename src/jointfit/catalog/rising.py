"""The log of the rising factorial, log Γ(x + k) − log Γ(x), for x > 0 and k ≥ 0.

A difference of two log-gammas is slow, and for a large x it cancels: in single precision, its
derivative may have no correct digit. Here the difference is taken by hand. The recurrence
Γ(x + 1) = x Γ(x) first moves x up to u = x + 8, where Stirling's series (Abramowitz and Stegun,
6.1.40) has converged to 1e-12:

    log Γ(u + k) − log Γ(u) = (u − ½) log(1 + k/u) + k log(u + k) − k + s(u + k) − s(u),

with s(u) = 1/(12 u) − 1/(360 u³) + ...
"""

import functools
import math
from typing import Any

import numpy as np

from jointfit.catalog.backend import Array, namespace, total

_SHIFT = 8  # It is even, so that the recurrence's factors pair up.
_STIRLING = {1: 1 / 12, 3: -1 / 360, 5: 1 / 1260, 7: -1 / 1680, 9: 1 / 1188}  # by power of 1/u


def log_rising(x: Array, k: Array) -> Array:
    """`k` is data: no derivative is taken in it."""
    return _value(x, k) if namespace(x, k) is np else _differentiable()(x, k)


def _paired_factors(x: Array) -> list[Array]:
    """x (x + 1) ... (x + 7), as the products of its first and last factors, and so on inwards."""
    return [(x + j) * (x + (_SHIFT - 1 - j)) for j in range(_SHIFT // 2)]


def _remainder(u: Array) -> Array:
    inverse = 1 / u
    return total(coefficient * inverse**power for power, coefficient in _STIRLING.items())


def _value(x: Array, k: Array) -> Array:
    xp = namespace(x, k)
    u = x + _SHIFT
    pairs = zip(_paired_factors(x), _paired_factors(x + k), strict=True)
    recurrence = xp.log(math.prod(low / high for low, high in pairs))
    leading = (u - 0.5) * xp.log1p(k / u) + k * (xp.log(u + k) - 1)
    return recurrence + leading + _remainder(u + k) - _remainder(u)


def _digamma_less_log(x: Array) -> Array:
    """ψ(x) − log(x + 8), which is small for a large x."""
    inverse = 1 / (x + _SHIFT)
    series = total(power * term * inverse ** (power + 1) for power, term in _STIRLING.items())
    recurrence = (2 * x + (_SHIFT - 1)) * total(1 / pair for pair in _paired_factors(x))
    return -0.5 * inverse - series - recurrence


def _slope(x: Array, k: Array) -> Array:
    """ψ(x + k) − ψ(x)."""
    logs = namespace(x, k).log1p(k / (x + _SHIFT))
    return logs + (_digamma_less_log(x + k) - _digamma_less_log(x))


@functools.cache
def _differentiable() -> Any:
    import jax

    function = jax.custom_jvp(_value)
    function.defjvps(lambda dx, _, x, k: dx * _slope(x, k), None)
    return function
