"""A fitted model that needs no subject's data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from jointfit.api.summaries import Summaries
from jointfit.data.history import History, read_history
from jointfit.data.sources import Visits
from jointfit.data.study import Study
from jointfit.data.table import TableLike
from jointfit.errors import InputError
from jointfit.posterior import estimates
from jointfit.posterior.estimates import Estimates
from jointfit.predict.scenarios import Scenarios, checked_scenarios, scenario_studies

if TYPE_CHECKING:  # these need JAX or matplotlib, which are imported on first use
    from jointfit.api.plots import Plots
    from jointfit.latent.draws import Draws

FEW = 16
Times = float | Sequence[float]


class Predictor(Summaries):
    """Draws of the population parameters: an exported model, or pooled fits. A `Fit` is one too.

    If it did not converge, every method that returns its numbers warns.
    """

    def __init__(self, found: Estimates) -> None:
        super().__init__(found)
        self._prepared: dict[int, Draws] = {}

    @property
    def plot(self) -> "Plots":
        """Pictures, as in `fit.plot.forest()`."""
        from jointfit.api.plots import Plots

        return Plots(self._shown(), self.predict, self.forecast)

    def _draws(self, few: int, study: Study) -> "Draws":
        from jointfit.latent.draws import Draws
        from jointfit.predict.setup import frozen_for

        self._warn()
        frozen = frozen_for(self._estimates.frozen, study)
        if frozen is not self._estimates.frozen:
            return Draws(frozen, self._estimates.pooled, few)
        if few not in self._prepared:
            self._prepared[few] = Draws(frozen, self._estimates.pooled, few)
        return self._prepared[few]

    def _history(
        self,
        visits: Visits | None,
        subjects: TableLike | None,
        landmark: float | str,
        times: Times | None,
        ahead: Times | None,
        what: str,
        extrapolate: bool,
        confirmed: Sequence[str],
    ) -> tuple[History, np.ndarray]:
        from jointfit.predict.setup import as_times, require_followed

        frozen = self._estimates.frozen
        if (times is None) == (ahead is None):
            raise InputError(
                f"Give either '{what}' (on the study's clock) or 'ahead' (from the landmark)."
            )
        history = read_history(self.model, visits, subjects, landmark, frozen.constants, confirmed)
        start, given = (
            history.study.records.exit,
            as_times(ahead, "ahead") if times is None else as_times(times, what),
        )
        grid = start * (ahead is not None) + given[:, None]
        if not extrapolate:
            alive = ~history.ended
            require_followed(
                frozen, np.maximum(grid.max(0), start)[alive], history.study.ids[alive]
            )
        return history, grid

    def predict(
        self,
        visits: Visits | None = None,
        subjects: TableLike | None = None,
        *,
        landmark: float | Literal["last"],
        horizon: Times | None = None,
        ahead: Times | None = None,
        level: float = 0.95,
        with_effects: bool = False,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """Each subject's risk of each event by each horizon, if event-free at the landmark.

        It is P(T ≤ horizon | T > landmark, measurements), over the subject's random effects. With
        transitions or recurrent events, T is the next such event, given the history so far.

        Example:
            `fit.predict(visits, subjects, landmark=2, horizon=[5, 8])`

        Args:
            visits: Their visits, or None if there are none. Later ones are ignored.
            subjects: Their covariates and past events, unless the visits carry them.
            landmark: The time of the prediction, or `"last"` for each subject's last visit.
            horizon: Times on the study's clock.
            ahead: Instead of `horizon`, distances from the landmark.
            with_effects: Whether the interval includes the spread of the random effects.
            extrapolate: Whether a horizon may be past the study's last follow-up.
            confirmed: Guards to let pass for these data, as in the model's own `confirmed`.
            draws: How many draws calibrate the integral. The interval is always of all of them.
        """
        from jointfit.predict.patients import risk_table

        self.model.require("events", "A prediction of risk")
        history, grid = self._history(
            visits, subjects, landmark, horizon, ahead, "horizon", extrapolate, confirmed
        )
        own = self._draws(draws, history.study)
        return risk_table(own, history, grid, level, with_effects, "risks")

    def state_probabilities(
        self,
        visits: Visits | None = None,
        subjects: TableLike | None = None,
        *,
        landmark: float | Literal["last"],
        horizon: Times | None = None,
        ahead: Times | None = None,
        level: float = 0.95,
        with_effects: bool = False,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """Each subject's chance of being in each state at each horizon, given their history.

        The arguments are `predict`'s.

        Example:
            `fit.state_probabilities(visits, subjects, landmark=0.5, horizon=[1, 2])`
        """
        from jointfit.predict.patients import risk_table

        self.model.require("events", "A prediction of states")
        history, grid = self._history(
            visits, subjects, landmark, horizon, ahead, "horizon", extrapolate, confirmed
        )
        own = self._draws(draws, history.study)
        return risk_table(own, history, grid, level, with_effects, "states")

    def expected_events(
        self,
        visits: Visits | None = None,
        subjects: TableLike | None = None,
        *,
        landmark: float | Literal["last"],
        horizon: Times | None = None,
        ahead: Times | None = None,
        level: float = 0.95,
        with_effects: bool = False,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """How many of each event a subject can expect from the landmark to each horizon.

        The arguments are `predict`'s.

        Example:
            `fit.expected_events(visits, subjects, landmark=0.5, horizon=[1, 2])`
        """
        from jointfit.predict.patients import risk_table

        self.model.require("events", "A prediction of counts")
        history, grid = self._history(
            visits, subjects, landmark, horizon, ahead, "horizon", extrapolate, confirmed
        )
        own = self._draws(draws, history.study)
        return risk_table(own, history, grid, level, with_effects, "counts")

    def forecast(
        self,
        visits: Visits | None,
        subjects: TableLike | None = None,
        *,
        landmark: float | Literal["last"],
        times: Times | None = None,
        ahead: Times | None = None,
        level: float = 0.95,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """Each marker's trajectory E[y(t) | b], given what `predict` is given.

        `mean`, `lower` and `upper` are on the formula's `scale`, such as log(bilirubin). `measured`
        is the median in the `column`'s own units. Intervals include the random effects.

        Example:
            `fit.forecast(visits, subjects, landmark=2, times=[3, 4, 5])`
        """
        from jointfit.predict.patients import forecast_table

        self.model.require("markers", "A forecast of markers")
        history, grid = self._history(
            visits, subjects, landmark, times, ahead, "times", extrapolate, confirmed
        )
        return forecast_table(self._draws(draws, history.study), history, grid, level)

    def _population(
        self, over: TableLike | None, scenarios: Scenarios, confirmed: Sequence[str]
    ) -> Study:
        advice, (first, *rest) = "", scenarios.values()
        if over is None:  # then the scenarios have to set every covariate
            shared = {
                name: value for name, value in first.items() if all(name in own for own in rest)
            }
            over = pd.DataFrame([{self.model.roster_id: 1} | shared])
            advice = " Set it in every scenario, or give a table of subjects as 'over'."
        try:
            return read_history(
                self.model, None, over, "last", self._estimates.frozen.constants, confirmed, False
            ).study
        except InputError as error:
            raise InputError(f"{error}{advice * ('confirmed' not in str(error))}") from None

    def _population_inputs(
        self,
        times: Times | None,
        scenarios: Scenarios | None,
        over: TableLike | None,
        extrapolate: bool,
        confirmed: Sequence[str],
        draws: int,
    ) -> tuple["Draws", dict[str, Study], np.ndarray]:
        from jointfit.predict.setup import as_times, require_followed

        frozen, chosen = self._estimates.frozen, checked_scenarios(scenarios)
        # A term such as log(t) has no value at the origin itself.
        usual = np.linspace(frozen.origin + (frozen.end - frozen.origin) / 100, frozen.end, 17)
        grid = usual if times is None else as_times(times, "times")
        if not extrapolate:
            require_followed(frozen, grid)
        people = self._population(over, chosen, confirmed)
        return self._draws(draws, people), scenario_studies(frozen, people, chosen, confirmed), grid

    def population_survival(
        self,
        times: Times | None = None,
        scenarios: Scenarios | None = None,
        *,
        over: TableLike | None = None,
        level: float = 0.95,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """Marginal survival, cumulative incidence and restricted mean survival, from the origin.

        S(t) is the mean over subjects of ∫ exp(−H(t | b)) N(b; 0, D) db.

        Example:
            `fit.population_survival([5, 10], {"old": {"treated": 0}, "new": {"treated": 1}})`

        Args:
            scenarios: Covariates to set. Each later scenario's difference from the first is given
                too.
            over: The subjects over whom other covariates are averaged. A fit's default is its own.
        """
        from jointfit.predict.survival import survival_table

        self.model.require("events", "A survival curve")
        return survival_table(
            *self._population_inputs(times, scenarios, over, extrapolate, confirmed, draws), level
        )

    def population_states(
        self,
        times: Times | None = None,
        scenarios: Scenarios | None = None,
        *,
        over: TableLike | None = None,
        level: float = 0.95,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """The share in each state, and the restricted mean time in it, from the origin.

        The arguments are `population_survival`'s.
        """
        from jointfit.predict.survival import states_table

        self.model.require("events", "A prediction of states")
        return states_table(
            *self._population_inputs(times, scenarios, over, extrapolate, confirmed, draws), level
        )

    def population_events(
        self,
        times: Times | None = None,
        scenarios: Scenarios | None = None,
        *,
        over: TableLike | None = None,
        level: float = 0.95,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """The mean cumulative count of each event. See `population_survival`."""
        from jointfit.predict.survival import counts_table

        self.model.require("events", "A prediction of counts")
        return counts_table(
            *self._population_inputs(times, scenarios, over, extrapolate, confirmed, draws), level
        )

    def population_trajectory(
        self,
        times: Times | None = None,
        scenarios: Scenarios | None = None,
        *,
        over: TableLike | None = None,
        level: float = 0.95,
        extrapolate: bool = False,
        confirmed: Sequence[str] = (),
        draws: int = FEW,
    ) -> pd.DataFrame:
        """Each marker's mean, had nobody died or left. See `population_survival`.

        Unbounded growth may have no finite mean. `statistic` then says that it is the median.
        """
        from jointfit.predict.trajectories import trajectory_table

        self.model.require("markers", "A mean trajectory")
        return trajectory_table(
            *self._population_inputs(times, scenarios, over, extrapolate, confirmed, draws), level
        )


def pool(fits: Sequence[Predictor]) -> Predictor:
    """Combine fits of one model to multiply imputed data, by mixing their draws."""
    return Predictor(estimates.pool([fit._estimates for fit in fits]))
