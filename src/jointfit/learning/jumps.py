"""A user's function of a trajectory must be continuous.

The hazard is integrated in pieces that end where a comparison in the formula switches. A jump
inside a function is hidden from that search, and from the sampler's gradients.

Jumps are sought by bisection. A segment is halved again and again, keeping the half over which the
function changes more. A continuous function's change then shrinks to nothing, and a jump's stays.
"""

from collections.abc import Callable, Iterable

import numpy as np

from jointfit.catalog.backend import Array, float64
from jointfit.errors import InputError
from jointfit.spec.expression import UserFunctions, reads_marker, steps_in
from jointfit.spec.syntax import Node

_SEGMENTS = 200  # of the trajectories' range, in each of which a jump is sought
_HALVINGS = 40  # after which even a very steep function changes by nearly nothing
_LEAST_JUMP = 1e-3  # of the function's range, which is far above rounding in single precision


def require_continuous(
    factors: Iterable[Node], functions: UserFunctions, read: Callable[[Node], np.ndarray]
) -> None:
    """`read` gives an expression's values for plausible trajectories."""
    calls = (node for factor in factors for node in factor.walk() if node.calls(*functions))
    for call in filter(reads_marker, calls):
        arguments = np.array([read(argument).ravel() for argument in call.args])
        for k, argument in enumerate(call.args):
            if not reads_marker(argument) or steps_in(argument):
                continue
            if (place := _jump(functions[call.value], arguments, k)) is not None:
                raise InputError(
                    f"'{call.text}' jumps where {argument.text} is {place:z.3f}, which cannot be "
                    "integrated inside a function. Write the jump as a comparison in the formula, "
                    f"as in I({argument.text} > {place:z.3f})."
                )


def _jump(function: Callable[..., Array], arguments: np.ndarray, moving: int) -> float | None:
    """Where the function jumps in one of its `arguments` [argument, point], found by bisection."""
    order = np.argsort(arguments[moving])
    points = arguments[:, order[np.linspace(0, len(order) - 1, _SEGMENTS + 1).astype(int)]]

    def at(x: np.ndarray) -> np.ndarray:
        """The other arguments stay as they are at the start of each segment."""
        operands = [x if k == moving else row[:-1] for k, row in enumerate(points)]
        with np.errstate(all="ignore"), float64():
            return np.nan_to_num(np.asarray(function(*operands), float))

    low = points[moving, :-1]
    high = points[moving, 1:]
    function_range = np.ptp([at(low), at(high)])
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_in_first_half = abs(at(middle) - at(low)) > abs(at(high) - at(middle))
        low = np.where(is_in_first_half, low, middle)
        high = np.where(is_in_first_half, middle, high)
    gaps = abs(at(high) - at(low))
    return float(high[gaps.argmax()]) if gaps.max() > _LEAST_JUMP * function_range else None
