"""A detection limit that is missing or on the wrong scale, and an exposure without its log."""

import re
from collections.abc import Iterator

import numpy as np
from scipy.special import log_softmax

from jointfit.catalog.families import FAMILIES
from jointfit.catalog.family import LOG
from jointfit.data.guards.doubt import Doubt, Reading
from jointfit.data.study import RESPONSE, Rows
from jointfit.spec.expression import columns_in, is_text, label, on_columns
from jointfit.spec.syntax import Node

SIDES = {"lower": 1, "upper": -1}  # the sign of (value - limit) for a value that was measured
_LOGS = ("log", "log2", "log10", "log1p")
# Beyond a true limit, a laboratory writes a stand-in or two, such as 0 or half the limit.
_MOST_STAND_INS = 2
_MOST_CENSORED = 0.2  # of the values, before a limit far from all of them is doubted too
_LARGEST_LOG = 30  # exp(30) is 10¹³, which no exposure reaches
_CLEAR_Z = 4


def on_scale_of(response: Node, limit: str) -> str:
    """A limit in the column's own unit, written as the response is: 0.5 becomes log(0.5)."""
    columns = columns_in(response)
    if response.kind == "name":
        return limit
    column = re.escape(columns[0])
    return re.sub(rf"`{column}`|(?<![\w.]){column}(?![\w.(])", lambda _: limit, response.text)


def _at_visits(reading: Reading, node: Node, visits: Rows) -> np.ndarray:
    values = on_columns(node, visits.columns.__getitem__, reading.spec.functions)
    return np.broadcast_to(values, visits.time.shape)


def unmeasured_zeros(reading: Reading) -> Iterator[Doubt]:
    """With an SD of σ·|m|, a zero is 1/σ SDs from any mean, so a few of them decide σ."""
    for name, (visits, _) in reading.study.markers.items():
        marker, y = reading.spec.markers[name], visits.columns[RESPONSE]
        if marker.family != "gaussian_proportional" or not (y == 0).any():
            continue
        smallest = y[y > 0].min(initial=np.inf)
        hint = f" The smallest value above 0 is {smallest:.4g}." if np.isfinite(smallest) else ""
        yield Doubt(
            name,
            f"{marker.response.text} is 0 at {(y == 0).sum()} visit(s), for "
            f"{reading.subjects(visits.subject[y == 0])}. An error in proportion to the mean "
            "cannot give 0, so these would inflate sigma.",
            f"If 0 means too small to measure, set lower in '{name}' to the smallest size that "
            f'can be measured.{hint} Otherwise use family = "gaussian_combined".',
        )


def limit_scale(reading: Reading) -> Iterator[Doubt]:
    """A limit is on the response's scale, and is easily given on the column's."""
    for name, (visits, _) in reading.study.markers.items():
        marker, response = reading.spec.markers[name], reading.spec.markers[name].response
        column, *others = columns_in(response)
        if others or is_text(recorded := visits.columns[column]):
            continue
        transformations = {node.value for node in response.walk() if node.kind == "call"}
        for side in SIDES.keys() & marker.known.keys():
            node = marker.known[side]
            written = label(node.value) if node.kind == "number" else node.text
            limit = _at_visits(reading, node, visits)
            censored = visits.columns[RESPONSE] == limit
            if not transformations and node.calls(*_LOGS):
                mended = node.args[0].text
            elif transformations and _is_in_recorded_unit(recorded, limit, censored, side):
                if any(part.calls(*transformations) for part in node.walk()):
                    continue
                mended = on_scale_of(response, written)
            else:
                continue
            yield Doubt(
                name,
                f"{side} = {written} is a limit of {response.text} as it stands in the formula "
                f"of '{name}', and censors {censored.sum()} of the {len(censored)} values.",
                f"If the limit is that of '{column}' itself, write {side} = \"{mended}\".",
            )


def _is_in_recorded_unit(
    recorded: np.ndarray, limit: np.ndarray, censored: np.ndarray, side: str
) -> bool:
    """Either the limit censors real measurements, or it misses those that stop at it."""
    past = SIDES[side] * (limit - recorded)
    would_censor = past >= 0
    if (limit <= 0).any() or (censored == would_censor).all():
        return False
    if len(np.unique(recorded[censored & ~would_censor])) > _MOST_STAND_INS:
        is_near_the_values = limit.max() >= recorded[recorded > 0].min(initial=np.inf) / 2
        is_plausible = is_near_the_values or censored.mean() > _MOST_CENSORED
        return bool(is_plausible and would_censor.sum() < censored.sum())
    missed = would_censor & ~censored
    if not missed.any() or censored.any():
        return False
    # No value is censored, though the limit lies at the very edge of the recorded ones.
    return bool(len(np.unique(recorded[missed])) <= _MOST_STAND_INS or missed.mean() < 0.1)


def offset_scale(reading: Reading) -> Iterator[Doubt]:
    """Under a log link, offset(x) multiplies the mean by exp(x)."""
    for name, (visits, _) in reading.study.markers.items():
        marker = reading.spec.markers[name]
        for node in marker.offsets if FAMILIES[marker.family].link is LOG else ():
            if re.search(r"(?i)log|(?<![a-z])ln", node.text):
                continue
            exposure = _at_visits(reading, node, visits)
            if is_text(exposure) or not (np.isfinite(exposure) & (exposure >= 0)).all():
                continue
            if exposure.max(initial=0) > _LARGEST_LOG or _grows_in_proportion(visits, exposure):
                yield Doubt(
                    name,
                    f"offset({node.text}) multiplies the mean of '{name}' by exp({node.text}), and "
                    f"{node.text} runs from {exposure.min():.4g} to {exposure.max():.4g}.",
                    f"For a rate per unit of it, write offset(log({node.text})).",
                )


def _grows_in_proportion(visits: Rows, exposure: np.ndarray) -> bool:
    """Vuong's test, by subject, of a Poisson mean in proportion to x against one to exp(x)."""
    y = visits.columns[RESPONSE]
    if not y.any() or not exposure.all() or not np.ptp(exposure):
        return False
    proportional, exponential = exposure / exposure.sum(), log_softmax(exposure)
    gain = y * (np.log(proportional) - exponential) - y.sum() * (proportional - np.exp(exponential))
    by_subject = np.bincount(visits.subject, gain)
    return bool(by_subject.sum() > _CLEAR_Z * np.sqrt(len(by_subject)) * by_subject.std())
