"""`ns`, `bs`, `poly` and `per_visit`. Each learns its constants once, and then keeps them."""

from math import perm
from typing import Any

import numpy as np

from jointfit.catalog.functions import PER_VISIT
from jointfit.catalog.splines import b_splines, rounded
from jointfit.errors import InputError, require_choice
from jointfit.spec.syntax import Node, literal

MAX_BASIS = 50
_OPTIONS = {
    "ns": ("df", "knots", "boundary"),
    "bs": ("df", "knots", "degree", "boundary"),
    PER_VISIT: ("at",),
    "poly": ("degree", "raw"),
}


def are_apart(knots: list[float]) -> bool:
    """Whether knots increase, by more than rounding."""
    return bool((np.diff(knots) > 1e-12 * abs(knots[-1] - knots[0])).all())


def learn_basis(node: Node, x: np.ndarray) -> dict[str, Any]:
    names = _OPTIONS[node.value]
    if len(node.args) > 2:
        raise InputError(
            f"In '{node.text}', name every option after the first: {', '.join(names)}."
        )
    given = dict(zip(names, node.args[1:], strict=False)) | dict(node.keywords)
    options = {
        key.replace("Boundary.knots", "boundary"): literal(value) for key, value in given.items()
    }
    for key, value in options.items():
        require_choice(f"option of {node.value}()", key, names)
        if not all(
            isinstance(item, float) for item in (value if isinstance(value, list) else [value])
        ):
            raise InputError(f"In '{node.text}', {key} must be numeric.")

    def count(key: str, least: int, default: int | None = None) -> int:
        value = options.get(key, default)
        if (
            not isinstance(value, int | float)
            or value != int(value)
            or not least <= value <= MAX_BASIS
        ):
            raise InputError(
                f"'{node.text}' needs {key}: a whole number from {least} to {MAX_BASIS}."
            )
        return int(value)

    if node.calls(PER_VISIT):
        return _learn_visits(node, np.unique(options.get("at", x)))
    if node.calls("poly"):
        return _learn_polynomials(node, x, count("degree", 1), bool(options.get("raw")))
    degree = count("degree", 1, 3)
    free = 1 if node.calls("ns") else degree  # the size of the basis with no interior knot
    width = np.ptp(x) or 1.0
    ends = [rounded(x.min(), width, np.floor), rounded(x.max(), width, np.ceil)]
    boundary = np.atleast_1d(options.get("boundary", ends))
    if len(boundary) != 2 or boundary[0] >= boundary[1]:
        raise InputError(f"'{node.text}' needs values that vary, or boundary=c(low, high).")
    if "knots" in options:
        if "df" in options:
            raise InputError(f"In '{node.text}', give either df or knots.")
        interior = np.sort(np.atleast_1d(options["knots"]))
    else:
        shares = np.linspace(
            0, 1, count("df", free, None if node.calls("ns") else free) - free + 2
        )[1:-1]
        inside = np.append(
            x[(x >= boundary[0]) & (x <= boundary[1])],
            [] if "boundary" not in options else boundary,
        )
        # Ties, or the rounding, could merge knots.
        for interior in (
            rounded(np.quantile(inside, shares), width),
            *(rounded(np.quantile(np.unique(inside), shares), width / finer) for finer in (1, 1e3)),
        ):
            if are_apart([boundary[0], *interior, boundary[1]]):
                break
    if len(interior) > MAX_BASIS or not are_apart([boundary[0], *interior, boundary[1]]):
        raise InputError(
            f"'{node.text}' takes up to {MAX_BASIS} distinct knots, strictly between "
            f"{boundary[0]:g} and {boundary[1]:g}."
        )
    knots = np.concatenate(
        [np.repeat(boundary[0], degree + 1), interior, np.repeat(boundary[1], degree + 1)]
    )
    mixing = np.eye(len(knots) - degree - 1)[1:]
    if node.calls("ns"):  # keep the combinations that have no curvature at either end
        curvature = mixing @ b_splines(boundary, knots, 3, derivative=2)
        mixing = np.linalg.qr(curvature, mode="complete")[0][:, 2:].T @ mixing
    return {
        "knots": knots.tolist(),
        "degree": degree,
        "mixing": mixing.tolist(),
        "natural": node.calls("ns"),
    }


def _learn_visits(node: Node, times: np.ndarray) -> dict[str, Any]:
    """Each coefficient is the change since the first visit, and lines join the visits."""
    if not 2 <= len(times) <= MAX_BASIS or not are_apart(times.tolist()):
        raise InputError(
            f"'{node.text}' needs from 2 to {MAX_BASIS} distinct times, and has {len(times)}. Give "
            f"the planned ones, as in {PER_VISIT}({node.args[0].text}, at=c(0, 6, 12))."
        )
    return {
        "knots": [float(times[0]), *times.tolist(), float(times[-1])],
        "degree": 1,
        "mixing": np.eye(len(times))[1:].tolist(),
        "natural": False,
        "names": [f"{time:.12g}" for time in times[1:]],
    }


def _learn_polynomials(node: Node, x: np.ndarray, degree: int, raw: bool) -> dict[str, Any]:
    if degree > 10 or len(np.unique(x)) <= degree:
        raise InputError(
            f"'{node.text}' needs a degree of at most 10, and more distinct values than that."
        )
    if raw:
        return {"centre": 0.0, "scale": 1.0, "mixing": np.eye(degree + 1)[1:].tolist()}
    centre, scale = float(x.mean()), float(x.std())
    triangle = np.linalg.qr(np.vander((x - centre) / scale, degree + 1, increasing=True), mode="r")
    mixing = np.linalg.inv(triangle * np.sign(np.diag(triangle))[:, None]).T
    return {"centre": centre, "scale": scale, "mixing": mixing[1:].tolist()}


def basis(state: dict[str, Any], x: np.ndarray, derivative: int = 0) -> np.ndarray:
    """The basis functions, or a derivative, as [function, *x.shape]."""
    mixing = np.array(state["mixing"])
    if "knots" not in state:
        u = (x - state["centre"]) / state["scale"]
        powers = [perm(k, derivative) * u ** max(k - derivative, 0) for k in range(mixing.shape[1])]
        return np.tensordot(mixing, np.array(powers), 1) / float(state["scale"]) ** derivative
    knots = np.array(state["knots"])
    inside = np.clip(x, knots[0], knots[-1]) if state["natural"] else x
    values = b_splines(inside, knots, state["degree"], derivative)
    if derivative == 0 and (inside != x).any():
        values += (x - inside) * b_splines(inside, knots, 3, 1)
    return np.tensordot(mixing, values, 1)
