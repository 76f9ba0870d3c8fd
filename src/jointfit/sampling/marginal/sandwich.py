"""The sandwich covariance, and a log-likelihood that is adjusted to have it.

A weighted log-likelihood ℓ = Σᵢ wᵢ ℓᵢ, or one that takes correlated subjects as independent, has
its maximum in the right place but the wrong curvature H. The estimate's covariance is H⁻¹ J H⁻¹,
where J = Σ_c s_c s_c′ sums over independent clusters, and s_c = Σ_{i in c} wᵢ ∇ℓᵢ is a cluster's
score (Binder 1983). So ℓ is adjusted to have Godambe's curvature, H J⁻¹ H, and the exact prior then
multiplies it (Müller 2013).

There are axes along which H is 1, and J is a *design effect* λ. Each is stretched about a centre,
as in Chandler and Bate (2007), so that ℓ keeps its shape. With t the distances along them,

    ℓ*(t) = ℓ(t √(c / λ)) / c + a linear term, which keeps the maximum in place.

Here c is the design effect that the weights alone would cause. Three things make a sandwich falsely
confident, and each has its answer:

1. A fit is drawn towards each cluster, which shrinks its score. So s_c becomes (1 − H_c H⁻¹)⁻¹ s_c,
   as in the jackknife (Mancl and DeRouen 2001).
2. Along an axis with few events or few clusters, J is mostly noise, and with none it is nearly 0.
   There λ may not fall far below what the model itself expects.
3. A coefficient may rest on a few clusters, which cannot show how clusters vary. Their effective
   number is measured (Carter, Schnepel and Steigerwald 2017), and the caller refuses too few.

All the derivatives are central differences of the subjects' log-likelihoods.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from jointfit.catalog.backend import Array

_STEP = 0.5  # in posterior SDs. It is long, since the values are rounded in single precision.
# Where the data hold less than this share of the posterior's information, their curvature is too
# slight to divide by, and it is made up to this.
_LEAST_CURVATURE = 0.02
_MOST_LEVERAGE = 0.75  # as in Fay and Graubard (2001). At 1, a score of 0 would be divided by 0.
# Leverages cost a pass for each pair of parameters. With more clusters than this for each
# parameter, they would widen an interval by under 1%.
_MANY_CLUSTERS = 100
_MOST_NUMBERS = 30_000_000  # in all the clusters' curvatures
# With up to this many events or clusters along an axis, λ is at least the model's own. With ten
# times as many, it is at least a tenth of that.
_FEW = 5


class Adjustment(NamedTuple):
    """ℓ*(v) = scale × ℓ(centre + stretch (v − centre)) + tilt′ (v − centre)."""

    centre: np.ndarray
    stretch: np.ndarray
    scale: float
    tilt: np.ndarray

    def moved(self, points: Array) -> Array:
        """Where ℓ is taken."""
        return self.centre + (points - self.centre) @ self.stretch.T

    def value(self, point: Array, unadjusted: Array) -> Array:
        """ℓ* at a point, from ℓ at the moved one."""
        return self.scale * unadjusted + self.tilt @ (point - self.centre)

    def gradient(self, unadjusted: np.ndarray) -> np.ndarray:
        return np.asarray(self.scale * unadjusted @ self.stretch + self.tilt)


class Design(NamedTuple):
    """How the subjects were sampled."""

    weights: np.ndarray  # [subject]
    clusters: np.ndarray  # [subject], numbered with no gaps
    # [coordinate]: the most that a subject who tells of it may weigh. A hazard is told of by its
    # events, and in a case-cohort study those weigh far less than the time at risk.
    heaviest: np.ndarray

    @property
    def effect(self) -> float:
        """c, which is Kish's design effect unless the events weigh less."""
        return float(min(self.weights @ self.weights / self.weights.sum(), self.heaviest.min()))

    def by_cluster(self, by_subject: np.ndarray) -> np.ndarray:
        return np.bincount(self.clusters, self.weights * by_subject)


