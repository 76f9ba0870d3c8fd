"""Fit the stand-in, draw from it, and measure its errors until they are small enough.

    climb → choose the rules → fit the stand-in → draw → measure its error → done
      ↑                            │     ↑                        │
      └── if its mode is far off ──┘     └─── with those draws ───┘

Both errors are the largest of any parameter, in its posterior SDs. That over the random effects is
from `likelihood`, and that over θ from `stand_in`.
"""

from typing import NamedTuple

import numpy as np

from jointfit.sampling.accuracy import TOLERANCE
from jointfit.sampling.marginal.chains import Chains, Drawn
from jointfit.sampling.marginal.likelihood import Marginal
from jointfit.sampling.marginal.posterior import (
    Refused,
    approximated,
    design,
    gradients_at,
    summit_from,
)
from jointfit.sampling.marginal.stand_in import (
    StandIn,
    error_over_theta,
    fitted_stand_in,
    pairs_around,
)
from jointfit.sampling.metric import Metric
from jointfit.sampling.settings import Settings

# The error over the effects has two parts, which add as squares and so get this much each.
# The second may also have what the first did not need.
_PART_OF_TOLERANCE = 0.65 * TOLERANCE
# A stand-in holds near the points that it was fitted to. Its mode may be this many times as far
# from their centre as a typical draw is. If it is further, all is done again from there.
_NEARBY = 1.5
_MOST_WIDENING = 1.5  # of the posterior beyond the points, in any direction, if it is to have cubes
_MOST_MOVES = 4
_DRAWS_FOR_CURVATURE = 2  # at which working rules are compared
_CHECKING_DRAWS = (8, 32, 128)  # at which the stand-in's error is measured, as far as that may help
_MOST_STAND_INS = 3  # Each is also fitted to the draws that showed the last one's error.
_HOPELESS = 8 * TOLERANCE  # an error that no refitting will mend


class Settled(NamedTuple):
    """Around the mode."""

    points: np.ndarray  # [point, plain coordinate]
    gradients: np.ndarray  # of the log-likelihood at those
    near: Metric  # Laplace's approximation
    over_effects: float
    is_covered: bool  # whether the points reach as far as the posterior does


class Fitted(NamedTuple):
    drawn: Drawn
    over_theta: float
    over_effects: float


def settled(marginal: Marginal, near: Metric, rng: np.random.Generator) -> Settled:
    """From a normal in θ that is `near` the posterior."""
    plain = marginal.plain
    marginal.adapt(near.origin)
    for _ in range(_MOST_MOVES):
        centred = near._replace(origin=summit_from(marginal, near.origin, near.covariance).theta)
        in_slope, in_curvature = rules_errors(marginal, centred, rng)
        points = design(plain, centred, rng)
        gradients = gradients_at(marginal, points)
        near = approximated(plain, fitted_stand_in(points, gradients, with_cubes=False), centred)
        distance = np.sqrt(np.mean(near.whiten(centred.origin) ** 2))
        # The rules were corrected at the centre, and the curvature's error acts from there.
        error = np.linalg.norm([in_slope, in_curvature, 2 * distance * in_curvature])
        if distance < _NEARBY and error < TOLERANCE:
            widening = np.linalg.norm(np.linalg.solve(centred.cholesky, near.cholesky), 2)
            is_covered = bool(widening < _MOST_WIDENING)
            return Settled(points, gradients, near, float(error), is_covered)
    raise Refused("the posterior's mode was not found")


def rules_errors(marginal: Marginal, near: Metric, rng: np.random.Generator) -> tuple[float, float]:
    """Choose the rules over the effects. Returns their errors in the slope and the curvature."""
    if not marginal.layout.frozen.form.effects:
        return 0.0, 0.0
    theta = pairs_around(near.origin, near.cholesky, rng)
    _, moves = _standardised(marginal, theta)
    centre = marginal.plain.of(near.origin).plain
    others = marginal.plain.of(theta[:_DRAWS_FOR_CURVATURE]).plain
    marginal.separate_rough_subjects(near.origin)
    in_curvature = marginal.choose_working_rules(centre, others, moves, _PART_OF_TOLERANCE)
    left = np.sqrt(max(2 * _PART_OF_TOLERANCE**2 - in_curvature**2, _PART_OF_TOLERANCE**2))
    in_slope = marginal.correct(centre, moves, left)
    if not (error := np.hypot(in_slope, in_curvature)) < TOLERANCE:
        raise Refused(f"its error over the random effects was {error:.2g} posterior SDs")
    return in_slope, in_curvature


def _standardised(marginal: Marginal, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At draws of θ, the user's parameters in their SDs. Also their covariances with v, which take
    an error in a gradient to the parameters' moves."""
    values = marginal.plain.values(theta)
    positive = [parameter.positive for parameter in marginal.layout.frozen.parameters]
    values[:, positive] = np.log(values[:, positive])
    scores = (values - values.mean(0)) / values.std(0)
    return scores, scores.T @ marginal.plain.of(theta).plain / len(theta)


def fitted(
    marginal: Marginal, near: Metric, settings: Settings, rng: np.random.Generator
) -> Fitted:
    """Raises `Refused` unless both errors are within the tolerance."""
    points, gradients, near, over_effects, is_covered = settled(marginal, near, rng)
    for _ in range(_MOST_STAND_INS):
        stand_in = fitted_stand_in(points, gradients, is_covered)
        near = approximated(marginal.plain, stand_in, near)
        drawn = Chains(marginal.plain, stand_in, near, settings.chains, rng).drawn(settings)
        error, checked, exact = _checked(marginal, stand_in, drawn, rng)
        if error < TOLERANCE:
            return Fitted(drawn, error, over_effects)
        if is_covered and not error < _HOPELESS:
            break
        is_covered = True  # by the draws that were checked
        points = np.vstack([points, checked])
        gradients = np.vstack([gradients, exact])
    raise Refused(f"its error over the parameters was {error:.2g} posterior SDs")


def _checked(
    marginal: Marginal, stand_in: StandIn, drawn: Drawn, rng: np.random.Generator
) -> tuple[float, np.ndarray, np.ndarray]:
    """The stand-in's error, and the draws in v and the exact gradients that show it."""
    theta = rng.permutation(np.concatenate(drawn.theta))
    scores, moves = _standardised(marginal, theta)
    points = marginal.plain.of(theta[: _CHECKING_DRAWS[-1]]).plain
    exact = np.empty((0, points.shape[1]))
    for count in _CHECKING_DRAWS:
        exact = np.vstack([exact, gradients_at(marginal, points[len(exact) : count])])
        slopes = (exact - stand_in.gradient(points[: len(exact)])) @ moves.T
        measured, noise = error_over_theta(scores[: len(exact)], slopes)
        if measured.max() < TOLERANCE or not (measured - noise).max() < TOLERANCE:
            break
    return float(measured.max()), points[: len(exact)], exact
