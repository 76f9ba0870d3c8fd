"""One row of the table of checks."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd


class Check(NamedTuple):
    check: str
    verdict: str  # pass, fail or skipped for a numerical check; ok or warning for a finding
    figure: float
    limit: str
    detail: str
    remedy: str


def _judge(
    verdicts: tuple[str, str],
    name: str,
    figure: float,
    sense: str,
    limit: float,
    detail: str,
    remedy: str,
) -> Check:
    good = figure <= limit if sense == "at most" else figure >= limit  # NaN is never good
    bound = f"{sense} {limit:.3g}"
    return Check(name, verdicts[not good], float(figure), bound, detail, "" if good else remedy)


def numerical(
    name: str, figure: float, sense: str, limit: float, detail: str, remedy: str
) -> Check:
    return _judge(("pass", "fail"), name, figure, sense, limit, detail, remedy)


def finding(name: str, figure: float, sense: str, limit: float, detail: str, remedy: str) -> Check:
    return _judge(("ok", "warning"), name, figure, sense, limit, detail, remedy)


def skipped(name: str, reason: str) -> Check:
    return Check(name, "skipped", float("nan"), "", reason, "")


def as_table(checks: Iterable[Check]) -> pd.DataFrame:
    return pd.DataFrame(list(checks), columns=Check._fields)
