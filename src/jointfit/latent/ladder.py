"""An integral at every posterior draw of θ, by the cheapest way that proves accurate.

An interval should be that of all the draws. But a fine rule at each of thousands of draws, for each
of thousands of subjects, would cost more than the fit. So each subject climbs three ladders, and
stops on each as soon as their own measured error is small enough.

1. The value at the mean of θ. Rules get finer until it stops changing.
2. The *reference* rule, for how the value changes with θ. A rule's error changes slowly, so a
   small one may do: it is the first whose changes agree with the next one's, at a few draws. It is
   then calibrated, where the stretch is the slope of the next rule's changes on this one's:

       f(θ) ≈ fine(mean of θ) + stretch × (reference(θ) − reference(mean of θ)).

3. The draws. The reference rule is taken at some of them, and a response surface (`surfaces`) gives
   the rest. The surfaces are tried in the order of their cost, from a plane through a few draws to
   a quadratic with a smaller rule as its guide. Last is the reference rule at every draw.

A *member* is one of the subjects in hand, known by their position among them. Values are compared
and fitted on the scale of a link, such as the log odds, and errors are judged on the natural scale.

This is two-phase sampling with a regression estimator (Cochran 1977, chapter 12).
`studies/brute_force.py` holds the result against a dense grid at every draw.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from jointfit.latent.draws import Draws
from jointfit.latent.summary import AtEveryDraw, OnSurface, Scale, Summary
from jointfit.latent.surfaces import Regression, Surface, fitted_surface, slope
from jointfit.quadrature.refine import refine

Integrate: TypeAlias = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""From a rule's number, positions of draws and some members, to [draw, quantity, member]."""

_END = 2.0  # the SDs from the mean to the end of a 95% interval, rounded

# The error of a surface.
_DENSITY_AT_END = 0.058  # of a standard normal, at 1.96
_MEAN_SIZE = 0.8  # E|Z|, for a standard normal Z
# A quadratic's standard error at that end, over that of its mean: √(1 + 2² + (2² − 1)² / 2).
_END_OVER_MEAN = 3.1
# A surface's standard error must fit this many times into the allowance, which has to hold for the
# worst of thousands of intervals, whose residuals have heavy tails, and leave room for the rule.
_STANDARD_ERRORS = 5.0

# The error of a reference rule.
_CHECKS = 7  # draws at which two rules are compared. Each costs a use of the larger rule.
# Their gap moves an end by twice its root mean square if it lies along the quantity, and by more if
# it is curved. Stretching takes out only the first part, so this many times the gap must fit.
_END_OVER_GAP = 4.0
# A rule's error swings between its signs as the quantity moves past its points. With this posterior
# SD, on the scale of the link, it can reach the opposite sign within an interval.
_FULL_SWING = 0.2
# If the quantity varies less at the checking draws than at others, its changes there are scaled up,
# by at most this. A larger ratio would mean that nothing varies.
_MOST_SCALING = 10.0


class Ladder(NamedTuple):
    """Rules are known by their numbers."""

    fine: Sequence[int]  # for the value at the mean of θ
    references: Sequence[int]  # for its changes. The last of several only checks the one before.
    guides: Sequence[int]  # which a surface may take at every draw, as a covariate
    points: Sequence[int]  # of each rule
    budget: int  # the most points, over all the draws, that one member may cost
    slack: float = 1.0  # by which the reference rule may exceed the allowance
    tolerable: float = np.inf  # A member whose error is larger climbs on, past the budget.


def summarised(
    draws: Draws, integrate: Integrate, ladder: Ladder, count: int, scale: Scale, tolerance: float
) -> Summary:
    """For `count` members. `tolerance` is that of the value at the mean of θ."""

    def linked(rule: int, positions: np.ndarray, members: np.ndarray) -> np.ndarray:
        return scale.link(integrate(rule, positions, members))

    with np.errstate(all="ignore"):
        at_the_mean = refine(
            lambda rule, members: integrate(rule, np.array([Draws.MEAN]), members)[0],
            ladder.fine,
            lambda coarse, fine: abs(_change(scale, coarse, fine)).max(0),
            tolerance,
            count,
        )
        error = _change(scale, at_the_mean.coarse, at_the_mean.fine)
        finest = scale.link(at_the_mean.fine)
        if len(draws) == 1:
            only_part = AtEveryDraw(np.arange(count), finest[None])
            return Summary([only_part], scale, error, roughness=np.zeros_like(error))
        climber = _Climber(draws, linked, ladder, scale, finest)
        parts: list[OnSurface | AtEveryDraw] = []
        for reference, members, at_design in climber.references():
            parts += climber.climb(reference, members, at_design)
    return Summary(parts, scale, error + climber.error, climber.roughness)


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt((values**2).mean(0)))