class Sandwich:
    """At one centre. Its own coordinates y are in posterior SDs: v = centre + root y."""

    def __init__(
        self,
        total_gradient: Callable[[np.ndarray], np.ndarray],
        by_subject: Callable[[np.ndarray], np.ndarray],
        design: Design,
        centre: np.ndarray,
        root: np.ndarray,
    ) -> None:
        """Of a point v, `total_gradient` is ∇ℓ, and `by_subject` is each ℓᵢ."""
        self.design = design
        self.centre = centre
        self.root = root
        self._by_subject = by_subject
        self._at_centre = by_subject(centre)
        self.slope = root.T @ total_gradient(centre)

        steps = _STEP * root.T
        falls = [total_gradient(centre - step) - total_gradient(centre + step) for step in steps]
        curvature = np.array(falls) @ root / (2 * _STEP)
        bends, axes = np.linalg.eigh((curvature + curvature.T) / 2)
        made_up = axes * np.maximum(_LEAST_CURVATURE * design.effect - bends, 0) @ axes.T
        self.curvature = axes * bends @ axes.T + made_up  # H

        scores = self._scores()
        variance = scores.T @ scores + design.effect * made_up  # J
        design_effects, self.axes = eigh(variance, self.curvature)
        self.design_effects = np.maximum(design_effects, [*map(self._least_effect, self.axes.T)])

    def _changes(self, y: np.ndarray) -> np.ndarray:
        """In each subject's log-likelihood, as [(at y, at −y), subject]."""
        step = self.root @ y
        values = [self._by_subject(self.centre + step), self._by_subject(self.centre - step)]
        return np.asarray(np.array(values) - self._at_centre)

    def _curvatures_along(self, direction: np.ndarray) -> np.ndarray:
        """Each cluster's d′ H_c d."""
        step = _STEP / np.linalg.norm(direction)
        return -self.design.by_cluster(self._changes(step * direction).sum(0)) / step**2

    def _scores(self) -> np.ndarray:
        """[cluster, coordinate]."""
        size = len(self.centre)
        changes = (self._changes(step) for step in _STEP * np.eye(size))
        scores = np.column_stack([self.design.by_cluster(up - down) for up, down in changes])
        scores = (scores - scores.mean(0)) / (2 * _STEP)
        if len(scores) > min(_MANY_CLUSTERS * size, _MOST_NUMBERS / size**2):
            return np.asarray(scores)
        factor = np.linalg.cholesky(self.curvature)
        whiten = np.linalg.inv(factor)
        leverages, axes = np.linalg.eigh(whiten @ self._curvatures(len(scores)) @ whiten.T)
        along = np.einsum("cjk,cj->ck", axes, scores @ whiten.T)
        along /= 1 - np.minimum(leverages, _MOST_LEVERAGE)
        return np.asarray(np.einsum("cjk,ck->cj", axes, along) @ factor.T)

    def _curvatures(self, count: int) -> np.ndarray:
        """Each cluster's H_c."""
        units = np.eye(len(self.centre))
        curvatures = np.empty((count, *units.shape))
        for j, unit in enumerate(units):
            curvatures[:, j, j] = self._curvatures_along(unit)
        for j, k in combinations(range(len(units)), 2):
            both = self._curvatures_along(units[j] + units[k])
            curvatures[:, j, k] = (both - curvatures[:, j, j] - curvatures[:, k, k]) / 2
            curvatures[:, k, j] = curvatures[:, j, k]
        return curvatures

    def _least_effect(self, axis: np.ndarray) -> float:
        """The model's own design effect along an axis, times a share that falls with the evidence.

        For a count with mean E, the second and fourth derivatives of ℓ are both E, which gives the
        effective number of events. That of clusters is one over the sum of their squared leverages.
        """
        design = self.design
        step = 1 / np.linalg.norm(axis)
        near = self._changes(step * axis).sum(0)
        far = self._changes(2 * step * axis).sum(0)
        information = design.weights * abs(near)
        if not (np.isfinite(far).all() and information.any()):
            return design.effect
        inverse = np.linalg.inv(self.root)
        shares = (self.root @ axis) ** 2 * np.diag(inverse.T @ self.curvature @ inverse)
        heaviest = np.exp(np.average(np.log(design.heaviest), weights=shares))
        of_model = min(np.average(design.weights, weights=information), heaviest)
        leverages = design.by_cluster(near) / step**2
        fourth_derivative = design.weights @ (far - 4 * near) / step**4
        one_over_count = of_model * abs(fourth_derivative) + leverages @ leverages
        return float(of_model * min(1, _FEW * one_over_count))

    def effective_clusters(self, gradient: np.ndarray) -> float:
        """How many clusters a parameter rests on, from its gradient in v."""
        direction = np.linalg.solve(self.curvature, self.root.T @ gradient)
        shares = self._curvatures_along(direction) / (direction @ self.curvature @ direction)
        return float(1 / (shares @ shares))

    @property
    def _to_axes(self) -> np.ndarray:
        """From v − centre to t."""
        return np.linalg.inv(self.root @ self.axes)

    def quadratic(self) -> tuple[np.ndarray, np.ndarray]:
        """The slope and the curvature of ℓ* at the centre, in v."""
        scaled = self._to_axes.T / self.design_effects
        return scaled @ self.axes.T @ self.slope, scaled @ self._to_axes

    def adjustment(self) -> Adjustment:
        scale = 1 / self.design.effect
        stretches = np.sqrt(self.design.effect / self.design_effects)
        tilt = self.axes.T @ self.slope * (1 / self.design_effects - scale * stretches)
        stretch = self.root @ self.axes * stretches @ self._to_axes
        return Adjustment(self.centre, stretch, scale, tilt @ self._to_axes)
