"""From a question to its tables, by the functions that `predict` and its relatives use."""

import json
import warnings
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from jointfit.data.guards.run import NAMES
from jointfit.data.history import History, known_at, read_history
from jointfit.data.paths import past_of, with_past
from jointfit.data.plan import with_plain_visits
from jointfit.data.study import Rows
from jointfit.errors import ConvergenceWarning, InputError
from jointfit.latent.draws import Draws
from jointfit.likelihood.forward import COUNTS, RISKS, STATES
from jointfit.posterior.estimates import Estimates
from jointfit.predict.forecasts import forecast_table
from jointfit.predict.observed import measurements
from jointfit.predict.patients import risk_table
from jointfit.predict.setup import frozen_for
from jointfit.predict.unlikely import require_likely
from jointfit.predict.waiting import waiting_table
from jointfit.serve.cells import NUMBER, Cells, Patient, Slip, SlipsError, read_patient
from jointfit.serve.form import OTHER, Form
from jointfit.serve.requests import MOST_IN_DETAIL
from jointfit.spec.tables import DAYS_IN

_LANDMARK = "(landmark)"
_CURVE, _FORECAST = np.arange(1, 13)[:, None] / 12, np.linspace(1e-3, 1, 24)[:, None]
_FEWER = 400  # draws, for the parts that need a risk at many times
_CHANGES = 8  # the last visits, at which the risk is given again


