"""Subjects' random effects given their data: approximated, integrated to a tolerance, and sampled.

Rules live in z, where a subject's posterior hardly moves with the parameters. So they are placed
once, at the parameters' mean, and serve every draw.
"""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jointfit.arrays.compiling import compiled
from jointfit.arrays.devices import available_threads, in_threads
from jointfit.arrays.layout import Layout
from jointfit.catalog.backend import Array
from jointfit.data.study import Study
from jointfit.latent.draws import Draws, Found, at_every_draw
from jointfit.latent.mixture import Mixture, defensive, explored, modes, normalised
from jointfit.latent.normal import Expansion, Normal, approximate, cross_terms, from_values, stencil
from jointfit.latent.transport import Site, transported
from jointfit.likelihood.population import Population
from jointfit.likelihood.target import Block, block_arrays, normal_part
from jointfit.quadrature.effects import Points, gauss_hermite, sigma_points
from jointfit.quadrature.time import Rule
from jointfit.structure.form import Form

T = TypeVar("T")
_NUMBERS_AT_ONCE = 2_000_000
_RESULTS_AT_ONCE = 10_000_000
_FEW_LANES = 16  # subjects in one call. Fewer of them share it with more draws.
_ORDERS = {1: (14, 21, 32, 48, 72, 108), 2: (5, 8, 12, 18, 27, 40, 60), 3: (3, 5, 8, 12, 18, 27)}


class Quantity(NamedTuple):
    """`function(form, subjects, arrays)` is [quantity, subject], given the random effects."""

    function: Callable[..., Array]
    arrays: Any  # for one block, with the subject axis last
    is_costly: bool = False  # beside the density, so that no call should compute it for nothing


