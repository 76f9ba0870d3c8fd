"""One patient's cells as values, with a message for each cell that has a slip."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jointfit.data.cleaning.dates import elapsed, read_dates
from jointfit.data.readers.decimals import decimal_marks, is_doubtful, typed_numbers
from jointfit.errors import InputError, listing
from jointfit.serve.form import Field, Form
from jointfit.spec.expression import columns_in, label, on_columns
from jointfit.spec.states import STAYS
from jointfit.spec.tables import DAYS_IN, ORDERS, date_order

Place = tuple[str | int, ...]
NUMBER = Field("", "", "", "number", [], None)


class Slip(NamedTuple):
    loc: Place  # of the cell, in the request
    msg: str
    type: str = "slip"  # or doubt, which `confirmed` lets pass


class SlipsError(InputError):
    def __init__(self, slips: Sequence[Slip]) -> None:
        self.slips = slips


class Patient(NamedTuple):
    covariates: dict[str, Any]
    visits: list[dict[str, Any]]
    events: list[tuple[float, int]]  # each time and hazard, in order
    landmark: float
    start: pd.Timestamp | None  # the date of their time 0


class Cells:
    """Values by their place in the request. A cell with a slip has none."""

    def __init__(self, form: Form, given: dict[Place, tuple[Field, Any]], confirmed: bool) -> None:
        self.form, self.given, self.confirmed = form, given, confirmed
        self.values: dict[Place, Any] = {}
        self.slips: list[Slip] = []
        self.start: pd.Timestamp | None = None
        self.texts = {
            place: "" if v is None else label(v).strip() for place, (_, v) in given.items()
        }
        for place, (field, _) in given.items():
            if self.texts[place] in ("", "NA") and self.texts[place] not in field.levels:
                self._empty(place, field)
                del self.texts[place]
        self._numbers()
        self._levels()
        self._dates()

    def refuse(self, place: Place, message: str, kind: str = "slip") -> None:
        self.slips.append(Slip(place, message, kind))
        self.values.pop(place, None)

    def _of_kind(self, kind: str) -> list[Place]:
        return [place for place in self.texts if self.given[place][0].kind == kind]

    def _empty(self, place: Place, field: Field) -> None:
        meanings = {"it has not happened": np.inf, "followed from the start": 0.0}
        if field.if_empty:
            self.values[place] = meanings.get(field.if_empty)
        else:
            self.refuse(place, "This is needed.")

    def _doubtful(self, typed: list[Place]) -> set[Place]:
        """A cell's own column says first what its mark means, and then the others. If none
        does, a point is a decimal one only where thousands would be implausible."""
        frozen, found = self.form.frozen, set()
        anywhere = decimal_marks(self.texts[p] for p in typed)
        for name in {self.given[p][0].name for p in typed}:
            own = [p for p in typed if self.given[p][0].name == name]
            marks, marker = decimal_marks(self.texts[p] for p in own), self.given[own[0]][0].marker
            is_count = bool(marker) and frozen.marker(marker).family.discrete
            if not is_count:
                marks = marks or anywhere
            for place in (p for p in own if is_doubtful(self.texts[p], marks)):
                if marks or is_count or self._could_be_thousands(place):
                    found.add(place)
        return found

    def _could_be_thousands(self, place: Place) -> bool:
        text, field, frozen = self.texts[place], self.given[place][0], self.form.frozen
        is_time = field.column == frozen.spec.time
        low, high = field.plausible or (-np.inf, 2 * frozen.end if is_time else np.inf)
        return "," in text or low <= float(text.replace(".", "").replace("−", "-")) <= high

    def _numbers(self) -> None:
        places = self._of_kind("number")
        doubtful = self._doubtful([p for p in places if isinstance(self.given[p][1], str)])
        for place, number in zip(
            places, typed_numbers([self.texts[p] for p in places]), strict=True
        ):
            self.values[place], field = number, self.given[place][0]
            low, high = field.plausible or (-np.inf, np.inf)
            marker = self.form.frozen.spec.markers.get(field.marker)
            if marker and {"<": "lower", ">": "upper"}.get(self.texts[place][0]) in marker.known:
                self.refuse(place, "For a result beyond the limit, write the limit itself.")
            elif number is None:
                self.refuse(place, "Write one number, such as 1250 or 1.25, with no unit.")
            elif place in doubtful:
                self.refuse(
                    place,
                    "This mark could be for decimals or thousands. Leave it out, as in 1250, or "
                    "add a 0, as in 1.2500.",
                )
            elif label(number) in map(label, self.form.frozen.spec.missing.get(field.column, ())):
                self._empty(place, field)
            elif not (low <= number <= high or self.confirmed):
                self.refuse(
                    place,
                    f"The study makes {low:g} to {high:g} plausible. Check the value and its unit.",
                    "doubt",
                )

    def _levels(self) -> None:
        for place in self._of_kind("level"):
            text, levels = self.texts[place], self.given[place][0].levels
            same = (
                [text]
                if text in levels or not levels
                else [v for v in levels if v.casefold() == text.casefold()]
            )
            if len(same) == 1:
                self.values[place] = same[0]
            else:
                empty = self.given[place][0].if_empty
                other = f", or leave it empty for {empty}" * bool(empty)
                self.refuse(place, f"Choose one of {listing(levels, 12)}{other}.")

    def _dates(self) -> None:
        """In the study's order of day and month. If it showed none, any date may settle it."""
        dates, places = self.form.frozen.spec.dates, self._of_kind("date")
        known = date_order(dates)

        def read(*own: Place, order: str | None = known) -> pd.Series:
            texts = pd.Series([self.texts[p] for p in own], dtype=object)
            return read_dates(texts, order, "")

        def could_be(place: Place) -> bool:
            for order in [known] if known else ORDERS:
                with suppress(InputError):
                    return bool(read(place, order=order).notna().all())
            return False

        try:
            found = read(*places) if places else None
        except InputError:
            found, before = None, len(self.slips)
            for place in (impossible := [p for p in places if not could_be(p)]):
                read_as = f", read {known} as in the study" if known else ""
                self.refuse(place, f"There is no such date{read_as}. Write one such as 2020-01-31.")
            for place in () if impossible else places:
                if not re.fullmatch(r"\d{4}-\d\d-\d\d", self.texts[place]):
                    self.refuse(place, "Write the date as year-month-day, such as 2020-01-31.")
            if len(self.slips) == before:
                self.refuse(places[0], "One of these dates is too far from today.")
        origin = [k for k, p in enumerate(places) if self.given[p][0].column == dates["origin"]]
        if found is not None and origin:
            self.start = found.iloc[origin[0]]
            times = elapsed(found, found.iloc[origin[:1] * len(found)], DAYS_IN[dates["unit"]])
            for place, time in zip(places, times, strict=True):
                self.values[place] = float(time)
                if np.isnan(time):
                    self.refuse(place, "Write a date, such as 2020-01-31.")

    def require_none(self) -> None:
        if self.slips:
            raise SlipsError(self.slips)


