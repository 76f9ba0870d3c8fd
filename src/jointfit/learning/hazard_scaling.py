"""Scales of a hazard's terms and the bases of its smooths, from plausible trajectories."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jointfit.arrays.features import Features
from jointfit.catalog.backend import float64
from jointfit.catalog.splines import penalised_basis
from jointfit.data.study import Study
from jointfit.errors import InputError, listing
from jointfit.learning.pilot import Pilot
from jointfit.likelihood.hazard import hazard_parts, reader
from jointfit.likelihood.trajectory import subjects_given
from jointfit.spec.predictor import MAIN
from jointfit.spec.syntax import Node, literal
from jointfit.structure.constants import HazardConstants
from jointfit.structure.model import FrozenModel
from jointfit.terms.bases import MAX_BASIS
from jointfit.terms.coding import Column, Piece
from jointfit.terms.scaling import learn_scaling, override

_SHARES = np.array([0.1, 0.3, 0.5, 0.7, 0.9, 1.0])[:, None]  # of each subject's follow-up
_MOST_POINTS = 100_000


def scale_hazards(draft: FrozenModel, study: Study, pilot: Pilot) -> Iterator[HazardConstants]:
    """Arrays are [variant of the random effects, time, subject]; the last time is the exit."""
    form, records, features = draft.form, study.records, Features(draft, study)
    subject = np.flatnonzero(records.upper > records.entry)
    t = records.entry[subject] + _SHARES * (records.upper - records.entry)[subject]
    own, at = features.of(subject), features.at(subject, t, draft.spec.events)
    mean, factor = (part[..., subject] for part in pilot.effects.moments())
    offsets = np.concatenate([factor, -factor], 1).swapaxes(0, 1) * len(factor) ** 0.5
    if len(offsets) * t.size > _MOST_POINTS:  # two variants each will do
        turn = np.arange(len(subject)) % len(factor)
        offsets = np.stack([sign * offsets[turn, :, np.arange(len(subject))].T for sign in (1, -1)])
    values = np.append(pilot.values, np.zeros(form.scalars - len(pilot.values)))
    variants = mean + offsets if len(offsets) else [mean]
    readers = [reader(form, subjects_given(form, values, b, own), at) for b in variants]

    def read(node: Node) -> np.ndarray:
        with np.errstate(all="ignore"), float64():
            found = np.array([np.broadcast_to(one(node), t.shape) for one in readers], float)
        if (undefined := ~np.isfinite(found).all((0, 1))).any():
            raise InputError(
                f"'{node.text}' is undefined for plausible trajectories of subjects "
                f"{listing(study.ids[subject[undefined]])}. A trajectory is not bounded by its "
                "measurements: use a function that is defined everywhere, such as "
                "log(softplus(x)), or model the marker on the log scale."
            )
        return found

    shape = (len(readers), *t.shape)
    for k, hazard in enumerate(draft.hazards):
        name, predictor, where = hazard.name, hazard.predictors[MAIN], f"the hazard '{hazard.name}'"
        parts, rows = hazard_parts(form, name, at, read), iter(own.own[predictor.key])
        matrix = np.empty((len(hazard.columns), *shape))
        for column, part, product in zip(matrix, predictor.part_of, predictor.own, strict=False):
            column[:] = parts[part] * (next(rows) if product else 1.0)
        matrix = matrix.reshape(len(matrix), np.prod(shape))
        scaling = learn_scaling(hazard.columns, matrix, True, where)
        if len(hazard.strata) > 1:  # each stratum has an intercept of its own
            pieces = (Piece(hazard.spec.strata[0], 0),)
            strata = [Column(f"the stratum {suffix}", "", pieces) for suffix in hazard.strata[1:]]
            members = [np.broadcast_to(row, shape).ravel() for row in own.strata[name][1:]]
            learn_scaling(strata + hazard.columns, np.vstack([members, matrix]), True, where)
        override(scaling, hazard.spec.scaling, name)
        smooths = {}
        for node in hazard.spec.smooths:
            found = read(node.args[0])
            at_events = found[:, -1, records.cause[subject] == k]
            smooths[node.key] = _learn_smooth(node, found.ravel(), at_events.ravel())
        yield replace(hazard.constants, scaling=scaling, smooths=smooths)


def _learn_smooth(node: Node, values: np.ndarray, at_events: np.ndarray) -> dict[str, Any]:
    """A natural cubic spline, penalised for its curvature, over the trajectories' own range."""
    options = {key: literal(value) for key, value in node.keywords}
    count = options.get("k", 8.0)
    # The events hold the information, so they weigh as much as all the time at risk.
    grid = np.linspace(0.005, 0.995, 100)
    points = np.concatenate([np.quantile(part, grid) for part in (values, at_events) if len(part)])
    limits = options.get("range", [float(points.min()), float(points.max())])
    if not (isinstance(count, float) and count.is_integer() and 3 <= count <= MAX_BASIS):
        raise InputError(f"In '{node.text}', k must be a whole number from 3 to {MAX_BASIS}.")
    if (
        not isinstance(limits, list)
        or [type(v) for v in limits] != [float, float]
        or limits[0] >= limits[1]
    ):
        raise InputError(f"In '{node.text}', range must be c(low, high).")
    low, width = limits[0], limits[1] - limits[0]
    knots = np.linspace(0, 1, int(count))
    natural = np.linalg.svd(np.stack([np.ones(len(knots)), knots]))[2][
        2:
    ]  # linear beyond the last knot
    to_powers = np.zeros((len(knots), len(knots) + 2))
    to_powers[:2, :2], to_powers[2:, 2:] = np.eye(2), natural
    curvature = to_powers[:, 2:] @ (6 * np.maximum(np.linspace(0, 1, 401) - knots[:, None], 0))
    u = (points - low) / width
    basis = to_powers @ np.vstack([np.ones(len(u)), u, np.maximum(u - knots[:, None], 0) ** 3])
    penalised = penalised_basis(curvature @ curvature.T, basis, np.eye(len(knots))[:2])
    mixing = penalised @ to_powers
    mixing[:, 0] -= mixing[:, 1] * low / width
    mixing[:, 1:] /= [width, *[width**3] * len(knots)]
    information = ((penalised @ basis) ** 2).mean(1)
    return {
        "knots": (low + width * knots).tolist(),
        "mixing": mixing.tolist(),
        "information": information.tolist(),
    }