class Calculator:
    def __init__(self, found: Estimates) -> None:
        self.found, self.frozen, self.form = found, found.frozen, Form(found.frozen)
        # The cells have been read already, so the tables hold plain times and no codes.
        self.plain = replace(with_plain_visits(found.frozen.spec, {}), dates={}, missing={})
        self.draws = Draws(found.frozen, found.pooled)
        self.fewer = self.draws.matched(_FEWER)

    def _history(self, patients: list[Patient], confirmed: bool) -> History:
        """Each patient's id is their position, from 1."""
        spec, form = self.plain, self.form
        subjects = pd.DataFrame(
            [
                {spec.roster_id: k, **p.covariates, _LANDMARK: p.landmark}
                for k, p in enumerate(patients, 1)
            ]
        )
        rows = [{spec.id: k, **visit} for k, p in enumerate(patients, 1) for visit in p.visits]
        visits = {
            name: pd.DataFrame(
                rows, columns=[spec.id, *(f.name for f in form.visits if f.marker in ("", name))]
            ).rename(columns={f.name: f.column for f in form.visits})
            for name in spec.markers
        }
        others = [
            f"unlike_study: {f.column}" for f in form.covariates + form.visits if OTHER in f.levels
        ]
        tables = visits if rows else None, subjects
        history = read_history(
            spec, *tables, _LANDMARK, self.frozen.constants, NAMES if confirmed else others, False
        )
        study = history.study
        require_likely(self.found, study, NAMES if confirmed else ())
        if study.past:
            own = [
                (j, *event)
                for j, k in enumerate(study.ids)
                for event in patients[int(k) - 1].events
            ]
            subject, time, hazard = np.reshape(own, (-1, 3)).T
            events = Rows(subject.astype(int), time, {"hazard": hazard.astype(int)})
            study = known_at(
                with_past(spec, study, past_of(study)._replace(events=events)), study.records.exit
            )
        # Here, to list no event is to say that there was none.
        notes = [
            "; ".join(n for n in note.split("; ") if "is not given" not in n)
            for note in history.notes
        ]
        return history._replace(study=study, notes=np.array(notes, object))

    def _horizons(self, question: dict[str, Any], start: np.ndarray) -> np.ndarray:
        if question["horizon"] and question["ahead"]:
            raise SlipsError([Slip(("ahead",), "Give either 'horizon' or 'ahead'.")])
        key = "horizon" if question["horizon"] else "ahead"
        given = question[key] or self.form.aheads
        cells = Cells(self.form, {(key, k): (NUMBER, cell) for k, cell in enumerate(given)}, True)
        cells.require_none()
        horizons = np.array(list(cells.values.values()))[:, None] + start * (key == "ahead")
        for place, own in zip(list(cells.values), horizons, strict=True):
            if (own <= start).any():
                cells.refuse(place, "This must be after the time of the prediction.")
            elif own.max() > self.frozen.end:
                left = self.frozen.end - start.max()
                cells.refuse(
                    place,
                    f"The study followed nobody past {self.frozen.end:.4g}"
                    + (f", which is {left:.3g} ahead." if left > 0 else "."),
                )
        cells.require_none()
        return horizons

    def _changes(self, draws: Draws, history: History, ahead: float, level: float) -> pd.DataFrame:
        """The risk over the same stretch, as it stood at each of the last visits."""
        study, own = history.study, []
        for k, (entry, landmark, *_) in enumerate(zip(*study.records, strict=True)):
            seen = np.concatenate(
                [
                    [landmark],
                    *(m.visits.time[m.visits.subject == k] for m in study.markers.values()),
                ]
            )
            own += [(k, time) for time in np.unique(seen[seen >= entry])[-_CHANGES:]]
        who, times = map(np.array, zip(*own, strict=True))
        earlier = History(known_at(study.of(who), times), history.cause[who], history.notes[who])
        return risk_table(draws, earlier, times[None] + ahead, level, False, RISKS)

    def _tables(self, question: dict[str, Any], history: History) -> dict[str, pd.DataFrame]:
        study, level, end = history.study, question["level"], self.frozen.end
        frozen, start = frozen_for(self.frozen, study), study.records.exit
        draws = self.draws if frozen is self.frozen else Draws(frozen, self.found.pooled)
        fewer = self.fewer if frozen is self.frozen else draws.matched(_FEWER)
        horizons = self._horizons(question, start)
        first = min(
            [start.min(), *(m.visits.time.min(initial=end) for m in study.markers.values())]
        )

        def ahead(wanted: str, own: Draws = draws, times: np.ndarray = horizons) -> pd.DataFrame:
            return risk_table(own, history, times, level, False, wanted)

        makers: dict[str, Callable[[], pd.DataFrame]] = {
            "risks": lambda: ahead(RISKS),
            "states": lambda: ahead(STATES),
            "counts": lambda: ahead(COUNTS),
            "curve": lambda: ahead(RISKS, fewer, start + (horizons.max(0) - start) * _CURVE),
            "changes": lambda: self._changes(fewer, history, (horizons - start).min(), level),
            "times": lambda: waiting_table(
                fewer, history, np.array([question["risk"]]), end + 0 * start, level
            ),
            "forecast": lambda: forecast_table(
                draws, history, first + (horizons.max(0) - first) * _FORECAST, level
            ),
        }
        tables = {}
        for part in dict.fromkeys(question["parts"]):
            frozen.spec.require("markers" if part == "forecast" else "events", f"'{part}'")
            tables[part] = makers[part]()
        if "forecast" in tables:
            tables["measurements"] = measurements(frozen, study)
        return tables

    def answer(self, question: dict[str, Any]) -> dict[str, Any]:
        given, patients = question["patients"], []
        slips: list[Slip] = []
        if len(given) > MOST_IN_DETAIL and set(question["parts"]) - {"risks"}:
            raise InputError(
                f"For more than {MOST_IN_DETAIL} patients at once, ask for 'risks' alone."
            )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for k, own in enumerate(given):
                try:
                    patients.append(
                        read_patient(self.form, own, ("patients", k), question["confirmed"])
                    )
                except SlipsError as error:
                    slips += error.slips
            if slips:
                raise SlipsError(slips)
            tables = self._tables(question, self._history(patients, question["confirmed"]))
        answer: dict[str, Any] = {"converged": not self.found.problems}
        answer["warnings"] = list(
            {str(w.message): 0 for w in caught if w.category is ConvergenceWarning}
        )
        names = np.array(
            [k if own["id"] is None else own["id"] for k, own in enumerate(given, 1)], object
        )
        for part, table in tables.items():
            position = table["id"].astype(int).to_numpy() - 1
            table = self._with_dates(table, [patients[k].start for k in position])
            table = table.assign(id=names[position]).iloc[np.argsort(position, kind="stable")]
            answer[part] = json.loads(table.to_json(orient="records", double_precision=12))
        return answer

    def _with_dates(self, table: pd.DataFrame, starts: list[Any]) -> pd.DataFrame:
        if not self.frozen.spec.dated:
            return table
        days = DAYS_IN[self.frozen.spec.dates["unit"]]

        def date(start: pd.Timestamp, time: float) -> str | None:
            return str(start.date() + timedelta(round(time * days))) if np.isfinite(time) else None

        columns = [name for name in ("landmark", "horizon", "time") if name in table]
        return table.assign(
            **{f"{name}_date": list(map(date, starts, table[name])) for name in columns}
        )
