"""What goes into a simulation, and what comes out."""

from collections.abc import Mapping
from numbers import Integral
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from jointfit.errors import InputError

_SALT = 0x6A6F696E74


Parameters: TypeAlias = Mapping[str, Mapping[str, float]]


class Simulation(NamedTuple):
    """A simulated study, and the truth behind it."""

    visits: pd.DataFrame
    subjects: pd.DataFrame
    parameters: pd.DataFrame
    random_effects: pd.DataFrame


def stream(seed: int | None) -> np.random.Generator:
    """Not `default_rng(seed)`: a user who drew covariates from that would get them back as the
    random effects."""
    if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"'seed' must be a whole number from 0; got {seed!r}.")
    return np.random.default_rng(None if seed is None else [seed, _SALT])
