"""Named nonlinear trajectories, written in the language of formulas.

Each parameter has a role, which gives its centre and scale from those of the data. So the default
priors do not depend on units.
"""

import math
from collections.abc import Callable
from typing import NamedTuple


class Extent(NamedTuple):
    mean: float
    sd: float


class Role(NamedTuple):
    typical: Callable[[Extent, Extent], tuple[float, float]]  # of the times and the measurements
    needs_response: bool = True


class NamedCurve(NamedTuple):
    roles: dict[str, Role]  # of the arguments after the time, t
    formula: str
    # It is exp(first argument + formula). The formula is then a log, which cannot overflow.
    is_size: bool = False

    @property
    def equation(self) -> str:
        return f"exp({next(iter(self.roles))} + {self.formula})" if self.is_size else self.formula


MOST_LOG_GROWTH = 30  # of a size; its square is still finite in single precision

_LEVEL = Role(lambda t, y: y)
_LEVEL_AT_ZERO = Role(lambda t, y: (y.mean, y.sd * math.hypot(1, t.mean / t.sd)))
_LOG_SIZE = Role(lambda t, y: (math.log(max(y.mean, y.sd / 10)), 0.5))
_SLOPE = Role(lambda t, y: (0.0, y.sd / t.sd))
_TIME = Role(lambda t, y: (t.mean, 0.3 * t.sd), False)
_LOG_RATE = Role(lambda t, y: (-math.log(2 * t.sd), 0.5), False)
_LOG_WIDTH = Role(lambda t, y: (math.log(t.sd / 8), 0.15), False)

CURVES = {
    "stein_fojo": NamedCurve(
        {"baseline": _LOG_SIZE, "shrinkage": _LOG_RATE, "growth": _LOG_RATE},
        "exp(growth) * maximum(t, 0) + log(exp(-(exp(shrinkage) + exp(growth)) * "
        "maximum(t, 0)) - expm1(-exp(growth) * maximum(t, 0)))",
        is_size=True,
    ),
    "claret": NamedCurve(
        {"baseline": _LOG_SIZE, "growth": _LOG_RATE, "kill": _LOG_RATE, "resistance": _LOG_RATE},
        "exp(growth) * maximum(t, 0) + exp(kill - resistance) * "
        "expm1(-exp(resistance) * maximum(t, 0))",
        is_size=True,
    ),
    "logistic": NamedCurve(
        {"start": _LEVEL, "end": _LEVEL, "midpoint": _TIME, "rate": _LOG_RATE},
        "start + (end - start) * expit(exp(rate) * (t - midpoint))",
    ),
    "asymptotic": NamedCurve(
        {"start": _LEVEL, "end": _LEVEL, "rate": _LOG_RATE},
        "end + (start - end) * exp(-exp(rate) * t)",
    ),
    "change_point": NamedCurve(
        {
            "intercept": _LEVEL_AT_ZERO,
            "before": _SLOPE,
            "after": _SLOPE,
            "change": _TIME,
            "width": _LOG_WIDTH,
        },
        "intercept + before * t + (after - before) * exp(width) * "
        "softplus((t - change) / exp(width))",
    ),
}
