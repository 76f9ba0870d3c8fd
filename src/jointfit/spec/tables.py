"""The settings that say how tables are written: dates, missing codes, wide columns and filters."""

import re
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from jointfit.catalog.functions import IS_MISSING
from jointfit.errors import InputError, chosen, require_choice
from jointfit.spec.expression import checked_expression, columns_in
from jointfit.spec.keywords import is_number
from jointfit.spec.syntax import Node

DAYS_IN = {"hours": 1 / 24, "days": 1.0, "weeks": 7.0, "months": 365.25 / 12, "years": 365.25}
ORDERS = ("day-first", "month-first", "year-first")


def checked_dates(dates: Mapping[str, Any], columns: Collection[str]) -> Mapping[str, Any]:
    keys = ("origin", "unit", "order", "columns")
    given = {chosen("key of dates", key, keys): value for key, value in dates.items()}
    if set(given) - {"unit"} and not (isinstance(given.get("origin"), str) and "unit" in given):
        raise InputError(
            "'dates' needs the column that holds each subject's time 0, and a unit, as in "
            'dates = { origin = "randomised", unit = "years" }.'
        )
    if "unit" in given:
        given["unit"] = chosen("unit of dates", given["unit"], DAYS_IN)
    if isinstance(given.get("order"), Mapping):
        for name in given["order"]:
            require_choice("column of the model, in dates", name, [*columns, given["origin"]])
        given["order"] = {
            name: chosen("order of dates", order, ORDERS) for name, order in given["order"].items()
        }
    elif "order" in given:
        given["order"] = chosen("order of dates", given["order"], ORDERS)
    if "columns" in given:
        if not isinstance(given["columns"], list | tuple) or not given["columns"]:
            raise InputError('The columns of dates are a list, as in columns = ["visit"].')
        for name in given["columns"]:
            require_choice("column of the model, in dates", name, columns)
        given["columns"] = tuple(given["columns"])
    return MappingProxyType(given)


def date_order(dates: Mapping[str, Any], column: str = "") -> str | None:
    """Of day and month, if the model knows it: for all dates, or for this column's."""
    order = dates.get("order")
    return order.get(column) if isinstance(order, Mapping) else order


def with_date_orders(dates: Mapping[str, Any], shown: Mapping[str, str]) -> dict[str, Any]:
    """With the orders that a study's columns have shown. If they agree, it holds for all dates."""
    if "order" not in dates and len(set(shown.values())) == 1:
        return {**dates, "order": next(iter(shown.values()))}
    return {**dates, "order": {**dates.get("order", {}), **shown}}


def checked_missing(missing: Mapping[str, Any], columns: Collection[str]) -> Mapping[str, Any]:
    for name, codes in missing.items():
        require_choice("column of the model, in missing", name, columns)
        if not all(isinstance(code, str) or is_number(code) for code in codes):
            raise InputError(f"The missing codes of '{name}' must be numbers or texts.")
    return MappingProxyType({name: tuple(codes) for name, codes in missing.items()})


def check_wide(wide: Mapping[str, str], columns: Collection[str]) -> None:
    for name, pattern in wide.items():
        require_choice("column of the model, in wide", name, columns)
        if pattern.count("*") != 1:
            raise InputError(
                f"In wide, '{pattern}' needs one * where the visit's number stands, as in 'y_*'."
            )


def wide_pattern(pattern: str) -> re.Pattern[str]:
    before, after = map(re.escape, pattern.split("*"))
    return re.compile(rf"{before}(-?[0-9]+(?:\.[0-9]+)?){after}", re.IGNORECASE)


def parse_filter(text: str) -> Node:
    node = checked_expression(text, [IS_MISSING])
    if not columns_in(node) or any(n.calls(IS_MISSING) and len(n.args) != 1 for n in node.walk()):
        raise InputError(f"A filter of rows tests columns, as in PARAMCD == 'OS'; got \"{text}\".")
    return node


def checked_confirmed(entries: object) -> tuple[str, ...]:
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str) for e in entries):
        raise InputError("'confirmed' is a list, as in confirmed = [\"outlier: age\"].")
    return tuple(entries)
