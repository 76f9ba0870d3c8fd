"""The result of leave-one-subject-out cross-validation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Loo:
    """`pointwise` has a row for each subject; `summary()` adds them up."""

    pointwise: pd.DataFrame
    draws: int

    @property
    def unreliable(self) -> int:
        """How many subjects have a Pareto k over the limit of Vehtari et al. (2024)."""
        return int((~(self.pointwise["pareto_k"] <= min(0.7, 1 - 1 / np.log10(self.draws)))).sum())

    def summary(self) -> pd.Series:
        table = self.pointwise
        sums = table[["elpd_loo", "p_loo", "elpd_waic", "p_waic"]].sum()
        return pd.Series(
            {
                **sums,
                "se": standard_error(table["elpd_loo"]),
                "largest_k": table["pareto_k"].max(),
                "unreliable": self.unreliable,
                "integration_error": abs(table["integration_error"].sum()),
            },
            dtype=object,
        )

    def __repr__(self) -> str:
        return str(self.summary().to_string())


def standard_error(pointwise: pd.Series) -> float:
    return float(pointwise.std() * np.sqrt(len(pointwise)))
