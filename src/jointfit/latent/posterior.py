"""Subjects' random effects given their data: approximated, integrated to a tolerance, and sampled.

Rules live in z, where a subject's posterior hardly moves with the parameters. So they are placed
once, at the parameters' mean, and serve every draw.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from jointfit.arrays.devices import available_threads, in_threads
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.data.study import Study
from jointfit.latent.densities import Densities, Quantity
from jointfit.latent.draws import Draws
from jointfit.latent.every_draw import Found, at_every_draw
from jointfit.latent.mixture import Mixture, defensive, explored, modes, normalised, with_tails
from jointfit.latent.normal import Expansion, Normal, approximate, cross_terms, from_values, stencil
from jointfit.latent.thinning import KEPT, MOST_EFFECTS, Thinned, thinned
from jointfit.latent.transport import Site
from jointfit.likelihood.population import Population
from jointfit.likelihood.target import block_arrays, normal_part
from jointfit.likelihood.trajectory import fixed_parts
from jointfit.progress import shown
from jointfit.quadrature.effects import Points, gauss_hermite, sigma_points
from jointfit.quadrature.time import Rule

T = TypeVar("T")
Level: TypeAlias = Points | int | Thinned
_NUMBERS_AT_ONCE = 2_000_000
_RESULTS_AT_ONCE = 10_000_000
_ORDERS = {1: (14, 21, 32, 48, 72, 108), 2: (5, 8, 12, 18, 27, 40, 60), 3: (3, 5, 8, 12, 18, 27)}


def first_block(arrays: T) -> T:
    return jax.tree.map(lambda x: x[0], arrays)  # type: ignore[no-any-return]


class SubjectPosteriors:
    """Of all the subjects of a dense layout with one block."""

    def __init__(
        self,
        draws: Draws,
        layout: Layout,
        rule: Rule,
        quantity: Quantity | None = None,
        batch: int = 1,
        variants: np.ndarray | None = None,
    ) -> None:
        """`batch` is the size of the whole job, which chooses the shape that is compiled."""
        frozen, n = draws.frozen, len(layout.study)
        self.draws, self.form, self.everyone = draws, frozen.form, np.arange(n)
        self.variants = np.zeros(n, int) if variants is None else variants
        self.block = first_block(block_arrays(layout, rule, draws.typical, each=True))
        self.densities = Densities(self.form, self.block, quantity, batch)
        self.regular = frozen.is_log_concave
        self._thinned: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.exact = Normal(*normal_part(self.form, draws.given(-1), self.block)[:2])
        self.approximation = approximate(
            self.exact, Normal.flat(self.form.effects, n), self._expand
        )
        self.site = self._site(self.approximation)
        if self.form.effects:
            self.site = self.site._replace(cross=self._cross_terms())

    def _site(self, site: Normal) -> Site:
        anchor = self.draws.typical[: self.form.scalars]
        return Site(
            *site, np.zeros((len(anchor), *site.linear.shape)), anchor, np.arange(len(anchor))
        )

    def _typical(self, z: np.ndarray, members: np.ndarray, site: Site | None = None) -> np.ndarray:
        given = self.draws.given(np.array([-1]))
        return self.densities.at(given, z[None], members, site or self.site, True)[0][0]  # type: ignore[no-any-return]

    def _expand(self, site: Normal) -> Expansion:
        z = stencil(self.form.effects).points[..., None]
        return from_values(self._typical(z, self.everyone, self._site(site)), self.form.effects)

    @cached_property
    def _fixed_parts(self) -> np.ndarray:
        features, n = self.block.features, len(self.everyone)
        return np.asarray(fixed_parts(self.form, self.draws.given(-1).values, features, n))

    def _expand_several(self, sites: Normal) -> Expansion:
        """Several sites for each subject, side by side, in one call."""
        q, n = self._fixed_parts.shape
        copies = sites.linear.shape[-1] // n
        mean, factor = self.exact.tiled(copies).plus(sites).moments()
        b = mean + np.einsum("ijn,pj->pin", factor, stencil(q).points)
        sums = b.reshape(-1, q, copies, n).swapaxes(1, 2).reshape(1, -1, q, n) + self._fixed_parts
        values = self.densities.at(
            self.draws.given(np.array([-1])), sums, self.everyone, None, True
        )
        return from_values(values[0].reshape(len(b), -1), q)

    def _cross_terms(self) -> np.ndarray:
        scalars, (z, log_weights) = self.form.scalars, sigma_points(self.form.effects)
        steps = 1e-5 * np.array([p.scale for p in self.draws.frozen.parameters[:scalars]])
        given = self.draws.given(np.full(scalars + 1, -1))
        given.values[1:, :scalars] += np.diag(steps)
        values = self.densities.at(given, z[None, ..., None], self.everyone, self.site, True)[0]
        with np.errstate(invalid="ignore"):
            # A point that the posterior all but excludes must not steer the others.
            heights = values[0] + 0.5 * (z**2).sum(1)[:, None]
            sane = heights > heights.max(0) - 5
            change = np.where(sane, values - values[0], 0)
        slopes = np.einsum("p,pi,cpn->cin", np.exp(log_weights), z, change) * sane.all(0)
        return cross_terms(self.exact.plus(self.approximation), slopes, steps)

    @cached_property
    def mixture(self) -> Mixture:
        if self.regular and not self.draws.frozen.has_curved_hazard:
            return defensive(self.exact, self.approximation)
        found = modes(self.exact, self.approximation, self._expand_several, together=True)
        if self.draws.frozen.is_nonlinear:
            return with_tails(found, self.exact, self.approximation, self._typical)
        return explored(found, self.exact, self.approximation, self._typical)[0]

    @cached_property
    def _modes(self) -> Mixture | None:
        """Where product rules are used, and someone has more than one."""
        frozen = self.draws.frozen
        if not (frozen.has_curved_hazard and frozen.suits_a_product_rule and self.form.effects):
            return None
        found = modes(self.exact, self.approximation, self._expand)
        return found if found.weights[1:].any() else None

    @property
    def levels(self) -> list[Points | int]:
        """Fixed rules, or counts of points from the mixture."""
        q = self.form.effects
        if not q:
            return [sigma_points(0)]
        if self.draws.frozen.suits_a_product_rule:
            return [sigma_points(q), *(gauss_hermite(q, order) for order in _ORDERS[q])]
        first = max(32 if self.regular else 128, 2 ** (q.bit_length() + 2))
        return [sigma_points(q), *(first * 4**k for k in range(6) if first * 4**k <= 2**15)]

    def _stand_in(self, level: Level) -> Thinned | None:
        if self.form.effects > MOST_EFFECTS:
            return None
        if isinstance(level, int):  # more points cost little here, as they are taken at few draws
            return Thinned(max(level, 2048)) if level > 4 * KEPT or not self.regular else None
        return (
            Thinned(level) if isinstance(level, Points) and len(level.points) > 4 * KEPT else None
        )

    def _rule(self, level: Points | int, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(level, int):
            return self.mixture.members(members).rule(level, self.variants[members])
        if self._modes is not None:
            return self._modes.members(members).on_each(level)
        return level.points[..., None], (level.log_weights + 0.5 * (level.points**2).sum(1))[
            :, None
        ]

    def _weighted(
        self, given: Population, rule: tuple[Array, Array], members: np.ndarray, site: Site | None
    ) -> tuple[Array, Array, Array]:
        """The log integral, and each point's share of it and quantity."""
        terms, quantity = self.densities.at(given, rule[0][None], members, site)
        terms = np.maximum(terms + rule[1], -1e300)
        largest = terms.max(1, keepdims=True)
        weights = np.exp(terms - largest)
        total = weights.sum(1, keepdims=True)
        if not np.isfinite(quantity.sum()):
            quantity = np.where(weights[:, :, None] > 0, quantity, 0)
        return largest + np.log(total), weights / total, quantity

    def _thin_rule(self, level: Points | int, members: np.ndarray) -> tuple[Array, Array]:
        """Its points are centred effects. Each subject is thinned from one level only."""
        if len(new := np.setdiff1d(members, list(self._thinned))):
            (z, log_weights), given = self._rule(level, new), self.draws.given(self.draws.others)
            mean, factor = self.exact.plus(self.approximation).moments()
            sums = (mean + self._fixed_parts)[:, new] + (factor[..., new] * z[:, None]).sum(2)
            log_weights = np.broadcast_to(log_weights, sums[:, 0].shape)
            _, weights, quantity = self._weighted(given, (sums, log_weights), new, None)
            for k, member in enumerate(new):
                kept, factors = thinned(weights[..., k], quantity[..., k])
                self._thinned[member] = sums[kept, :, k], log_weights[kept, k] + factors
        points, own = zip(*(self._thinned[member] for member in members), strict=True)
        return np.stack(points, -1), np.stack(own, -1)

    def _integrate(
        self, draws: Draws, level: Level, positions: np.ndarray, members: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log integral [draw, 1, member], and the quantity's mean [draw, quantity, member]."""
        lanes, site = self.densities.lanes, None if isinstance(level, Thinned) else self.site

        def at(own: np.ndarray, rule: tuple[Array, Array], some: np.ndarray) -> tuple[Array, Array]:
            log_integral, weights, quantity = self._weighted(draws.given(some), rule, own, site)
            return log_integral, np.einsum("dpn,dpkn->dkn", weights, quantity)

        columns = []
        for own in np.split(members, range(lanes, len(members), lanes)):
            rule = (
                self._thin_rule(level.level, own)
                if isinstance(level, Thinned)
                else self._rule(level, own)
            )
            at_once = 32 * max(1, _NUMBERS_AT_ONCE // (256 * len(rule[0]) * len(own)))
            parts = np.split(positions, range(at_once, len(positions), at_once))
            rows = [at(own, rule, some) for some in parts]
            columns.append([np.concatenate(x) for x in zip(*rows, strict=True)])
        log_integral, mean = (np.concatenate(x, -1) for x in zip(*columns, strict=True))
        return log_integral, mean

    def log_integral(self, tolerance: float, draws: Draws | None = None) -> Found:
        """Each subject's likelihood, with the random effects integrated out."""
        own = draws or self.draws
        return at_every_draw(
            own, lambda *a: self._integrate(own, *a)[0], self.levels, len(self.everyone), tolerance
        )

    def expect(
        self,
        tolerance: float,
        unbounded: Callable[[Array], Array],
        natural: Callable[[Array], Array],
    ) -> Found:
        """The quantity's mean at every draw. The two functions are each other's inverse."""

        def evaluate(*arguments: Any) -> Array:
            return unbounded(self._integrate(self.draws, *arguments)[1])

        levels: list[Level] = [*self.levels]
        finest = levels[len(levels) > 2 :]
        if self.draws.frozen.is_nonlinear and self.form.effects:
            # Two small rules can agree, and both miss a tail. Between large ones, the change is
            # about three times the larger one's error.
            finest, tolerance = levels[-3:], 3 * tolerance
        if self.densities.is_costly and self.form.effects:
            # Its value at the mean is cheap at every draw.
            levels = [Points(np.zeros((1, self.form.effects)), np.zeros(1)), *levels]
        found = at_every_draw(
            self.draws,
            evaluate,
            levels,
            len(self.everyone),
            tolerance,
            natural,
            finest,
            self.densities.is_costly,
            self._stand_in,
        )
        return Found(natural(found.draws), found.error)

    def sample(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Weights [sample, subject] and the quantity, over parameters and random effects alike."""
        if not self.form.effects:
            own = self.draws
            z, log_weights = np.zeros((len(own), 0, 1)), np.zeros((len(own), 1))
        else:
            own = self.draws.matched(count // 16)
            z, log_weights = self.mixture.rule(count, self.variants)
        # Every draw gets points from all over the rule.
        order = np.random.default_rng(0).permutation(len(z))[: len(z) // len(own) * len(own)]
        order = order.reshape(len(own), -1)
        terms, quantity = self.densities.at(
            own.given(np.arange(len(own))), z[order], self.everyone, self.site
        )
        terms = terms + log_weights[order] - self.log_integral(np.inf, own).draws
        weights = normalised(terms.reshape(order.size, -1))
        quantity = quantity.reshape(order.size, *quantity.shape[2:])
        return weights, np.where(weights[:, None] > 0, quantity, 0)


def in_groups(
    study: Study, results: int, work: Callable[[np.ndarray], T]
) -> Iterator[tuple[np.ndarray, T]]:
    """`work` on groups of subjects with similar numbers of visits, in threads. Each subject has
    `results` numbers, and the groups are small enough to hold them."""
    n, threads = len(study), available_threads()
    visits = sum(
        (np.bincount(m.visits.subject, minlength=n) for m in study.markers.values()), np.zeros(n)
    )
    lanes = 64 if n < 2000 else 256
    size = lanes * int(
        np.clip(min(_RESULTS_AT_ONCE // results, n / threads + lanes - 1) // lanes, 1, 4)
    )
    groups = np.split(np.argsort(visits, kind="stable"), range(size, n, size))
    done = zip(groups, in_threads(work, groups if n else []), strict=False)
    return shown(done, len(groups), "Integrating over subjects")
