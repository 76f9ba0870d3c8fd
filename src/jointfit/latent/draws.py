"""A quantity at every posterior draw, for the price of a cheap rule.

A rule's error changes slowly with the parameters. So a few draws show how a cheap rule's answers
map to a fine rule's, and that map is applied at all of them. An interval is then the posterior's
own, and not that of some of its draws.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from jointfit.data.centres import centre_numbers
from jointfit.data.study import Study
from jointfit.errors import InputError
from jointfit.likelihood.population import Population, constrain, population, unconstrain
from jointfit.quadrature.refine import refine
from jointfit.structure.model import FrozenModel

Level = TypeVar("Level")
FEW = 16
_UNEXPLAINED = 0.02  # of a posterior SD
_MOST_LEVELS = 4  # that may be taken at every draw


def evenly(count: int, of: int) -> np.ndarray:
    return np.linspace(0, of - 1, min(count, of)).astype(int)


class Regression(NamedTuple):
    degree: int
    some: np.ndarray  # positions of draws
    basis: np.ndarray  # at every draw: a constant, the whitened parameters, and their products
    fit: np.ndarray  # from values at some draws to coefficients


class Draws:
    """Draws of the parameters. Position -1 is their mean."""

    def __init__(self, frozen: FrozenModel, values: np.ndarray, few: int = FEW) -> None:
        if not isinstance(few, int) or few < FEW:
            raise InputError(f"'draws' must be a whole number of at least {FEW}.")
        self.frozen, self.values, self.typical = frozen, values, values.mean(0)
        self.few = np.append(-1, evenly(few - 1, len(values)))
        self.others = (evenly(FEW + 1, len(values))[1:] - len(values) // (3 * FEW) - 1).clip(0)
        self._given = population(frozen.form, np.vstack([values, self.typical]))

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def for_new_centre(self) -> "Draws":
        frozen = self.frozen.for_new_centre
        return Draws(frozen, self.values[:, : frozen.form.size], max(FEW, len(self.few)))

    def by_centre(self, study: Study) -> list[tuple["Draws", np.ndarray]]:
        """The subjects of known centres and those of new ones, each with the draws for them."""
        if not self.frozen.form.centres:
            return [(self, np.arange(len(study)))]
        is_new = centre_numbers(self.frozen.spec, study, self.frozen.constants.centres) < 0
        return [
            (self.for_new_centre if kind else self, np.flatnonzero(is_new == kind))
            for kind in np.unique(is_new)
        ]

    def given(self, positions: np.ndarray | int) -> Population:
        return Population(*(part[positions] for part in self._given))

    @cached_property
    def _theta(self) -> np.ndarray:
        frozen = self.frozen
        return unconstrain(frozen.form, frozen.coordinates, np.vstack([self.values, self.typical]))

    @cached_property
    def regressions(self) -> list[Regression]:
        """In a large study, any quantity is nearly linear in the parameters, and in a modest one
        nearly quadratic. Each is offered if it needs few of the draws."""
        theta = np.vstack([self.values, self.typical])  # in which log hazards are linear
        positive = [p.positive for p in self.frozen.parameters]
        theta[:, positive] = np.log(theta[:, positive])
        theta -= theta.mean(0)
        size, found = theta.shape[1], []
        for degree, count, share in ((1, 2 * size + 24, 1 / 6), (2, size * (size + 3) + 24, 0.4)):
            if not (len(self.few) <= count <= share * len(self) and theta.std(0).all()):
                break
            x, (i, j) = np.linalg.qr(theta)[0] * len(theta) ** 0.5, np.triu_indices(size)
            # Even a line takes the total log-likelihood's own curvature.
            curved = x[:, i] * x[:, j] if degree > 1 else (x**2).sum(1)
            basis = np.column_stack([np.ones(len(x)), x, curved])
            some = np.setdiff1d(evenly(count, len(self) - 1) + 1, self.few)
            found.append(Regression(degree, some, basis, np.linalg.pinv(basis[some])))
        return found

    def matched(self, count: int) -> "Draws":
        """Evenly spaced draws, moved slightly to have the mean and covariance of all."""
        if count >= len(self):
            return self
        frozen, theta = self.frozen, self._theta[:-1]
        chosen = theta[evenly(count, len(theta))]
        chosen = chosen - chosen.mean(0)
        if count > 3 * theta.shape[1]:
            jitter = 1e-14 * np.eye(theta.shape[1])
            few, every = (np.linalg.cholesky(np.cov(x.T, ddof=0) + jitter) for x in (chosen, theta))
            chosen = (every @ np.linalg.solve(few, chosen.T)).T
        return Draws(
            frozen, constrain(frozen.form, frozen.coordinates, chosen + theta.mean(0)).values
        )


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
    few, every = draws.few, np.arange(len(draws))
    exact = refine(
        lambda level, members: evaluate(level, few[:1], members),
        finest or levels[len(levels) > 2 :],
        lambda coarse, fine: np.abs(natural(fine) - natural(coarse)).max((0, 1)),
        tolerance,
        count,
    )
    found, usable = np.empty((len(draws), *exact.fine.shape[1:])), _MOST_LEVELS + 1 + is_costly

    def fill(ladder: Sequence[Level], among: np.ndarray, then: Sequence[Level] = ()) -> None:
        """Whoever the `ladder` leaves rough, and no stand-in serves, goes on to `then`."""
        cheap = refine(
            lambda level, members: evaluate(level, few, among[members]),
            ladder,
            _unexplained,
            _UNEXPLAINED,
            len(among),
        )
        coarse, fine = np.empty((2, len(few), *found.shape[1:]))
        error = np.empty(count)
        coarse[..., among], error[among] = cheap.coarse, cheap.error
        fine[..., among] = cheap.fine + exact.fine[..., among] - cheap.fine[:1]
        if len(few) > len(draws):
            found[..., among] = fine[1:, ..., among]
            return
        for position in np.unique(cheap.position):
            members, level = among[cheap.position == position], ladder[position]
            rough = members[~(error[members] < _UNEXPLAINED)]
            # Cheaper still: a regression on the parameters, alone or of a cheaper rule's error.
            own = np.setdiff1d(members, rough)
            for regression in draws.regressions:
                if len(own):
                    known = evaluate(level, regression.some, own)
                    bases = levels[: position if is_costly else min(position, 1)]
                    is_last = regression is draws.regressions[-1]
                    for base in [None, *(bases if is_costly or is_last else ())]:
                        left = _by_regression(
                            draws, regression, evaluate, known, base, own, fine, found
                        )
                        own, known = own[left], known[..., left]
            members = np.union1d(own, rough)
            if len(members) and ladder[0] is levels[0] and (other := stand_in(level)) is not None:
                # Its error changes more slowly than the fine rule's, so it is only shifted.
                gap = fine[..., members] - evaluate(other, few, members)
                allowed = np.clip(2.5 * error[members], 1.5 * _UNEXPLAINED, 4 * _UNEXPLAINED)
                good = _share(gap, fine[..., members]) < allowed
                if len(own := members[good]):
                    found[..., own] = evaluate(other, every, own) + gap[:1, ..., good]
                members = members[~good]
            if then and len(own := np.intersect1d(members, rough)):
                fill(then, own)
                members = np.setdiff1d(members, own)
            if len(members):
                at_all = evaluate(level, every, members)
                found[..., members] = _mapped(at_all, coarse[..., members], fine[..., members])

    with np.errstate(invalid="ignore"):
        ladder = levels[:usable]
        if len(few) <= len(draws) and len(ladder) > 3 and stand_in(ladder[-3]) is not None:
            fill(ladder[:-1], np.arange(count), ladder[-2:])
        else:
            fill(ladder, np.arange(count))
        return Found(found, (natural(exact.fine) - natural(exact.coarse))[0])


def _by_regression(
    draws: Draws,
    regression: Regression,
    evaluate: Callable[[Level, np.ndarray, np.ndarray], np.ndarray],
    known: np.ndarray,
    base: Level | None,
    members: np.ndarray,
    fine: np.ndarray,
    found: np.ndarray,
) -> np.ndarray:
    """Fills in `found` where it is accurate, and says for which members it is not."""
    if not len(members):
        return np.ones(len(members), bool)
    (degree, some, basis, fit), few, x = regression, draws.few, np.s_[1 : 1 + len(draws.typical)]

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
    # Where a line misses, it is mostly by a bend along the line itself, as from a link function.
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
