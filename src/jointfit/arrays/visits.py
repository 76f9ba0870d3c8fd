"""A marker's measurements: one by one, or for a plain Gaussian marker, as sums."""

from typing import NamedTuple

import jax
import numpy as np

from jointfit.arrays.features import Parts
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.data.study import Rows
from jointfit.spec.predictor import MAIN
from jointfit.structure.predictors import FrozenMarker, Observed
from jointfit.terms.coding import product_text, require_finite


class Visits(NamedTuple):
    observed: Observed
    parts: Parts
    live: Array  # [slot, row]
    owner: Array | None


class Sums(NamedTuple):
    """With r the residual at the anchor and d = beta - anchor, the sum of squares is
    |r - X d - Z b|². These are its cross-products, so its cost is free of the number of visits."""

    zz: Array
    xz: Array
    zr: Array
    anchor: Array
    count: Array
    squares: Array  # of (r, X), for each subject or summed over the block


def by_subject(left: np.ndarray, right: np.ndarray, subject: np.ndarray, count: int) -> np.ndarray:
    """Each subject's sum over visits of left[j] * right[k], as [j, k, subject]."""
    sums, first = (
        np.zeros((len(left), len(right), count)),
        np.flatnonzero(np.diff(subject, prepend=-1)),
    )
    for j, k in np.ndindex(sums.shape[:2] if len(subject) else 0):
        sums[j, k, subject[first]] = np.add.reduceat(left[j] * right[k], first)
    return sums


def one_by_one(marker: FrozenMarker, rows: Rows, ids: np.ndarray) -> Visits:
    """Each visit in a row of its own. What is the same for all has a length of 1."""
    parts = {}
    for name, products in marker.products(marker.predictors).items():
        values = marker.coding.products(products, rows.columns.__getitem__)
        require_finite(values, map(product_text, products), ids[rows.subject])
        parts[name] = tuple(np.atleast_1d(v) for v in values)
    return Visits(marker.observed(rows, ids), parts, np.ones(len(rows.time), bool), rows.subject)


def visits(layout: Layout, marker: FrozenMarker) -> Visits:
    rows, blocks = layout.study.markers[marker.name].visits, layout.blocks
    (item, owner), flat = (
        blocks.tiles(rows.subject, 2, 8),
        one_by_one(marker, rows, layout.study.ids),
    )

    def packed(values: np.ndarray) -> np.ndarray:
        # Padding repeats a real visit, so that its density is finite before it is masked.
        return np.asarray((values if len(values) else np.ones(1))[item])

    one = np.ones((blocks.count, 1, 1))
    parts = {
        name: tuple(
            packed(v) if product else one for v, product in zip(flat.parts[name], own, strict=True)
        )
        for name, own in marker.products(marker.predictors).items()
    }
    observed = jax.tree.map(packed, flat.observed)
    if not marker.spec.offsets:
        observed = observed._replace(offset=0 * one)
    return Visits(observed, parts, item >= 0, owner)


def sums(layout: Layout, marker: FrozenMarker, anchor: np.ndarray, each: bool) -> Sums:
    """With `each`, the squares are kept for each subject."""
    study, blocks, predictor = layout.study, layout.blocks, marker.predictors[MAIN]
    rows, n = study.markers[marker.name].visits, len(study)
    x, z = (predictor.matrix(c, rows, study.ids) for c in (predictor.fixed, predictor.varying))
    both = np.vstack([marker.rough(marker.observed(rows, study.ids)) - anchor @ x, x])
    zz, zb = (blocks.pack(by_subject(z, right, rows.subject, n)) for right in (z, both))
    if each:
        count = blocks.pack(np.bincount(rows.subject, minlength=n) * 1.0)
        squares = blocks.pack(by_subject(both, both, rows.subject, n))
    else:
        edges = np.searchsorted(rows.subject, blocks.size * np.arange(blocks.count + 1))
        count = np.diff(edges)[:, None] * 1.0
        squares = np.array([own @ own.T for own in np.split(both, edges[1:-1], 1)])[..., None]
    xz, zr = np.ascontiguousarray(zb[:, :, 1:].swapaxes(1, 2)), np.ascontiguousarray(zb[:, :, 0])
    return Sums(zz, xz, zr, np.tile(anchor, (blocks.count, 1)), count, squares)
