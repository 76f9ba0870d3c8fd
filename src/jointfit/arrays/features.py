"""What the likelihood needs to know about some subjects, at some times."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jointfit.catalog.associations import FUNCTIONALS, PARAMETER, RANDOM
from jointfit.catalog.backend import Array
from jointfit.data.centres import centre_numbers
from jointfit.data.paths import ZERO, capped, clock_path
from jointfit.data.study import Covariates, Rows, Study
from jointfit.spec.expression import Association, reads_marker
from jointfit.spec.nonlinear import LEAF, RATE
from jointfit.spec.predictor import MAIN
from jointfit.spec.user_functions import require_same_functions
from jointfit.structure.form import Key
from jointfit.structure.model import FrozenModel
from jointfit.terms.coding import Coding, Piece, Product, product_text, require_finite
from jointfit.terms.timeline import Breaks, Timeline

WEIGHTS = f"{LEAF}weights"
# Where the panels of an area end. A linear one is summed once, so it can afford to follow log(t).
_SHARES = (0, 0.04, 0.2, 0.45, 0.72, 1)
_GRADED_SHARES = (0, *(0.25 ** np.arange(8, 0, -1)), 0.5, 0.75, 1)


class SubjectFeatures(NamedTuple):
    own: dict[Key, Array]  # [column that has one, subject]
    strata: dict[str, Array]  # [stratum, subject or 1]
    smooths: dict[str, tuple[tuple[Array, Array], ...]]  # the knots and the mixing of each
    centre: Array  # each one's position, or None


Parts = dict[str, tuple[Array, ...]]
"""The parts of some of a submodel's predictors, by name, and any leaves of its trajectory. Each is
[node or 1, row or 1]."""


class TimeFeatures(NamedTuple):
    readings: dict[Association, Parts]
    leaves: tuple[Array, ...]
    hazards: dict[str, Parts]
    baselines: dict[str, Array]


class Features:
    """In every method, `subject` is [row] and `t` is [node, row or 1]."""

    def __init__(self, frozen: FrozenModel, study: Study) -> None:
        require_same_functions(frozen.spec, frozen.constants.function_values)
        self.frozen, self.study = frozen, (study := capped(study, frozen.constants.highest_counts))
        self.lines = {
            m.name: self._line(m.coding, study.markers[m.name].covariates) for m in frozen.markers
        }
        self.lines |= {h.name: self._line(h.coding, study.covariates) for h in frozen.hazards}
        self.plain_line = self._line(Coding({}, frozen.spec.functions), study.covariates)

    def _line(self, coding: Coding, covariates: Covariates) -> Timeline:
        frozen = self.frozen
        return Timeline(
            coding, covariates, frozen.spec.time, frozen.origin, frozen.end, len(self.study)
        )

    def _checked(
        self, values: Iterable[np.ndarray], products: Sequence[Product], subject: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        values = tuple(values)
        if not all(np.isfinite(v).all() for v in values):
            require_finite(values, map(product_text, products), self.study.ids[subject])
        return values

    def of(self, subject: np.ndarray) -> SubjectFeatures:
        own = {}
        for predictor in self.frozen.predictors:
            line, products = self.lines[predictor.submodel], list(filter(None, predictor.own))
            own[predictor.key] = line.own_values(products, subject)
            self._checked(own[predictor.key], products, subject)
        hazards = self.frozen.hazards
        return SubjectFeatures(
            own,
            {
                h.name: h.stratum(lambda name: self.study.covariates.at(name, subject))
                for h in hazards
            },
            {
                h.name: tuple(
                    (np.array(s["knots"]), np.array(s["mixing"]))
                    for s in h.constants.smooths.values()
                )
                for h in hazards
            },
            self.centres[subject] if self.frozen.form.centres else None,
        )

    @cached_property
    def centres(self) -> np.ndarray:
        """Each subject's position among them."""
        numbers = centre_numbers(self.frozen.spec, self.study, self.frozen.constants.centres)
        assert (numbers >= 0).all()
        return numbers.astype(np.int32)

    @cached_property
    def _clocks(self) -> dict[str, Rows]:
        spec, origin = self.frozen.spec, self.frozen.origin
        resetting = (name for name, event in spec.events.items() if event.resets)
        return {name: clock_path(spec, self.study, name, origin) for name in resetting}

    def zero(self, hazard: str, subject: np.ndarray, t: np.ndarray) -> np.ndarray:
        """When the clock that its baseline reads stood at 0."""
        if hazard not in self._clocks:
            return np.zeros((1, 1))
        return self._clocks[hazard].at(ZERO, subject[None], t)

    def at(
        self,
        subject: np.ndarray,
        t: np.ndarray,
        hazards: Iterable[str],
        readings: Iterable[Association] = (),
    ) -> TimeFeatures:
        """For these hazards, and for any further readings of trajectories."""
        frozen, own = self.frozen, [h for h in self.frozen.hazards if h.name in hazards]
        wanted = dict.fromkeys([*(a for h in own for a in frozen.associations[h.name]), *readings])

        def data(line: Timeline, products: Sequence[Product]) -> tuple[np.ndarray, ...]:
            return self._checked(line.values(products, subject, t), products, subject)

        return TimeFeatures(
            {a: {} if a.kind == RANDOM else self._reading(a, subject, t) for a in wanted},
            data(self.plain_line, [(Piece(leaf, 0),) for leaf in frozen.form.leaves if own]),
            {
                h.name: {
                    name: data(self.lines[h.name], [part.timed for part in predictor.parts])
                    for name, predictor in h.predictors.items()
                }
                for h in own
            },
            {
                h.name: h.baseline.basis(h.constants.baseline, t - self.zero(h.name, subject, t))
                for h in own
            },
        )

    def _reading(self, association: Association, subject: np.ndarray, t: np.ndarray) -> Parts:
        """A linear map of a linear predictor is that map of each of its parts. A nonlinear m(t)
        has its own derivatives, and is integrated over points along one more axis."""
        functional, line = FUNCTIONALS[association.kind], self.lines[association.marker]
        t = np.maximum(t - association.lag, line.origin) if association.lag else t
        if association.kind == PARAMETER:
            parts = self.frozen.submodel(association.marker).predictors[association.effect].parts
            products = [part.timed for part in parts]
            values = line.values(products, subject, t)
            return {association.effect: self._checked(values, products, subject)}
        marker, order = self.frozen.marker(association.marker), max(functional.derivative, 0)
        whole = functional.on_response_scale and marker.family.own_mean
        wanted = marker.products(marker.predictors if whole else marker.spec.of_trajectory, order)
        start = np.maximum(t - association.window, line.origin)
        if functional.derivative < 0 and (marker.curves or np.isfinite(association.half_life)):
            return self._at_points(association, wanted, subject, start, t)
        found = {}
        for name, products in wanted.items():
            if marker.curves or not functional.derivative:
                values = line.values(products, subject, t)
                for k in range(1, 1 + order * (name in marker.predictors)):
                    rates = line.derivatives(products, subject, t, k)
                    found[name + k * RATE] = self._checked(rates, products, subject)
            elif order:
                values = line.derivatives(products, subject, t, order)
            else:
                values = line.areas(products, subject, start, t, functional.averaged)
            found[name] = self._checked(values, products, subject)
        return found

    def _at_points(
        self,
        association: Association,
        wanted: dict[str, list[Product]],
        subject: np.ndarray,
        start: np.ndarray,
        t: np.ndarray,
    ) -> Parts:
        name, found = association.marker, {}
        is_linear, line = not self.frozen.marker(name).curves, self.lines[name]
        factors = [piece.factor for own in wanted.values() for product in own for piece in product]
        shares = _GRADED_SHARES if is_linear else _SHARES
        times, weights = line.points(factors, subject, start, t, association.half_life, shares)
        if FUNCTIONALS[association.kind].averaged:  # over no time at all, it is the value
            weights = np.where(weights.any(0), weights, 1.0)
            weights = weights / weights.sum(0)
        for key, products in wanted.items():
            flat = line.values(products, subject, times.reshape(-1, times.shape[-1]))
            found[key] = tuple(
                v.reshape(*times.shape[:2], -1) if len(v) > 1 else v
                for v in self._checked(flat, products, subject)
            )
        if is_linear:
            return {MAIN: tuple((weights * v).sum(0) for v in found[MAIN])}
        return found | {WEIGHTS: (weights,)}

    @cached_property
    def breaks(self) -> Breaks:
        """Where any hazard has a kink or a jump."""
        frozen = self.frozen
        parts = [self.plain_line.breaks(frozen.form.leaves, 1)]
        read = {a for name in frozen.spec.markers for a in frozen.spec.readings_of(name)}
        for a in (a for a in read if a.kind != RANDOM):
            factors = frozen.spec.trajectory_factors(a.marker)
            kinks = self.lines[a.marker].breaks(factors, 1 + FUNCTIONALS[a.kind].derivative)
            own = Breaks.union([Breaks(np.array([frozen.origin])), kinks])
            parts += [own.later(delay) for delay in (a.lag, a.lag + a.window) if np.isfinite(delay)]
        for hazard in frozen.hazards:
            plain = [factor for factor in hazard.spec.factors if not reads_marker(factor)]
            parts.append(self.lines[hazard.name].breaks(plain, 1))
            knots = np.array(hazard.baseline.jumps(hazard.constants.baseline))
            if (clock := self._clocks.get(hazard.name)) is None:
                parts.append(Breaks(knots))
                continue
            times = clock.columns[ZERO][:, None] + knots
            row, knot = np.nonzero(times < clock.ends(np.full(len(self.study), np.inf))[:, None])
            parts.append(Breaks(subject=clock.subject[row], time=times[row, knot]))
        found = Breaks.union(parts)
        return found._replace(shared=np.unique(found.shared[found.shared > frozen.origin]))
