"""When a subject's risk reaches a level: a quantile of their residual lifetime.

The time solves R(t) = level, where R is the risk of `patients`. R is computed at some horizons, and
its cumulative hazard is interpolated between them. The risk rises with time, so the ends of the
time's interval are where the ends of the risk's interval reach the level.

A rough first pass, at the mean of θ alone, finds how far ahead each subject's answer lies.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from scipy.interpolate import CubicSpline

from jointfit.arrays.features import Features
from jointfit.data.history import History
from jointfit.data.study import Rows, Study, unrolled
from jointfit.errors import InputError
from jointfit.latent.draws import Draws
from jointfit.posterior.intervals import each_draw, require_room, tails
from jointfit.predict.history_notes import with_history_notes
from jointfit.predict.patients import Futures, Total, by_subject, futures, head_of
from jointfit.structure.model import FrozenModel

# The risk is computed at this many horizons in each piece of time between two breaks. Many pieces
# are short ones, which need fewer.
_MOST_HORIZONS, _FEWEST_HORIZONS, _HORIZONS_IN_ALL = 12, 4, 64
_HORIZONS_AT_FIRST = 8  # at most, in the rough pass
_FINE = np.arange(1, 241) / 240  # roots of shares of a piece, at which the interpolant is read
_ROUGHLY = 0.01  # the tolerance of a risk in the first pass
# The second pass goes on to 1 + this / √events times the cumulative hazard that is asked for, or to
# twice that hazard. This nearly always holds the whole interval, and those left are done again.
_MARGIN = 15
_TINY = 1e-12
_DRAWS_AT_ONCE = 100
_SOONER_FOR_HIGHER = ("estimate", "upper", "lower")  # the risks that give a time and its interval


def _pieces(
    frozen: FrozenModel, study: Study, span: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of subjects, and the edges [edge, subject] of their pieces, as shares of the `span`.

    A piece ends wherever a hazard has a kink or a jump. The last is divided until there is a power
    of two of them, so that few shapes have to be compiled.
    """
    breaks, everyone = Features(frozen, study).breaks, np.arange(len(study))
    subject = np.append(breaks.subject, everyone.repeat(len(breaks.shared)))
    time = np.append(breaks.time, np.tile(breaks.shared, len(study)))
    share = ((time - study.records.exit[subject]) / span[subject]).round(9)
    distinct = np.unique((subject + 1j * share)[(share > 0) & (share < 1)])  # sorted by subject
    inner = Rows(distinct.real.astype(int), distinct.imag, {})
    counts = np.bincount(inner.subject, minlength=len(study))
    sizes = 2 ** np.ceil(np.log2(counts + 1)).astype(int)
    for size in np.unique(sizes):
        members = np.flatnonzero(sizes == size)
        edges = np.zeros((size + 1, len(members)))
        owner, rank = unrolled(counts[members])
        edges[rank + 1, owner] = inner.of(members).time
        last, beyond = edges.max(0), np.arange(size + 1)[:, None] - counts[members]
        divided = last + (1 - last) * beyond / (size - counts[members])
        yield members, np.where(beyond > 0, divided, edges)


def _within_piece(roots: np.ndarray, gains: np.ndarray, aim: np.ndarray) -> np.ndarray:
    """The share of a piece at which the cumulative hazard has gained `aim`.

    `gains` is [..., root, subject]. What is interpolated is the log of the mean hazard since the
    piece began, against the root of the share, which is smooth even if the hazard is a power of t.
    """
    rates = np.log(np.maximum(gains, _TINY) / roots[:, None] ** 2)
    logs = CubicSpline(roots, rates, -2)(_FINE) + 2 * np.log(_FINE[:, None])
    logs, log_aim = np.maximum.accumulate(logs, -2), np.log(aim)
    after = np.clip((logs < log_aim).sum(-2, keepdims=True), 1, len(_FINE) - 1)
    low, high = (np.take_along_axis(logs, k, -2) for k in (after - 1, after))
    step = np.clip((log_aim - low) / np.maximum(high - low, _TINY), -30, 1)
    return np.asarray((_FINE[after - 1] * (_FINE[after] / _FINE[after - 1]) ** step) ** 2)


