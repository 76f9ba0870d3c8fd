"""A hazard ratio against a marker's value."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True, repr=False)
class Curve:
    event: str
    reading: str
    reference: float
    supported: tuple[float, float]
    table: pd.DataFrame
    turning_point: pd.DataFrame
    by: tuple[str, ...]  # the columns of both tables that tell several curves apart
