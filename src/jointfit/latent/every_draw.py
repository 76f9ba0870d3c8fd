"""A quantity at every posterior draw, for the price of a cheap rule.

A rule's error changes slowly with the parameters. So a few draws show how a cheap rule's answers
map to a fine rule's, and that map is applied at all of them. An interval is then the posterior's
own, and not that of some of its draws.
"""

from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from jointfit.latent.draws import Draws, Regression
from jointfit.quadrature.refine import refine

Level = TypeVar("Level")
_UNEXPLAINED = 0.02  # of a posterior SD
_MOST_LEVELS = 4  # that may be taken at every draw


class Found(NamedTuple):
    draws: np.ndarray  # [draw, quantity, member]
    error: np.ndarray  # [quantity, member]: the last change, on the natural scale


def _mapped(cheap: np.ndarray, few: np.ndarray, fine: np.ndarray) -> np.ndarray:
    """`cheap` through the line that takes `few` to `fine`."""
    x, gap = few - few.mean(0), fine - few
    slope = (x * gap).mean(0) / ((x**2).mean(0) + 1e-12)
    return np.asarray(cheap * (1 + slope) + (gap.mean(0) - slope * few.mean(0)))


def _share(gap: np.ndarray, fine: np.ndarray) -> np.ndarray:
    return np.asarray((gap.std(0) / (fine.std(0) + 1e-3)).max(0))


def _unexplained(few: np.ndarray, fine: np.ndarray) -> np.ndarray:
    return _share(_mapped(few, few, fine) - fine, fine)


def at_every_draw(
    draws: Draws,
    evaluate: Callable[[Level, np.ndarray, np.ndarray], np.ndarray],
    levels: Sequence[Level],
    count: int,
    tolerance: float,
    natural: Callable[[np.ndarray], np.ndarray] = np.positive,
    finest: Sequence[Level] = (),
    is_costly: bool = False,
    stand_in: Callable[[Level], Level | None] = lambda level: None,
) -> Found:
    """`evaluate(level, positions, members)` is [draw, quantity, member], on a scale without bounds.
    `natural` takes that to the scale of the tolerance. `finest` may replace the levels for it.
    A level's `stand_in` is cheaper, and serves where it agrees with the next level."""
    exact = refine(
        lambda level, members: evaluate(level, draws.few[:1], members),
        finest or levels[len(levels) > 2 :],
        lambda coarse, fine: np.abs(natural(fine) - natural(coarse)).max((0, 1)),
        tolerance,
        count,
    )
    filler, members = _Filler(draws, evaluate, exact.fine, is_costly), np.arange(count)
    ladder = levels[: _MOST_LEVELS + 1 + is_costly]
    with np.errstate(invalid="ignore"):
        if len(draws.few) > len(draws):
            filler.climb(ladder, members)
            filler.found = filler.fine[1:]
        elif len(ladder) > 3 and stand_in(ladder[-3]) is not None:
            # The top rung is costly, so it is only for those whom no stand-in serves.
            rough = filler.fill(ladder[:-1], members, stand_in, leave_rough=True)
            filler.fill(ladder[-2:], rough)
        else:
            filler.fill(ladder, members, stand_in)
        return Found(filler.found, (natural(exact.fine) - natural(exact.coarse))[0])


