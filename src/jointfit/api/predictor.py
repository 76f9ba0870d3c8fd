"""A fitted model that needs no subject's data."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from html import escape
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from jointfit.data.history import History, read_history
from jointfit.data.sources import Visits
from jointfit.data.study import Study
from jointfit.data.table import TableLike
from jointfit.display.text import as_text
from jointfit.errors import ConvergenceWarning, InputError
from jointfit.posterior import estimates, tables
from jointfit.posterior.estimates import Estimates
from jointfit.posterior.expressions import estimate
from jointfit.predict.scenarios import Scenarios, checked_scenarios, scenario_studies
from jointfit.spec.model import ModelSpec

if TYPE_CHECKING:  # these need JAX or matplotlib, which are imported on first use
    from jointfit.api.plots import Plots
    from jointfit.latent.draws import Draws

FEW = 16
Times = float | Sequence[float]


class Predictor:
    """Draws of the population parameters: an exported model, or pooled fits. A `Fit` is one too.

    If it did not converge, every method that returns its numbers warns.
    """

    def __init__(self, found: Estimates) -> None:
        self._estimates = found
        self._prepared: dict[int, Draws] = {}

    @property
    def model(self) -> ModelSpec:
        """The `JointModel` that was fitted."""
        return self._estimates.frozen.spec

    @property
    def problems(self) -> list[str]:
        """Why the draws cannot be trusted. Empty if they can."""
        return self._estimates.problems

    @property
    def converged(self) -> bool:
        return not self.problems

    @property
    def verdict(self) -> str:
        """One sentence on whether the fit converged."""
        found = self._estimates
        if self.problems:
            return f"NOT CONVERGED: {'; '.join(self.problems)}. Do not report these numbers."
        chains, draws, _ = found.values.shape
        return (
            f"Converged: {chains} {'fits' if 'pooled' in found.record else 'chains'} of {draws} "
            f"draws, R-hat at most {found.diagnostics.r_hat.max():.3f}, effective sample size at "
            f"least {found.diagnostics.least_ess.min():.0f}."
        )

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings and seed, the quadrature rule and its error, adaptations and timings."""
        return deepcopy(self._estimates.record)

    @property
    def constants(self) -> dict[str, Any]:
        """The levels, knots, centres and scales that were fixed before sampling."""
        return self._estimates.frozen.constants.to_dict()

    @property
    def plot(self) -> "Plots":
        """Pictures, as in `fit.plot.forest()`."""
        from jointfit.api.plots import Plots

        return Plots(self._shown(), self.predict, self.forecast)

    def _warn(self, stacklevel: int = 4) -> None:
        if self.problems:
            warnings.warn(self.verdict, ConvergenceWarning, stacklevel=stacklevel)

    def _shown(self) -> Estimates:
        self._warn()
        return self._estimates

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

    def draws(self) -> pd.DataFrame:
        """A row for each draw: `chain`, `draw`, and columns such as `death: age`."""
        return tables.all_draws(self._shown())

    def summary(self, level: float = 0.95, *, everything: bool = False) -> pd.DataFrame:
        """The population parameters, in the user's units. `everything` adds spline coefficients."""
        return tables.summary(self._shown(), level, everything)

    def hazard_ratios(self, level: float = 0.95) -> pd.DataFrame:
        """The posterior median of exp(coefficient), for one unit of each term of a hazard."""
        return tables.hazard_ratios(self._shown(), level)

    def baseline_hazard(
        self, times: Sequence[float] | None = None, level: float = 0.95, *, centred: bool = False
    ) -> pd.DataFrame:
        """The posterior median hazard when every term is 0, or if `centred`, at its mean."""
        return tables.baseline_hazard(self._shown(), times, level, centred)

    def priors(self) -> pd.DataFrame:
        """Every prior, in the user's units."""
        return tables.priors(self._estimates.frozen)

    def estimate(self, *expressions: str, level: float = 0.95) -> pd.DataFrame:
        """Expressions in the coefficients, such as "exp(10 * age)" or "`death: Intercept` + 1"."""
        return estimate(self._shown(), expressions, level)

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

        It is P(T ≤ horizon | T > landmark, measurements), over the subject's random effects.

        Example:
            `fit.predict(visits, subjects, landmark=2, horizon=[5, 8])`

        Args:
            visits: Their visits, or None if there are none. Later ones are ignored.
            subjects: Their covariates, unless the visits carry them.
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
        return risk_table(self._draws(draws, history.study), history, grid, level, with_effects)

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
                self.model, None, over, "last", self._estimates.frozen.constants, confirmed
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
        from jointfit.predict.populations import survival_table

        self.model.require("events", "A survival curve")
        return survival_table(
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
        """Each marker's mean, had nobody died or left. See `population_survival`."""
        from jointfit.predict.populations import trajectory_table

        self.model.require("markers", "A mean trajectory")
        return trajectory_table(
            *self._population_inputs(times, scenarios, over, extrapolate, confirmed, draws), level
        )

    def export(self, path: str | PathLike[str]) -> None:
        """Write a small file that predicts, and holds no subject's rows, ids or random effects."""
        from jointfit.posterior import storage

        storage.export(self._shown(), path)

    def __repr__(self) -> str:
        return f"{as_text(tables.summary(self._estimates, 0.95, False))}\n{self.verdict}"

    def _repr_html_(self) -> str:
        table = tables.summary(self._estimates, 0.95, False).to_html(
            index=False, float_format="{:.4g}".format
        )
        return f"{table}<p><strong>{escape(self.verdict)}</strong></p>"


def pool(fits: Sequence[Predictor]) -> Predictor:
    """Combine fits of one model to multiply imputed data, by mixing their draws."""
    return Predictor(estimates.pool([fit._estimates for fit in fits]))
