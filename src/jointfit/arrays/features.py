"""What the likelihood needs to know about some subjects, at some times."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jointfit.catalog.associations import FUNCTIONALS, RANDOM
from jointfit.catalog.backend import Array
from jointfit.data.centres import centre_numbers
from jointfit.data.paths import ZERO, capped, clock_path
from jointfit.data.study import Covariates, Rows, Study
from jointfit.spec.expression import Association, reads_marker
from jointfit.spec.predictor import MAIN
from jointfit.structure.form import Key
from jointfit.structure.model import FrozenModel
from jointfit.terms.coding import Coding, Piece, Product, product_text, require_finite
from jointfit.terms.timeline import Breaks, Timeline


class SubjectFeatures(NamedTuple):
    own: dict[Key, Array]  # [column that has one, subject]
    strata: dict[str, Array]  # [stratum, subject or 1]
    smooths: dict[str, tuple[tuple[Array, Array], ...]]  # the knots and the mixing of each
    centre: Array  # each one's position, or None


Parts = dict[str, tuple[Array, ...]]
"""The parts of some of a submodel's predictors, by name. Each is [node or 1, row or 1]."""


class TimeFeatures(NamedTuple):
    readings: dict[Association, Parts]
    leaves: tuple[Array, ...]
    hazards: dict[str, Parts]
    baselines: dict[str, Array]


class Features:
    """In every method, `subject` is [row] and `t` is [node, row or 1]."""

    def __init__(self, frozen: FrozenModel, study: Study) -> None:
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
        """A linear map of a linear predictor is that map of each of its parts."""
        marker, functional = self.frozen.marker(association.marker), FUNCTIONALS[association.kind]
        line, found = self.lines[marker.name], {}
        t = np.maximum(t - association.lag, line.origin) if association.lag else t
        whole = functional.on_response_scale and marker.family.own_mean
        for name in marker.predictors if whole else [MAIN]:
            products = [part.timed for part in marker.predictors[name].parts]
            if functional.derivative > 0:
                values = line.derivatives(products, subject, t, functional.derivative)
            elif functional.derivative < 0:
                start = np.maximum(t - association.window, line.origin)
                values = line.areas(products, subject, start, t, functional.averaged)
            else:
                values = line.values(products, subject, t)
            found[name] = self._checked(values, products, subject)
        return found

    @cached_property
    def breaks(self) -> Breaks:
        """Where any hazard has a kink or a jump."""
        frozen = self.frozen
        parts = [self.plain_line.breaks(frozen.form.leaves, 1)]
        for a in {a for own in frozen.associations.values() for a in own if a.kind != RANDOM}:
            factors = frozen.marker(a.marker).spec.trajectory_factors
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