class _Filler(Generic[Level]):
    """Fills in `found`, for each member in the cheapest way that proves accurate."""

    def __init__(
        self,
        draws: Draws,
        evaluate: Callable[[Level, np.ndarray, np.ndarray], np.ndarray],
        exact: np.ndarray,
        is_costly: bool,
    ) -> None:
        """`exact` is the answer at the parameters' mean."""
        self.draws, self.evaluate, self.exact, self.is_costly = draws, evaluate, exact, is_costly
        self.found, self.error = np.empty((len(draws), *exact.shape[1:])), np.empty(exact.shape[-1])
        self.coarse, self.fine = np.empty((2, len(draws.few), *exact.shape[1:]))

    def climb(self, ladder: Sequence[Level], members: np.ndarray) -> np.ndarray:
        """Each member's position: that of the first level which explains the next, at few draws."""
        position, self.coarse[..., members], fine, self.error[members] = refine(
            lambda level, own: self.evaluate(level, self.draws.few, members[own]),
            ladder,
            _unexplained,
            _UNEXPLAINED,
            len(members),
        )
        self.fine[..., members] = fine + self.exact[..., members] - fine[:1]
        return position

    def fill(
        self,
        ladder: Sequence[Level],
        among: np.ndarray,
        stand_in: Callable[[Level], Level | None] = lambda level: None,
        leave_rough: bool = False,
    ) -> np.ndarray:
        """Returns the members that it has left."""
        positions, left = self.climb(ladder, among) if len(among) else among, among[:0]
        rough = among[~(self.error[among] < _UNEXPLAINED)]
        for position in np.unique(positions):
            members, level = among[positions == position], ladder[position]
            other, bases = (
                stand_in(level),
                ladder[: position if self.is_costly else min(position, 1)],
            )
            # For a large rule, a stand-in is cheaper than the larger regression.
            regressions = self.draws.regressions[: 2 if other is None or position < 2 else 1]
            smooth = self._by_regressions(regressions, level, bases, np.setdiff1d(members, rough))
            members = np.union1d(smooth, np.intersect1d(members, rough))
            if len(members) and other is not None:
                members = self._by_stand_in(other, members)
            if leave_rough:
                left, members = (
                    np.append(left, np.intersect1d(members, rough)),
                    np.setdiff1d(members, rough),
                )
            if len(members):
                at_all = self.evaluate(level, np.arange(len(self.draws)), members)
                known = self.coarse[..., members], self.fine[..., members]
                self.found[..., members] = _mapped(at_all, *known)
        return left

    def _by_stand_in(self, level: Level, members: np.ndarray) -> np.ndarray:
        """Its error changes more slowly than the fine rule's, so it is only shifted."""
        fine, every = self.fine[..., members], np.arange(len(self.draws))
        gap = fine - self.evaluate(level, self.draws.few, members)
        allowed = np.clip(2.5 * self.error[members], 1.5 * _UNEXPLAINED, 4 * _UNEXPLAINED)
        if (good := _share(gap, fine) < allowed).any():
            own = members[good]
            self.found[..., own] = self.evaluate(level, every, own) + gap[:1, ..., good]
        return np.asarray(members[~good])

    def _by_regressions(
        self, regressions: list[Regression], level: Level, bases: Sequence[Level], own: np.ndarray
    ) -> np.ndarray:
        """On the parameters, alone or beside a cheaper rule. Returns the members that are left."""
        for regression in regressions:
            if not len(own):
                break
            known = self.evaluate(level, regression.some, own)
            for base in [None, *(bases if self.is_costly or regression is regressions[-1] else ())]:
                if len(own):
                    left = self._regress(regression, known, base, own)
                    own, known = own[left], known[..., left]
        return own

    def _regress(
        self, regression: Regression, known: np.ndarray, base: Level | None, members: np.ndarray
    ) -> np.ndarray:
        """Says for which members it is not accurate."""
        draws, evaluate, fine, found = self.draws, self.evaluate, self.fine, self.found
        (degree, some, basis, fit), few, x = (
            regression,
            draws.few,
            np.s_[1 : 1 + len(draws.typical)],
        )

        def fitted(positions: np.ndarray, own: np.ndarray | slice) -> np.ndarray:
            line = np.tensordot(basis[positions], coefficients[..., own], 1)
            if (bent := bend[..., own].any(0)).any():
                along = np.tensordot(basis[positions, x], slopes[..., own][..., bent], 1)
                line[..., bent] += bend[..., own][..., bent] * along ** (degree + 1)
            return line

        def misses() -> np.ndarray:
            return ~(
                _unexplained(base_at_few + fitted(few, np.s_[:]), fine[..., members]) < _UNEXPLAINED
            )

        weight, base_at_few = np.zeros((2, *known.shape[1:]))
        if base is not None:  # it counts for as much as it explains beyond the parameters
            own = evaluate(base, some, members)
            beyond = own - np.tensordot(basis[some] @ fit, own, 1)
            weight = (beyond * known).sum(0) / ((beyond**2).sum(0) + 1e-20)
            known, base_at_few = known - weight * own, weight * evaluate(base, few, members)
        coefficients = np.tensordot(fit, known, 1)
        slopes, bend = coefficients[x], 0 * known[0]
        # A line mostly misses by a bend along the line itself, as from a link function.
        power = np.tensordot(basis[some, x], slopes, 1) ** (degree + 1)
        of_power = np.tensordot(fit, power, 1)
        power -= np.tensordot(basis[some], of_power, 1)
        bend = misses() * (power * known).sum(0) / ((power**2).sum(0) + 1e-30)
        coefficients = coefficients - bend * of_power
        good = ~misses()
        if degree > 1:  # what it misses lies in the tails, so it has a sharper check
            leverage = (basis[some] * fit.T).sum(1)[:, None, None]
            left_out = (known - fitted(some, np.s_[:])) / (1 - leverage)
            good &= _share(left_out, fine[..., members]) < _UNEXPLAINED / 2
        if good.any():
            own, every, at_few = (
                members[good],
                np.arange(len(draws)),
                base_at_few + fitted(few, np.s_[:]),
            )
            at_all = fitted(every, good)
            if base is not None:
                at_all += weight[..., good] * evaluate(base, every, own)
            found[..., own] = _mapped(at_all, at_few[..., good], fine[..., own])
        return np.asarray(~good)