@compiled
def _at_points(
    static: tuple[Form, Any], given: Population, z: Array, block: Block, site: Site, arrays: Any
) -> tuple[Array, Array]:
    """The log density and the quantity, as [draw, point, ..., subject]."""
    form, function = static

    def at(population: Population, z: Array) -> tuple[Array, Array]:
        own, constant, subjects = transported(form, population, block, site, z)
        return own + constant, function(form, subjects, arrays) if function else own[None][:0]

    return jax.vmap(jax.vmap(at, (None, 0)))(given, z)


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
        self.draws, self.form, self.quantity, self.everyone = (
            draws,
            frozen.form,
            quantity,
            np.arange(n),
        )
        self.variants = np.zeros(n, int) if variants is None else variants
        self.block = first_block(block_arrays(layout, rule, draws.typical, each=True))
        self.lanes = 1 if batch <= 8 else _FEW_LANES if batch < 2000 else 256
        self.width = max(9, 2 * self.form.effects) if self.form.effects else 1
        self.is_costly = bool(quantity and quantity.is_costly)
        self.regular = frozen.is_log_concave
        self._placed: dict[bytes, Any] = {}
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

    def _arrays(self, members: np.ndarray) -> tuple[Block, Any]:
        if members.tobytes() not in self._placed:
            whole = self.block, self.quantity and self.quantity.arrays
            n = len(self.everyone)
            block, arrays = jax.tree.map(
                lambda x: x[..., members] if x.shape[-1] == n else x, whole
            )
            block = block._replace(  # these have no subject axis, whatever their length
                features=block.features._replace(smooths=self.block.features.smooths),
                sums={
                    k: own._replace(anchor=self.block.sums[k].anchor)
                    for k, own in block.sums.items()
                },
            )
            if len(self._placed) > 4 * -(-n // self.lanes) + 8:
                self._placed.clear()
            self._placed[members.tobytes()] = _on_device((block, arrays))
        return self._placed[members.tobytes()]  # type: ignore[no-any-return]

    def evaluate(
        self,
        given: Population,
        z: np.ndarray,
        members: np.ndarray,
        site: Site | None = None,
        density_alone: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """At z [draw or 1, point, effect, member or 1], in calls that all have one shape."""
        site, (count, points), results = site or self.site, (len(given.values), z.shape[1]), []
        function, width = self.quantity and self.quantity.function, self.width
        if self.is_costly:
            function, width = (None, width) if density_alone else (function, 1)
        runs, size = -(-points // width), self.lanes
        if len(members) < size / 2 and count * runs > 32:
            size = min(size, _FEW_LANES)
        slots = min(2048 // size, 256) if self.is_costly and function else min(512 // size, 128)
        slot = np.arange(-(-count * runs // slots) * slots).reshape(-1, slots) % (count * runs)
        draw, point = (
            slot // runs,
            ((slot % runs)[..., None] * width + np.arange(width)) % points,
        )
        static = self.form, function
        for first in range(0, len(members), size):
            lanes = np.minimum(first + np.arange(size), len(members) - 1)
            (block, arrays), own = self._arrays(members[lanes]), z[..., lanes * (z.shape[-1] > 1)]
            part = _on_device(Site._make([*(x[..., members[lanes]] for x in site[:3]), *site[3:]]))
            calls = [
                _at_points(
                    static,
                    Population(*(x[d] for x in given)),
                    own[d[:, None] * (len(z) > 1), p],
                    block,
                    part,
                    arrays,
                )
                for d, p in zip(draw, point, strict=True)
            ]
            results.append([np.concatenate(x)[: count * runs] for x in zip(*calls, strict=True)])
        log_density, quantity = (
            np.concatenate(x, -1).reshape(count, runs * width, *x[0].shape[2:-1], len(x) * size)[
                :, :points, ..., : len(members)
            ]
            for x in zip(*results, strict=True)
        )
        return np.where(np.isnan(log_density), -np.inf, log_density), quantity

    def _typical(self, z: np.ndarray, members: np.ndarray, site: Site | None = None) -> np.ndarray:
        return self.evaluate(self.draws.given(np.array([-1])), z[None], members, site, True)[0][0]  # type: ignore[no-any-return]

    def _expand(self, site: Normal) -> Expansion:
        z = stencil(self.form.effects).points[..., None]
        return from_values(self._typical(z, self.everyone, self._site(site)), self.form.effects)

    def _cross_terms(self) -> np.ndarray:
        scalars, (z, log_weights) = self.form.scalars, sigma_points(self.form.effects)
        steps = 1e-5 * np.array([p.scale for p in self.draws.frozen.parameters[:scalars]])
        given = self.draws.given(np.full(scalars + 1, -1))
        given.values[1:, :scalars] += np.diag(steps)
        values = self.evaluate(given, z[None, ..., None], self.everyone, density_alone=True)[0]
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
        return explored(self.exact, self.approximation, self._expand, self._typical)[0]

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

    def _rule(self, level: Points | int, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(level, int):
            return self.mixture.members(members).rule(level, self.variants[members])
        if self._modes is not None:
            return self._modes.members(members).on_each(level)
        return level.points[..., None], (level.log_weights + 0.5 * (level.points**2).sum(1))[
            :, None
        ]

    def _integrate(
        self, draws: Draws, level: Points | int, positions: np.ndarray, members: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log integral [draw, 1, member], and the quantity's mean [draw, quantity, member]."""

        def at(
            own: np.ndarray, rule: tuple[np.ndarray, ...], some: np.ndarray
        ) -> tuple[Array, Array]:
            terms, quantity = self.evaluate(draws.given(some), rule[0][None], own)
            terms = np.maximum(terms + rule[1], -1e300)
            largest = terms.max(1, keepdims=True)
            weights = np.exp(terms - largest)
            total = weights.sum(1, keepdims=True)
            if not np.isfinite(quantity.sum()):
                quantity = np.where(weights[:, :, None] > 0, quantity, 0)
            return largest + np.log(total), np.einsum("dpn,dpkn->dkn", weights / total, quantity)

        columns = []
        for own in np.split(members, range(self.lanes, len(members), self.lanes)):
            rule = self._rule(level, own)
            at_once = 32 * max(1, _NUMBERS_AT_ONCE // (256 * len(rule[0]) * len(own)))
            each: Callable[..., Any] = map
            if self.lanes == 1:  # many subjects have the threads already, by groups
                each, at_once = in_threads, min(at_once, 512)
            parts = np.split(positions, range(at_once, len(positions), at_once))
            rows = each(partial(at, own, rule), parts)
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

        levels, finest = self.levels, self.levels[len(self.levels) > 2 :]
        if self.is_costly and self.form.effects:  # its value at the mean is cheap at every draw
            levels = [Points(np.zeros((1, self.form.effects)), np.zeros(1)), *levels]
        found = at_every_draw(
            self.draws,
            evaluate,
            levels,
            len(self.everyone),
            tolerance,
            natural,
            finest,
            self.is_costly,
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
        terms, quantity = self.evaluate(own.given(np.arange(len(own))), z[order], self.everyone)
        terms = terms + log_weights[order] - self.log_integral(np.inf, own).draws
        weights = normalised(terms.reshape(order.size, -1))
        quantity = quantity.reshape(order.size, *quantity.shape[2:])
        return weights, np.where(weights[:, None] > 0, quantity, 0)


def _on_device(arrays: T) -> T:
    with jax.enable_x64(True):
        return jax.device_put(arrays)  # type: ignore[no-any-return]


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
    return zip(groups, in_threads(work, groups if n else []), strict=False)