def read_patient(form: Form, given: dict[str, Any], at: Place, confirmed: bool) -> Patient:
    spec, origin = form.frozen.spec, form.frozen.origin
    places = {
        (*at, "covariates", f.name): (f, given["covariates"][f.name]) for f in form.covariates
    }
    filled = [
        k
        for k, visit in enumerate(given["visits"])
        if any(v not in (None, "") for v in visit.values())
    ]
    for k in filled:
        places |= {(*at, "visits", k, f.name): (f, given["visits"][k][f.name]) for f in form.visits}
    places |= {
        (*at, "events", k, "time"): (form.time, e["time"]) for k, e in enumerate(given["events"])
    }
    places[*at, "landmark"] = form.time._replace(if_empty="the last visit"), given["landmark"]
    cells = Cells(form, places, confirmed)
    _check_measurements(cells, at, len(given["visits"]))
    cells.require_none()
    values = cells.values
    covariates = {f.column: values[*at, "covariates", f.name] for f in form.covariates}
    visits = [{f.name: values[*at, "visits", k, f.name] for f in form.visits} for k in filled]
    # A visit that is only booked says nothing of how long the patient has been well.
    measured = [v for v in visits if any(v[f.name] is not None for f in form.visits if f.marker)]
    events = sorted((values[*at, "events", k, "time"], k) for k in range(len(given["events"])))
    entry = covariates.get(spec.surv.entry.value, origin) if spec.surv.entry else origin
    known = [
        origin,
        entry,
        *(visit[spec.time] for visit in measured),
        *(time for time, _ in events),
    ]
    landmark = max(known) if values[*at, "landmark"] is None else values[*at, "landmark"]
    if landmark < max(origin, entry):
        cells.refuse((*at, "landmark"), "This is before follow-up begins.")
    initial = (
        covariates.get(spec.initial_column.value) if spec.initial_column else spec.initial_state
    )
    names, hazards = (
        spec.states.names,
        [list(spec.events).index(e["event"]) for e in given["events"]],
    )
    state = names.index(initial) if initial in names else next(iter(spec.states.first), 0)
    for time, k in events:
        if time <= max(origin, entry) or not spec.states.acts_in(np.array([state]))[hazards[k], 0]:
            cells.refuse(
                (*at, "events", k, "time"),
                f"This cannot have happened then. It must be after follow-up began, and the state "
                f"was '{form.labels(names[state])}'.",
            )
        elif spec.states.targets[hazards[k]] != STAYS:
            state = spec.states.targets[hazards[k]]
    cells.require_none()
    return Patient(
        covariates, visits, [(time, hazards[k]) for time, k in events], landmark, cells.start
    )


def _check_measurements(cells: Cells, at: Place, count: int) -> None:
    spec = cells.form.frozen.spec
    for field in (f for f in cells.form.visits if f.marker and f.kind == "number"):
        marker = cells.form.frozen.marker(field.marker)
        if len(columns_in(marker.spec.response)) > 1 or "trials" in marker.spec.known:
            continue
        places = [
            p
            for k in range(count)
            if cells.values.get(p := (*at, "visits", k, field.name)) is not None
        ]
        column = {field.column: np.array([cells.values[place] for place in places], float)}
        y = on_columns(marker.spec.response, column.__getitem__, spec.functions)
        with np.errstate(invalid="ignore"):
            inside = np.isfinite(y) & marker.family.in_support(y, {})
        for k in np.flatnonzero(~inside):
            cells.refuse(
                places[k],
                f"For the model, {marker.spec.response.text} takes {marker.family.support}.",
            )
