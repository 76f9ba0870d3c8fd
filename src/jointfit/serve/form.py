"""What a model needs to be told about a patient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jointfit.catalog.splines import rounded
from jointfit.display.labels import Labels
from jointfit.posterior.estimates import Estimates
from jointfit.spec.expression import columns_in, compared_texts
from jointfit.spec.syntax import Node
from jointfit.structure.model import FrozenModel
from jointfit.terms.coding import argument

OTHER = "(any other)"


class Field(NamedTuple):
    name: str  # in a request
    column: str
    label: str
    kind: str  # number, level or date
    levels: list[str]
    plausible: list[float] | None
    marker: str = ""  # whose response it is
    if_empty: str = ""  # what an empty cell means, where it may be one


def _levels(frozen: FrozenModel) -> Iterator[tuple[str, list[str]]]:
    """A later entry for a column takes the place of an earlier one."""
    spec = frozen.spec
    named = [
        (column, text) for root in spec.expressions for _, column, text in compared_texts(root)
    ]
    for column, _ in named:
        yield column, [*dict.fromkeys(text for own, text in named if own == column), OTHER]
    coded: list[tuple[Node, list[str]]] = [
        (m.spec.response, m.constants.levels) for m in frozen.markers
    ]
    coded += [
        (h.spec.strata[0], h.constants.strata) for h in frozen.hazards if len(h.spec.strata) == 1
    ]
    for part in frozen.submodels:
        for factor in (f for own in part.predictors.values() for f in own.spec.factors):
            coded.append(
                (argument(factor), part.coding.states.get(factor.key, {}).get("levels", []))
            )
    if spec.initial_column:
        coded.append((spec.initial_column, list(spec.states.names[: len(spec.states.transient)])))
    yield from ((node.value, levels) for node, levels in coded if node.kind == "name" and levels)
    if spec.centre:
        yield spec.centre, frozen.constants.centres


def _kept_as_text(frozen: FrozenModel) -> set[str]:
    """Columns that share their strata with others, whose levels are stored only in combination."""
    strata = (hazard.spec.strata for hazard in frozen.hazards if len(hazard.spec.strata) > 1)
    return {node.value for nodes in strata for node in nodes if node.kind == "name"}


class Form:
    def __init__(self, frozen: FrozenModel) -> None:
        spec, self.labels = frozen.spec, Labels(frozen.spec)
        self.frozen, self._levels = frozen, dict(_levels(frozen))
        responses = [(c, name) for name, m in spec.markers.items() for c in columns_in(m.response)]
        of_markers = [
            c for m in spec.markers.values() for f in m.visit_factors for c in columns_in(f)
        ]
        steady = [c for e in spec.events.values() for f in e.factors for c in columns_in(f)]
        for name in spec.markers:
            read = (c for factor in spec.trajectory_factors(name) for c in columns_in(factor))
            steady += [column for column in read if column not in frozen.constants.changing[name]]
        steady += columns_in(spec.initial_column) if spec.initial_column else []
        if spec.surv.entry and (spec.has_history or not spec.states.is_real.all()):
            steady += columns_in(spec.surv.entry)
        steady += [spec.centre] if spec.centre else []
        steady += [spec.dates["origin"]] if spec.dated else []
        skipped = {spec.time, *spec.from_history}
        self.covariates = [self._field(c) for c in dict.fromkeys(steady) if c not in skipped]
        changing = {c for name in spec.markers for c in frozen.constants.changing[name]}
        skipped |= {*(set(steady) - changing), *(column for column, _ in responses)}
        self.time = self._field(spec.time)._replace(plausible=None)
        self.visits = [self.time] * bool(spec.markers)
        for column, marker in responses:
            own = self._field(column, marker)._replace(if_empty="not measured")
            if sum(column == other for other, _ in responses) > 1:
                own = own._replace(
                    name=f"{column} of {marker}", label=f"{own.label} of {self.labels(marker)}"
                )
            self.visits.append(own)
        self.visits += [self._field(c) for c in dict.fromkeys(of_markers) if c not in skipped]
        ends = zip(spec.events, spec.states.is_terminal, strict=True)
        self.events = [name for name, is_terminal in ends if not is_terminal]

    def _field(self, column: str, marker: str = "") -> Field:
        spec, ranges = self.frozen.spec, self.frozen.constants.profile["ranges"]
        plausible = ranges.get(f"{column} of {marker}" if marker else column)
        levels = self._levels.get(column, ["0", "1"] if plausible == [0, 1] else [])
        kind = (
            "level"
            if levels or (column in _kept_as_text(self.frozen) and not plausible)
            else "number"
        )
        if spec.dated and column in (spec.dates["origin"], *spec.date_columns):
            kind = "date"
        if_empty = "it has not happened" if column in spec.change_times else ""
        if column == spec.centre:
            if_empty = "a new one"
        elif spec.surv.entry and [column] == columns_in(spec.surv.entry) and not self.frozen.origin:
            if_empty = "followed from the start"
        return Field(
            column,
            column,
            self.labels(column),
            kind,
            levels,
            plausible if kind == "number" else None,
            marker,
            if_empty,
        )

    @property
    def aheads(self) -> list[float]:
        """Round distances that suit the study's length."""
        length = self.frozen.end - self.frozen.origin
        steps = np.outer(10.0 ** np.arange(-6, 7), [1, 2, 5]).ravel()
        return steps[steps <= 0.4 * length][-3:].tolist()

    def described(self, found: Estimates, title: str) -> dict[str, Any]:
        """For the page."""
        frozen, spec, labels = self.frozen, self.frozen.spec, self.labels
        facts = [f"{found.record['subjects']:,} subjects"] if "subjects" in found.record else []
        facts += [f"{labels(h.name)}: {sum(h.constants.events):,} events" for h in frozen.hazards]
        facts.append(f"followed up to {labels.time(float(rounded(frozen.end, frozen.end)))}")
        return {
            "study": spec.labels.get("study", title),
            "facts": facts,
            "problems": found.problems,
            "clock": labels.clock,
            "unit": labels.unit,
            "time": self.time._asdict(),
            "covariates": [field._asdict() for field in self.covariates],
            "visits": [field._asdict() for field in self.visits],
            "past_events": self.events,
            "labels": {name: labels(name) for name in (*spec.events, *spec.states.names)},
            "markers": {name: labels.marker(name) for name in spec.markers},
            "has_risks": bool(spec.events),
            "has_states": any(event.transition for event in spec.events.values()),
            "recurrent": [name for name, event in spec.events.items() if event.recurrent],
            "ahead": self.aheads,
        }