def _change(scale: Scale, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Between two values on the natural scale."""
    return np.asarray((after - before) / (np.maximum(abs(after), 1) if scale.is_relative else 1))


class _Ends(NamedTuple):
    """The ends of some intervals, and how far off they may be. All is on the scale of the link."""

    scale: Scale
    middle: np.ndarray  # [quantity, member]
    sd: np.ndarray
    off_by: np.ndarray

    def error(self) -> np.ndarray:
        """That of the worse end, on the natural scale."""
        inverse = self.scale.inverse
        ends = (self.middle - _END * self.sd, self.middle + _END * self.sd)
        moves = [
            _change(self.scale, inverse(end - self.off_by), inverse(end + self.off_by))
            for end in ends
        ]
        return np.asarray(np.maximum(*moves) / 2)

    def allowed(self) -> np.ndarray:
        """A share of the posterior SD on the natural scale, or an error that is negligible."""
        inverse = self.scale.inverse
        sd = _change(self.scale, inverse(self.middle - self.sd), inverse(self.middle + self.sd)) / 2
        return np.asarray(np.maximum(self.scale.in_sds * sd, self.scale.negligible))

    def are_close(self) -> np.ndarray:
        """For each member, whether all their quantities are within the allowance."""
        return np.asarray((self.error() < self.allowed()).all(0))

    def excess(self, margin: float) -> np.ndarray:
        """The error beyond what is allowed, once `off_by` is rid of its factor for safety."""
        return np.asarray(np.maximum(self.error() / margin - self.allowed(), 0))


class _Rung(NamedTuple):
    """A surface to try."""

    cost: int  # in points
    regression: Regression
    guide: int | None  # a rule's number


class _Climber:
    """Takes members up the second and third ladders, and keeps their errors."""

    def __init__(
        self, draws: Draws, linked: Integrate, ladder: Ladder, scale: Scale, finest: np.ndarray
    ) -> None:
        """`finest` is the value at the mean of θ. It and the arrays here are [quantity, member]."""
        self.draws = draws
        self.linked = linked
        self.ladder = ladder
        self.scale = scale
        self.finest = finest
        # A member's calibrated value is shift + stretch × their reference rule's.
        self.shift = np.zeros(finest.shape)
        self.stretch = np.ones(finest.shape)
        # These two are as in a `Summary`.
        self.error = np.zeros(finest.shape)
        self.roughness = np.zeros(finest.shape)

    def references(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each reference rule, its members, and its values at the first draws of the design."""
        rules = self.ladder.references
        members = np.arange(self.finest.shape[-1])
        # The first rule is taken at all the draws that the first surface will need. In `coarse` and
        # `fine`, row 0 is the mean of θ, and the draws of the design follow.
        count = len(self.draws.regressions[0].draws) if self.draws.regressions else _CHECKS
        coarse = self.linked(rules[0], np.append(Draws.MEAN, self.draws.design[:count]), members)
        # By chance, the few draws that check may all be near the middle. The others show that.
        changes = coarse[1:] - coarse[0]
        scaling = _root_mean_square(changes) / _root_mean_square(changes[:_CHECKS])
        scaling = np.minimum(np.fmax(1, scaling), _MOST_SCALING)

        checks = np.append(Draws.MEAN, self.draws.design[:_CHECKS])
        pairs = list(pairwise(rules)) or [(rules[0], rules[0])]  # A lone rule has no other check.
        for rule, larger in pairs:
            fine = self.linked(larger, checks, members)
            stretch, ends = self._compared(coarse[: len(fine)], fine, members, scaling[:, members])
            is_done = ends.are_close()
            if larger == rules[-1]:
                self.roughness[:, members] = ends.excess(_END_OVER_GAP / _END)
                is_done[:] = True
            self.stretch[:, members] = stretch
            self.shift[:, members] = self.finest[:, members] - stretch * coarse[0]
            if is_done.any():
                yield rule, members[is_done], coarse[1:, :, is_done]
            members = members[~is_done]
            coarse = fine[..., ~is_done]
            if not len(members):
                return

    def _compared(
        self, coarse: np.ndarray, fine: np.ndarray, members: np.ndarray, scaling: np.ndarray
    ) -> tuple[np.ndarray, _Ends]:
        """The stretch from one rule's changes to the next one's, and the error of the first.

        Two rules can agree and both be wrong, so its known error e at the mean of θ counts too. If
        that swings all the way to −e, a shift that has taken out e leaves 2e.
        """
        coarse_changes = scaling * (coarse[1:] - coarse[0])
        fine_changes = scaling * (fine[1:] - fine[0])
        gaps = fine_changes - coarse_changes
        finest = self.finest[:, members]
        sd = _root_mean_square(fine_changes)
        swing = 2 * (finest - coarse[0]) * np.minimum(sd / _FULL_SWING, 1)
        off_by = np.hypot(_END_OVER_GAP * _root_mean_square(gaps), swing)
        stretch = 1 + slope(coarse_changes, gaps)  # Written so, it is 1 where nothing changes.
        return stretch, _Ends(self.scale, finest, sd, off_by / self.ladder.slack)

    def _rungs(self, reference: int) -> list[_Rung]:
        """The surfaces that cost less than the reference rule at every draw, cheapest first. If
        none does, the cheapest is still tried."""
        points = self.ladder.points
        count = len(self.draws)
        rungs = []
        for number, regression in enumerate(self.draws.regressions):
            cost = len(regression.draws) * points[reference]
            rungs.append(_Rung(cost, regression, None))
            if number > 0:  # A guide at every draw is not worth it beside the smallest plane.
                for guide in self.ladder.guides:
                    rungs.append(_Rung(cost + count * points[guide], regression, guide))
        rungs.sort(key=lambda rung: rung.cost)
        return [rung for rung in rungs if rung.cost < count * points[reference]] or rungs[:1]

    def climb(
        self, reference: int, members: np.ndarray, at_design: np.ndarray
    ) -> Iterator[OnSurface | AtEveryDraw]:
        """`at_design` holds the reference rule's values at the first draws of the design."""
        rungs = self._rungs(reference)
        can_take_all = len(self.draws) * self.ladder.points[reference] <= self.ladder.budget
        affordable = sum(rung.cost < self.ladder.budget for rung in rungs)
        for tried, rung in enumerate(rungs, start=1):
            fitted_draws = rung.regression.draws
            at_design = self._extended(at_design, reference, members, len(fitted_draws))
            values = self._calibrated(at_design[: len(fitted_draws)], members)
            guide = None if rung.guide is None else self.linked(rung.guide, fitted_draws, members)
            surface, residuals = fitted_surface(rung.regression, values, guide)
            ends = self._ends_of_surface(rung.regression, values, residuals)
            is_done = ends.are_close()
            if tried >= affordable and not can_take_all:
                excess = ends.excess(_STANDARD_ERRORS)
                in_mean = self._error_of_mean(rung.regression, surface.level, residuals)
                is_done |= ~((excess + abs(in_mean)).max(0) > self.ladder.tolerable)
                self.roughness[:, members[is_done]] += excess[:, is_done]
            if is_done.any():
                yield self._accepted(
                    rung, members[is_done], surface.of(is_done), residuals[..., is_done]
                )
            members = members[~is_done]
            at_design = at_design[..., ~is_done]
            if not len(members):
                return
        at_design = self._extended(at_design, reference, members, len(self.draws))
        in_order_of_draws = at_design[np.argsort(self.draws.design)]
        yield AtEveryDraw(members, self._calibrated(in_order_of_draws, members))

    def _accepted(
        self, rung: _Rung, members: np.ndarray, surface: Surface, residuals: np.ndarray
    ) -> OnSurface | AtEveryDraw:
        """These members' part of the summary. Their error is recorded."""
        self.error[:, members] = self._error_of_mean(rung.regression, surface.level, residuals)
        if rung.guide is None:
            return OnSurface(members, surface, rung.regression.basis)
        guide = self.linked(rung.guide, np.arange(len(self.draws)), members)
        return AtEveryDraw(members, surface.at(surface.index_at(rung.regression.basis, guide)))

    def _calibrated(self, values: np.ndarray, members: np.ndarray) -> np.ndarray:
        return np.asarray(self.shift[:, members] + self.stretch[:, members] * values)

    def _extended(
        self, at_design: np.ndarray, rule: int, members: np.ndarray, count: int
    ) -> np.ndarray:
        """With the rule's values at no fewer than the first `count` draws of the design."""
        lacking = self.draws.design[len(at_design) : count]
        if not len(lacking):
            return at_design
        return np.concatenate([at_design, self.linked(rule, lacking, members)])

    def _ends_of_surface(
        self, regression: Regression, values: np.ndarray, residuals: np.ndarray
    ) -> _Ends:
        """An end has two errors, whose variances add. Let s be the SD of the scatter about the
        surface, and let there be N draws, whose density at the end is f = φ(1.96) / sd.

        The surface is estimated, which gives a variance of about s² / n from n fitted draws in the
        middle, and more at the end. And the scatter that it leaves out swaps about N f E|scatter|
        draws across the end. Their net number has that variance, and each moves the end by
        1 / (N f), which gives E|scatter| / (N f). If few are swapped, the end is just one draw,
        whose variance is s².
        """
        sd = values.std(0)
        scatter = np.sqrt((residuals**2).sum(0) / regression.spare)
        estimating = _END_OVER_MEAN**2 * scatter**2 / regression.spare
        scatter *= np.sqrt(1 + regression.leverage)  # as it is at the draws that were not fitted
        swapping = _MEAN_SIZE * scatter * sd / (_DENSITY_AT_END * len(self.draws))
        standard_error = np.sqrt(estimating + np.minimum(swapping, scatter**2))
        return _Ends(self.scale, values.mean(0), sd, _STANDARD_ERRORS * standard_error)

    def _error_of_mean(
        self, regression: Regression, level: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        """One replicate of the wild bootstrap (Wu 1986). All subjects are fitted at the same draws,
        so their errors may add up, and with the same signs these replicates do too."""
        # The surface's mean over all the draws is a sum of the fitted values with these weights.
        weights = regression.basis.mean(0) @ regression.least_squares
        signs = np.random.default_rng(0).choice([-1, 1], len(weights))
        inflation = np.sqrt(len(weights) / regression.spare)  # Residuals are smaller than errors.
        move = np.tensordot(inflation * signs * weights, residuals, 1)
        return _change(self.scale, self.scale.inverse(level), self.scale.inverse(level + move))
