"""An integral at every posterior draw of θ, by the cheapest way that proves accurate.

An interval should be that of all the draws. But a fine rule at each of thousands of draws, for each
of thousands of subjects, would cost more than the fit. So each subject climbs three ladders, and
stops on each as soon as their own measured error is small enough.

1. The value at the mean of θ. Rules get finer until it stops changing.
2. The *reference* rule, for how the value changes with θ. A rule's error changes slowly, so a
   small one may do: it is the first whose changes agree with the next one's, at a few draws. They
   are then stretched to match that next one's.
3. The draws. The reference rule is taken at some of them, and a response surface (`surfaces`) gives
   the rest. The surfaces are tried in the order of their cost, from a plane through a few draws to
   a quadratic with a smaller rule as its guide. Last is the reference rule at every draw.

This is two-phase sampling with a regression estimator (Cochran 1977, chapter 12).
`studies/brute_force.py` holds the result against a dense grid at every draw.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jointfit.latent.draws import Draws
from jointfit.latent.summary import AtEveryDraw, OnSurface, Scale, Summary
from jointfit.latent.surfaces import Regression, Surface, fitted_surface, slope
from jointfit.quadrature.refine import refine

Integrate: TypeAlias = Callable[[int, np.ndarray, np.ndarray], np.ndarray]
"""From a rule's number, positions of draws and some members, to [draw, quantity, member]."""

_END = 2.0  # the SDs from the mean to the end of a 95% interval
_DENSITY_AT_END = 0.058  # of a standard normal, there
_TAIL_SWAPS = 0.8  # the mean size of a standard normal
# A quadratic's standard error at that end, over that of its mean: √(1 + 2² + (2² − 1)² / 2).
_END_OVER_MEAN = 3.1
# A surface's standard error must fit this many times into the allowance, which has to hold for the
# worst of thousands of intervals, whose residuals have heavy tails, and leave room for the rule.
_STANDARD_ERRORS = 5.0
_CHECKS = 7  # draws at which two rules are compared
# Their gap moves an end by twice its root mean square if it lies along the quantity, and by more if
# it is curved. Stretching takes out only the first part.
_END_OVER_GAP = 4.0
# A rule's error swings between its signs as the quantity moves past its points. With this posterior
# SD, on the scale of the link, it can reach the opposite sign within an interval.
_FULL_SWING = 0.2
_MOST_REACH = 10.0  # by which their changes are scaled up. More would mean that nothing varies.


class Ladder(NamedTuple):
    """Rules are known by their numbers."""

    fine: Sequence[int]  # for the value at the mean of θ
    references: Sequence[int]
    guides: Sequence[int]
    points: Sequence[int]  # of each rule
    budget: int  # the most points, over all the draws, that one member may cost
    slack: float = 1.0  # by which the reference rule may exceed the allowance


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
            return Summary([AtEveryDraw(np.arange(count), finest[None])], scale, error, 0 * error)
        climber = _Climber(draws, linked, ladder, scale, finest)
        parts = [part for start in climber.references() for part in climber.climb(*start)]
    return Summary(parts, scale, error + climber.error, climber.roughness)


def _root_mean_square(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.sqrt((values**2).mean(0)))


def _change(scale: Scale, before: np.ndarray, after: np.ndarray) -> np.ndarray:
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
        inverse = self.scale.inverse
        sd = _change(self.scale, inverse(self.middle - self.sd), inverse(self.middle + self.sd)) / 2
        return np.asarray(np.maximum(self.scale.in_sds * sd, self.scale.negligible))

    def are_close(self) -> np.ndarray:
        """For each member."""
        return np.asarray((self.error() < self.allowed()).all(0))

    def excess(self, margin: float) -> np.ndarray:
        """The likely error beyond what is allowed, where `off_by` has this margin of safety."""
        return np.asarray(np.maximum(self.error() / margin - self.allowed(), 0))


