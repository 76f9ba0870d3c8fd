"""What a sampler is told when its fit is one of many: a fold, an imputation or a simulated trial.

Only the parameters of such a fit are read. What it takes from an earlier fit is a place to start.
Its posterior is of its own data alone, and its modes and errors are checked as in any fit.
"""

from typing import NamedTuple

import numpy as np

from jointfit.quadrature.time import Rule


class Refit(NamedTuple):
    """It can be pickled."""

    means: np.ndarray | None = None  # of a posterior with one mode that is much like this one
    rule: Rule | None = None  # if that fit needed a finer one than its first