def _shares(
    edges: np.ndarray, roots: np.ndarray, curves: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """From risks [draw, event, piece, root, subject] to the shares of the span at which they reach
    the `levels`, as [draw, event and level, subject]."""
    totals = -np.log1p(-np.clip(curves, 0, 1 - _TINY))
    at_edges = np.insert(np.maximum.accumulate(totals[..., -1, :], -2), 0, 0.0, -2)
    subjects, shares = np.arange(edges.shape[1]), []
    for aim in -np.log1p(-levels):
        piece = (at_edges[..., 1:-1, :] < aim).sum(-2, keepdims=True)
        before = np.take_along_axis(at_edges, piece, -2)
        gains = np.take_along_axis(totals, piece[..., None, :], -3)[..., 0, :, :] - before
        start, stop = edges[piece, subjects], edges[piece + 1, subjects]
        share = start + (stop - start) * _within_piece(roots, gains, aim - before)
        shares.append(np.where(at_edges[..., -1:, :] < aim, np.inf, share))
    return np.concatenate(shares, -2).reshape(len(curves), -1, len(subjects))


def _reached(
    draws: Draws,
    study: Study,
    risks: np.ndarray,
    span: np.ndarray,
    level: float | None,
    total: Total | None,
    is_rough: bool = False,
) -> np.ndarray:
    """Waits within the `span`, as [draw or summary, event and level, subject]."""
    events = len(draws.frozen.events) + bool(total)
    count = len(draws) if level is None else len(_SOONER_FOR_HIGHER)
    most = _HORIZONS_AT_FIRST if is_rough else _MOST_HORIZONS
    shares = np.empty((count, events * len(risks), len(study)))

    def solved(edges: np.ndarray, roots: np.ndarray, group: Futures) -> np.ndarray:
        if level is None:
            risk = group.draws()
        else:
            numbers = group.described(level)
            risk = np.array([numbers[name] for name in _SOONER_FOR_HIGHER])
        curves = risk.reshape(count, events, len(edges) - 1, len(roots), -1)
        parts = np.split(curves, range(_DRAWS_AT_ONCE, count, _DRAWS_AT_ONCE))
        theirs = edges[:, group.subjects]
        return np.concatenate([_shares(theirs, roots, part, risks) for part in parts])

    for members, edges in _pieces(draws.frozen, study, span) if len(study) else ():
        each = np.clip(_HORIZONS_IN_ALL // (len(edges) - 1), _FEWEST_HORIZONS, most)
        roots = np.arange(1, each + 1) / each
        nodes = edges[:-1, None] + np.diff(edges, axis=0)[:, None] * roots[:, None] ** 2
        horizons = study.records.exit[members] + span[members] * nodes.reshape(-1, len(members))
        finish = partial(solved, edges, roots)
        for group, solution in futures(
            draws, study.of(members), horizons, finish, total=total, tolerance=_ROUGHLY * is_rough
        ):
            shares[..., members[group]] = solution
    return span * shares


def waiting_table(
    draws: Draws,
    history: History,
    risks: np.ndarray,
    end: np.ndarray,
    level: float | None,
    total: Total | None = None,
) -> pd.DataFrame:
    """The estimate is when the mean risk reaches each level. `end` is how far to look."""
    if not ((risks > 0) & (risks < 1)).all():
        raise InputError("'risk' holds probabilities between 0 and 1, such as [0.05, 0.5].")
    if level is not None:
        tails(level)
    events = draws.frozen.events + ([total.name] if total else [])
    start, alive = history.study.records.exit, ~history.ended
    study, span = history.study.of(np.flatnonzero(alive)), np.maximum(end - start, 1e-12)[alive]
    count = len(draws) if level is None else 3
    require_room(count * len(events) * len(risks) * len(start))
    # Long after the answer, a risk is nearly 1, which is costly to integrate and tells nothing.
    fewest = min(sum(hazard.constants.events) for hazard in draws.frozen.hazards)
    margin = min(1 + _MARGIN / np.sqrt(max(fewest, 1)), 2)
    beyond = 1 - (1 - risks.max(keepdims=True)) ** margin
    typical = Draws(draws.frozen, draws.typical[None])
    near = np.minimum(_reached(typical, study, beyond, span, None, None, True)[0].max(0), span)
    waits = _reached(draws, study, risks, near, level, total)
    if len(again := np.flatnonzero(np.isinf(waits).any((0, 1)) & (near < span))):
        waits[..., again] = _reached(draws, study.of(again), risks, span[again], level, total)
    found = np.full((*waits.shape[:2], len(start)), np.nan)
    found[..., alive] = waits
    found, levels = start + found, {"risk": risks[:, None].repeat(len(start), 1)}
    if level is None:
        flat = found.swapaxes(1, 2).reshape(count, -1)
        return each_draw(head_of(history, {"event": events}, levels), flat, "time")
    columns = dict(zip(("time", "lower", "upper"), found, strict=True))
    history = with_history_notes(draws.frozen, history)
    table = by_subject(history, {"event": events}, levels, columns | {"ahead": found[0] - start})
    late = pd.Series([f"not reached by {time:.4g}" for time in end.repeat(len(found[0]))])
    table["note"] = table["note"].mask(
        np.isinf(table["time"]), (table["note"] + "; " + late).str.removeprefix("; ")
    )
    return table
