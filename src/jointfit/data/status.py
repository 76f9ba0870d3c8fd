"""What a status's name and values say about which of them is the event."""

import re

import numpy as np
import pandas as pd

from jointfit.errors import listing
from jointfit.spec.event import Surv
from jointfit.spec.expression import columns_in, is_text, labels

WORDS_FOR_DEATH = {"dead", "died", "death", "deaths", "deceased", "expired", "dies"}
_WORDS_FOR_EVENT = WORDS_FOR_DEATH | {"event", "failed", "failure", "y", "yes"}
_CENSORING = re.compile(
    r"(?<![a-z])(is)?(cnsr|cens(or|ored|oring|ure|ind|flag)?|alive|survived)(?![a-z])|cnsr$"
)
_NEGATED = re.compile(r"(?<![a-z])(not?|non|un)(?![a-z])")
_MOST_CODES = 12


def words_of(name: str) -> str:
    """A column's name in lower case, with spaces between its words: isCensored, or study_site."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).casefold()


def names_censoring(text: str) -> bool:
    words = words_of(text)
    return bool(_CENSORING.search(words)) and not _NEGATED.search(words)


def _holds_a_total(status: np.ndarray) -> bool:
    """Whether all are 0 or 1 but for one, which is their sum."""
    others = status[~np.isin(status, (0, 1))]
    return bool(len(others) == 1 and others[0] == (status == 1).sum())


def advice_on_status(surv: Surv, status: np.ndarray) -> str:
    """For a status that is not 0 and 1. It names a code only where a convention tells which."""
    assert surv.status is not None
    time, text, columns = surv.exit.text, surv.status.text, columns_in(surv.status)
    counts = pd.Series(labels(status)).value_counts().sort_index()
    if len(counts) > _MOST_CODES and not is_text(status):
        return "In Surv(), the times come first and the status last."
    if not is_text(status) and _holds_a_total(status):
        return "The last of those is the sum of the others. If its row holds totals, remove it."
    if len(columns) == 1 and columns[0].casefold().endswith("cnsr") and not is_text(status):
        return f"In ADaM, only 0 is the event. Write Surv({time}, {columns[0]} == 0)."
    events = [value for value in counts.index if value.casefold() in _WORDS_FOR_EVENT]
    if not any(map(names_censoring, columns)):
        if list(counts.index) == ["1", "2"]:
            return f"If 2 is the event, as in R's survival, write Surv({time}, {text} == 2)."
        if len(events) == 1:
            return f"Say which one is the event, as in Surv({time}, {text} == '{events[0]}')."
    code = "'LEVEL'" if is_text(status) else "CODE"
    tally = listing((f"{value} in {count}" for value, count in counts.items()), _MOST_CODES)
    return (
        f"It is {tally} rows. Look up which mean the event, and write Surv({time}, {text} == "
        f"{code}), or %in% c(...) for several."
    )
