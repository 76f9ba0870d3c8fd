"""What a fit says of the trial that it came from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jointfit.api.patients import FEW, Times
from jointfit.api.predictor import Predictor
from jointfit.api.results import Dropout
from jointfit.data.calendar import Calendar, marked
from jointfit.data.history import known_at
from jointfit.data.study import NO_EVENT, Study
from jointfit.data.subject_columns import subject_groups
from jointfit.data.table import TableLike
from jointfit.display.labels import Labels
from jointfit.errors import InputError, listing, require_choice
from jointfit.posterior.posterior import Posterior
from jointfit.predict.scenarios import Scenarios
from jointfit.simulate.results import stream
from jointfit.spec.keywords import is_number


class Trials(Predictor):
    def __init__(self, posterior: Posterior) -> None:
        super().__init__(posterior)
        self._posterior = posterior

    def _shown(self) -> Posterior:
        self._warn()
        return self._posterior

    def _population(
        self, over: TableLike | None, scenarios: Scenarios, confirmed: Sequence[str]
    ) -> Study:
        if over is not None:
            return super()._population(over, scenarios, confirmed)
        # How a covariate went on after entry depends on the outcome.
        return known_at(self._posterior.study, self._posterior.study.records.entry)

    def forecast_events(
        self,
        horizon: Any = None,
        target: int | Sequence[int] | None = None,
        *,
        event: str | None = None,
        by: str | None = None,
        subjects: TableLike | None = None,
        entered: str | None = None,
        lost: str | None = None,
        dropout: float | None = None,
        follow_up: float | None = None,
        accrue: int = 0,
        rate: float | None = None,
        level: float = 0.95,
        seed: int = 0,
        keep_draws: bool = False,
    ) -> pd.DataFrame:
        """The number of events by a time, or the time of a number, with predictive intervals.

        Each censored subject goes on from their own history. Counts include those observed.

        Example:
            `fit.forecast_events(target=250, entered="month_entered", subjects=subjects)`

        Args:
            horizon: Times on the trial's calendar, or dates in a model with dates.
            target: Numbers of events.
            event: One event or absorbing state. The default is each event.
            by: A column, such as the arm, whose groups are also counted apart.
            subjects: The subjects table, for their dates or for a column that the model lacks.
            entered: A column with the time of each entry, on the calendar. Without it or dates,
                the calendar is the study's clock.
            lost: An expression that marks the subjects who are followed no more. It is needed
                if some were censored long before the latest date; "0" says that none is lost.
            dropout: The rate of further loss. The default is that of the `lost` so far.
            follow_up: The longest that anyone is followed.
            accrue: How many more subjects will enter.
            rate: How many enter in a unit of time. The default is the rate so far.
        """
        from jointfit.assess.validation.landmarks import outcomes_of
        from jointfit.predict.setup import as_times
        from jointfit.simulate.simulation import require_rate
        from jointfit.trial.progress import Trial, forecast_table

        posterior, spec = self._shown(), self.model
        spec.require("events", "A forecast of events")
        if horizon is None and target is None:
            raise InputError("Give a 'horizon', a 'target' or both.")
        targets = np.empty(0) if target is None else as_times(target, "target")
        if (
            (targets < 1).any()
            or (targets % 1).any()
            or not isinstance(accrue, int)
            or not 0 <= accrue <= 10**6
        ):
            raise InputError("'target' and 'accrue' are whole numbers, the latter up to a million.")
        require_rate("dropout", dropout or 0)
        if not all(x is None or (is_number(x) and x > 0) for x in (rate, follow_up)):
            raise InputError("'rate' and 'follow_up' must be above 0.")
        calendar = Calendar.of(spec, posterior.study, entered, subjects)
        if accrue and not calendar.is_staggered:
            raise InputError("Further accrual needs to know when subjects entered: give 'entered'.")
        gone = marked(spec, posterior.study, lost or "0", subjects) & (
            posterior.study.records.cause == NO_EVENT
        )
        trial = Trial(posterior, calendar.offsets, gone, dropout, follow_up or np.inf, accrue, rate)
        if lost is None and calendar.is_staggered:
            trial.require_up_to_date()
        table = forecast_table(
            trial,
            outcomes_of(posterior.frozen, event),
            subject_groups(spec, posterior.study, by, subjects),
            np.empty(0) if horizon is None else as_times(calendar.times(horizon), "horizon"),
            targets.astype(int),
            None if keep_draws else level,
            stream(seed),
        )
        return calendar.with_dates(table)

    def dropout(
        self,
        of: str,
        time: float,
        delta: Times | None = None,
        *,
        marker: str | None = None,
        values: Sequence[Any] | None = None,
        left: str | None = None,
        arms: str = "compared",
        subjects: TableLike | None = None,
        level: float = 0.95,
        seed: int = 0,
        keep_draws: bool = False,
    ) -> Dropout:
        """The arms' difference in a marker at a visit, if those who left differ from it by delta.

        At delta = 0 it is the model's own, had nobody left. Otherwise an arm's mean moves by delta
        times the share who had left, which comes from Kaplan-Meier with its uncertainty.

        Example:
            `fit.dropout("treated", time=2).tipping_point()`

        Args:
            of: The treatment's column, with `values` as in `effect`.
            time: The time of the visit.
            delta: On the scale of the formula's response. The default is up to 2 SDs each way.
            left: An expression that marks those who left, from the first visit that they missed.
                The default is those whose follow-up an event ended, or with no events, everyone
                who missed this visit and all later ones.
            arms: Whose leavers delta is added to: `compared`, `reference` or `both`.
        """
        from jointfit.predict.setup import as_times, require_followed
        from jointfit.trial.dropout import dropout_table
        from jointfit.trial.effect import Contrast

        frozen, study, spec = self._posterior.frozen, self._posterior.study, self.model
        spec.require("markers", "A marker's difference")
        require_choice("choice of arms", arms, ("compared", "reference", "both"))
        if marker is None and len(spec.markers) > 1:
            raise InputError(f"Say which marker: {listing(spec.markers)}.")
        require_choice("marker", name := marker or next(iter(spec.markers)), spec.markers)
        if not is_number(time):
            raise InputError("'time' is one number on the study's clock.")
        require_followed(frozen, np.array([time]))
        usual = frozen.marker(name).response_size * np.linspace(-2, 2, 21)
        people = self._population(None, {}, ())
        contrast = Contrast.of(frozen, people, of, values)
        table = dropout_table(
            self._draws(FEW, people),
            study,
            contrast,
            contrast.studies(frozen, people, ()),
            name,
            float(time),
            None if left is None else marked(spec, study, left, subjects),
            usual if delta is None else np.unique(as_times(delta, "delta")),
            (arms != "compared", arms != "reference"),
            None if keep_draws else level,
            stream(seed),
        )
        return Dropout(table, self.converged, Labels(spec))
