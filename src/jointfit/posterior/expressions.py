"""Any expression in the coefficients."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jointfit.errors import InputError, listing, unknown
from jointfit.posterior.estimates import Estimates
from jointfit.posterior.intervals import each_draw, interval, mcse
from jointfit.spec.expression import checked_expression, on_columns
from jointfit.spec.submodel import same_term


def estimate(estimates: Estimates, expressions: Sequence[str], level: float | None) -> pd.DataFrame:
    names, parameters, functions = (
        estimates.names,
        estimates.frozen.parameters,
        estimates.frozen.spec.functions,
    )

    def draws_of(name: str) -> np.ndarray:
        found = [k for k, full in enumerate(names) if same_term(name, full)]
        found = found or [k for k, p in enumerate(parameters) if same_term(name, p.term)]
        if len(found) > 1:
            full = listing("`" + names[k] + "`" for k in found)
            raise InputError(f"'{name}' is in several submodels. Write one of {full}.")
        if not found:
            raise unknown("coefficient", name, names)
        return estimates.pooled[:, found[0]]

    rows = []
    for text in expressions:
        try:
            node = checked_expression(text, functions)
        except InputError as error:
            raise InputError(
                f"{error} Put a coefficient's name in backticks, as in 2 * `value(bili)`."
            ) from None
        draws = np.broadcast_to(on_columns(node, draws_of, functions), len(estimates.pooled))
        if not np.isfinite(draws).all():
            raise InputError(
                f"'{text}' is undefined or infinite for {np.mean(~np.isfinite(draws)):.1%} of the "
                "draws."
            )
        if level is None:
            rows.append(each_draw({"expression": text}, draws[:, None]))
            continue
        moments = {"mean": draws.mean(), "sd": draws.std(ddof=1), "median": np.median(draws)}
        rows.append(
            pd.DataFrame(
                {
                    "expression": [text],
                    **moments,
                    **interval(draws, level),
                    "p_positive": np.mean(draws > 0),
                    "mcse": float(mcse(draws)),
                }
            )
        )
    return pd.concat(rows, ignore_index=True) if rows else pd.DataFrame()
