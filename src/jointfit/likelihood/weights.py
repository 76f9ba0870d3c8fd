"""Quadrature weights that depend on the parameters.

Both kinds integrate the polynomial through a panel's nodes exactly, against something that is
not smooth: a power of t, or the indicator of one side of a crossing.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jointfit.catalog.backend import Array, namespace
from jointfit.catalog.functions import ORDERINGS
from jointfit.quadrature.time import unit_rule
from jointfit.spec.syntax import Node


def power_law_factors(shape: Array, kind: str, order: int) -> Array:
    """What the weights of a panel from 0 are multiplied by, when the integrand is t^(shape - 1)
    times a smooth function. Returns [node, stratum]."""
    xp, (u, weights) = namespace(shape), unit_rule(kind, order)
    lagrange = np.linalg.inv(np.polynomial.legendre.legvander(2 * u - 1, order - 1)).T
    # The integral of u^(shape - 1) times the m-th Legendre polynomial on (0, 1) is
    # (shape - 1) ... (shape - m) / (shape (shape + 1) ... (shape + m)).
    m = np.arange(order)[:, None].astype(shape.dtype)
    ratios = xp.where(m == 0, 1.0, shape - m) / (shape + m)
    to_nodes, log_u = (x.astype(shape.dtype) for x in (lagrange / weights[:, None], np.log(u)))
    return to_nodes @ xp.cumprod(ratios, 0) * xp.exp((1 - shape) * log_u[:, None])


def _horner(coefficients: Array, x: Array) -> Array:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def step_pieces(gaps: Mapping[Node, Array], kind: str, order: int) -> list[tuple[Array, Any]]:
    """Cut each panel where a comparison changes side.

    `gaps` holds each comparison's left minus its right at the nodes. Returns, for each piece,
    the factor on every node's weight and the side that each comparison is on.
    """
    u, weights = unit_rule(kind, order)
    powers = np.linalg.inv(np.vander(2 * u - 1, increasing=True))  # [power, node], on (-1, 1)
    degrees = np.arange(1, order + 1)
    shape = next(iter(gaps.values())).shape
    polynomials, roots = {}, []
    for step, gap in gaps.items():
        polynomials[step] = c = jnp.einsum("kj,pjr->kpr", powers, gap.reshape(-1, order, shape[1]))
        low, high = _horner(c, -1.0), _horner(c, 1.0)
        crosses = low * high < 0
        x = (low + high) / jnp.where(crosses, low - high, 1.0)
        for _ in range(4 if order > 1 else 0):  # Newton, from the chord's crossing
            slope = _horner(c[1:] * degrees[:-1, None, None], x)
            x = jnp.clip(x - _horner(c, x) / jnp.where(crosses & (slope != 0), slope, 1.0), -1, 1)
        roots.append(jnp.where(crosses, x, 1.0))
    ones = jnp.ones_like(roots[0])
    edges = [-ones, *(jnp.sort(jnp.stack(roots), 0) if len(roots) > 1 else roots), ones]
    integrated = (powers / degrees[:, None] / (2 * weights))[:, :, None]
    reached = [edge[:, None] * _horner(integrated, edge[:, None]) for edge in edges]

    pieces = []
    for k in range(len(edges) - 1):
        middle = (edges[k] + edges[k + 1]) / 2
        sides = {
            step: jnp.repeat(ORDERINGS[step.value](_horner(c, middle), 0) * 1.0, order, axis=0)
            for step, c in polynomials.items()
        }
        pieces.append(((reached[k + 1] - reached[k]).reshape(shape), sides))
    return pieces
