"""The pictures behind `fit.plot`. Each returns a matplotlib figure."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from jointfit.analysis.observed import fitted_trajectories, measured
from jointfit.analysis.prediction.setup import as_times
from jointfit.data.cells import read_ids
from jointfit.data.history import LAST, read_history
from jointfit.data.sources import Visits
from jointfit.data.table import TableLike
from jointfit.display import estimates as draw
from jointfit.display.figures import mark
from jointfit.errors import InputError, listing
from jointfit.posterior.posterior import Posterior
from jointfit.posterior.tables import in_reading_order

if TYPE_CHECKING:
    from jointfit.predictor import Predictor


class Plots:
    def __init__(self, owner: "Predictor") -> None:
        self._owner, self._clock = owner, owner.model.time

    def _marked(self, figure: Figure) -> Figure:
        return mark(figure, self._owner.converged)

    def forest(self, level: float = 0.95) -> Figure:
        """The hazard ratios."""
        return self._marked(draw.forest(self._owner.hazard_ratios(level)))

    def baseline(self, level: float = 0.95, *, centred: bool = False) -> Figure:
        """Each hazard when every term is 0, or if `centred`, at its mean."""
        table = self._owner.baseline_hazard(level=level, centred=centred)
        return self._marked(draw.baseline(table, self._clock))

    def traces(self) -> Figure:
        """Each parameter's draws, by chain."""
        found = self._owner._shown()
        shown = [k for k in in_reading_order(found.design) if found.design.parameters[k].shown]
        return self._marked(draw.traces(found.values[..., shown], [found.names[k] for k in shown]))

    def population(self, table: pd.DataFrame) -> Figure:
        """A table from `population_survival` or `population_trajectory`."""
        return self._marked(
            draw.population(
                table, ["marker"] if "marker" in table else ["quantity", "event"], self._clock
            )
        )

    def calibration(self, table: pd.DataFrame) -> Figure:
        """Observed against predicted risks, from the table that `validate` returned."""
        return self._marked(draw.calibration(table))

    def trajectories(self, ids: Sequence[object] | None = None, level: float = 0.95) -> Figure:
        """Some subjects' measurements and fitted trajectories. The default is six of them."""
        posterior = self._owner._shown()
        if not isinstance(posterior, Posterior):
            raise InputError("This model holds no subjects. Use plot.patient with their data.")
        study = posterior.study
        chosen = (
            np.unique(np.linspace(0, len(study) - 1, 6).astype(int))
            if ids is None
            else _positions(study.ids, ids)
        )
        fitted = fitted_trajectories(posterior, chosen, level)
        return self._marked(
            draw.trajectories(measured(posterior.design, study.of(chosen)), fitted, self._clock)
        )

    def patient(
        self,
        visits: Visits,
        subjects: TableLike | None = None,
        *,
        landmark: float | Sequence[float],
        horizon: float,
        level: float = 0.95,
        extrapolate: bool = False,
    ) -> Figure:
        """One subject's history and forecast beside their risk, with a row for each landmark."""
        owner, design = self._owner, self._owner._shown().design
        history = read_history(owner.model, visits, subjects, LAST, design.constants).study
        if len(history) != 1:
            raise InputError(f"Give the rows of one subject; these have {len(history)}.")
        first = min(
            design.origin, *(m.visits.time.min(initial=np.inf) for m in history.markers.values())
        )
        risks, forecasts = [], []
        for s in as_times(landmark, "landmark").tolist():
            times = np.linspace(first + (horizon - first) / 200, horizon, 40).tolist()
            ends = np.linspace(s, horizon, 17).tolist()
            options: dict[str, Any] = {"landmark": s, "level": level, "extrapolate": extrapolate}
            risks.append(owner.predict(visits, subjects, horizon=ends, **options))
            forecasts.append(owner.forecast(visits, subjects, times=times, **options))
        return self._marked(
            draw.patient(
                measured(design, history), pd.concat(forecasts), pd.concat(risks), self._clock
            )
        )


def _positions(known: np.ndarray, ids: Sequence[object]) -> np.ndarray:
    wanted = pd.unique(read_ids(pd.Series([ids] if np.isscalar(ids) else list(ids), dtype=object)))
    positions = pd.Index(known, dtype=object).get_indexer(wanted)
    if (positions < 0).any() or not 1 <= len(wanted) <= 60:
        raise InputError(
            "Give from 1 to 60 of the fitted subjects' ids. Unknown: "
            f"{listing(wanted[positions < 0]) or 'none'}."
        )
    return np.asarray(positions)