class _Rung(NamedTuple):
    cost: int  # in points
    regression: Regression
    guide: int | None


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
        # These two take a member's reference rule to the fine one.
        self.shift = np.zeros(finest.shape)
        self.stretch = np.ones(finest.shape)
        self.error = np.zeros(finest.shape)
        self.roughness = np.zeros(finest.shape)

    def references(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each reference rule, its members, and its values at the first draws of the design."""
        rules, design = self.ladder.references, self.draws.design
        members = np.arange(self.finest.shape[-1])
        first = len(self.draws.regressions[0].draws) if self.draws.regressions else _CHECKS
        coarse = self.linked(rules[0], np.append(Draws.MEAN, design[:first]), members)
        # By chance, the few draws that check may all be near the middle. More of them show that.
        changes = coarse[1:] - coarse[0]
        reach = np.fmax(1, _root_mean_square(changes) / _root_mean_square(changes[:_CHECKS]))
        reach = np.minimum(reach, _MOST_REACH)
        for rule, larger in zip(rules, rules[1:] or rules, strict=False):
            fine = self.linked(larger, np.append(Draws.MEAN, design[:_CHECKS]), members)
            stretch, ends = self._compared(coarse[: len(fine)], fine, members, reach[:, members])
            is_done = ends.are_close()
            if larger == rules[-1]:
                self.roughness[:, members] = ends.excess(_END_OVER_GAP)
                is_done[:] = True
            self.stretch[:, members] = stretch
            self.shift[:, members] = self.finest[:, members] - stretch * coarse[0]
            if is_done.any():
                yield rule, members[is_done], coarse[1:, :, is_done]
            members, coarse = members[~is_done], fine[..., ~is_done]
            if not len(members):
                return

    def _compared(
        self, coarse: np.ndarray, fine: np.ndarray, members: np.ndarray, reach: np.ndarray
    ) -> tuple[np.ndarray, _Ends]:
        """The stretch from one rule's changes to the next one's, and the error of the first.

        Two rules can agree and both be wrong, so its known error at the mean counts too.
        """
        small, large = reach * (coarse[1:] - coarse[0]), reach * (fine[1:] - fine[0])
        finest = self.finest[:, members]
        sd = _root_mean_square(large)
        swing = 2 * (finest - coarse[0]) * np.minimum(sd / _FULL_SWING, 1)
        off_by = np.hypot(_END_OVER_GAP * _root_mean_square(large - small), swing)
        ends = _Ends(self.scale, finest, sd, off_by / self.ladder.slack)
        return 1 + slope(small, large - small), ends

    def _rungs(self, reference: int) -> tuple[list[_Rung], bool]:
        """The surfaces that cost less than the reference rule at every draw, and whether that can
        be afforded. A cheap guide is not worth trying beside the smallest plane."""
        points, count = self.ladder.points, len(self.draws)
        rungs = []
        for number, regression in enumerate(self.draws.regressions):
            cost = len(regression.draws) * points[reference]
            rungs.append(_Rung(cost, regression, None))
            for guide in self.ladder.guides if number else ():
                rungs.append(_Rung(cost + count * points[guide], regression, guide))
        rungs.sort(key=lambda rung: rung.cost)
        limit = min(count * points[reference], self.ladder.budget)
        cheaper = [rung for rung in rungs if rung.cost < limit] or rungs[:1]
        return cheaper, not rungs or count * points[reference] <= self.ladder.budget

    def climb(
        self, reference: int, members: np.ndarray, known: np.ndarray
    ) -> Iterator[OnSurface | AtEveryDraw]:
        """`known` holds the reference rule's values at the first draws of the design."""
        rungs, can_take_all = self._rungs(reference)
        for rung in rungs:
            _, regression, guide = rung
            known = self._extended(known, reference, members, len(regression.draws))
            values = self._corrected(known[: len(regression.draws)], members)
            guided = None if guide is None else self.linked(guide, regression.draws, members)
            surface, residuals = fitted_surface(regression, values, guided)
            ends = self._ends(regression, values, residuals)
            is_done = ends.are_close()
            if rung is rungs[-1] and not can_take_all:
                self.roughness[:, members] += ends.excess(_STANDARD_ERRORS)
                is_done[:] = True
            if is_done.any():
                yield self._finished(
                    rung, members[is_done], surface.of(is_done), residuals[..., is_done]
                )
            members, known = members[~is_done], known[..., ~is_done]
            if not len(members):
                return
        known = self._extended(known, reference, members, len(self.draws))
        yield AtEveryDraw(members, self._corrected(known[np.argsort(self.draws.design)], members))

    def _finished(
        self, rung: _Rung, members: np.ndarray, surface: Surface, residuals: np.ndarray
    ) -> OnSurface | AtEveryDraw:
        self.error[:, members] = self._error_of_mean(rung.regression, surface.level, residuals)
        if rung.guide is None:
            return OnSurface(members, surface, rung.regression.basis)
        guide = self.linked(rung.guide, np.arange(len(self.draws)), members)
        return AtEveryDraw(members, surface.at(surface.index_at(rung.regression.basis, guide)))

    def _corrected(self, values: np.ndarray, members: np.ndarray) -> np.ndarray:
        return np.asarray(self.shift[:, members] + self.stretch[:, members] * values)

    def _extended(
        self, known: np.ndarray, rule: int, members: np.ndarray, count: int
    ) -> np.ndarray:
        wanted = self.draws.design[len(known) : count]
        return np.concatenate([known, self.linked(rule, wanted, members)]) if len(wanted) else known

    def _ends(self, regression: Regression, values: np.ndarray, residuals: np.ndarray) -> _Ends:
        """An end errs because the surface is estimated, and because the scatter about it swaps
        some draws across that end."""
        sd = values.std(0)
        scatter = np.sqrt((residuals**2).sum(0) / regression.spare)
        estimating = _END_OVER_MEAN**2 * scatter**2 / regression.spare
        scatter *= np.sqrt(1 + regression.leverage)  # as it is at the other draws
        swapping = _TAIL_SWAPS * scatter * sd / (_DENSITY_AT_END * len(self.draws))
        standard_error = np.sqrt(estimating + np.minimum(swapping, scatter**2))
        return _Ends(self.scale, values.mean(0), sd, _STANDARD_ERRORS * standard_error)

    def _error_of_mean(
        self, regression: Regression, level: np.ndarray, residuals: np.ndarray
    ) -> np.ndarray:
        """One replicate of the wild bootstrap (Wu 1986). All subjects are fitted at the same draws,
        so their errors may add up, and with the same signs these replicates do too."""
        weights = regression.basis.mean(0) @ regression.least_squares
        signs = np.random.default_rng(0).choice([-1, 1], len(weights))
        inflation = np.sqrt(len(weights) / regression.spare)
        move = np.tensordot(inflation * signs * weights, residuals, 1)
        return _change(self.scale, self.scale.inverse(level), self.scale.inverse(level + move))
