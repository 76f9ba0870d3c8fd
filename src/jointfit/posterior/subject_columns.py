"""Expressions of subjects' columns, for choosing groups after a fit."""

import numpy as np
import pandas as pd

from jointfit.data.clock import subject_times
from jointfit.data.opening import open_table
from jointfit.data.profile import spellings
from jointfit.data.sources import chosen_rows, one_per_group
from jointfit.data.table import TableLike
from jointfit.data.wanted import Wanted
from jointfit.errors import InputError, listing, unknown
from jointfit.posterior.posterior import Posterior
from jointfit.spec.expression import (
    checked_expression,
    columns_in,
    compared_texts,
    is_text,
    labels,
    on_columns,
)


def subject_values(posterior: Posterior, text: str, subjects: TableLike | None) -> np.ndarray:
    """One value for each subject. The fit holds the model's columns; `subjects` may add others."""
    spec, study = posterior.frozen.spec, posterior.study
    node = checked_expression(text, spec.functions)
    columns = {
        name: values
        for marker in study.markers.values()
        for name, values in marker.covariates.fixed.items()
        if not pd.isna(values).any()
    }
    columns |= study.covariates.fixed | study.outcomes
    if subjects is not None:  # the fit may hold a column's codes, where the file has its labels
        compared = {name for _, name, _ in compared_texts(node)}
        columns = {n: v for n, v in columns.items() if n not in compared or is_text(v)}
    for name in (name for name in columns_in(node) if name not in columns):
        if subjects is None and (same := spellings(name, columns)):
            columns[name] = columns[same[0]]
            continue
        if subjects is None:
            raise InputError(
                f"{unknown('column in the fit', name, columns)} For any other, give the subjects "
                "table too."
            )
        wanted = Wanted.for_expression(spec, node)
        table = open_table(subjects, "subjects", wanted)
        table, ids = chosen_rows(wanted, table, "subjects").identified(spec.roster_id)
        position = pd.Index(study.ids, dtype=object).get_indexer(ids)
        known = position >= 0
        columns[name], varying = one_per_group(
            subject_times(spec, table, name)[known], position[known], len(study)
        )
        if len(bad := np.union1d(varying, np.flatnonzero(pd.isna(columns[name])))):
            raise InputError(
                f"'{name}' needs exactly one value for each of the subjects "
                f"{listing(study.ids[bad])}."
            )
    for comparison, name, level in compared_texts(node):
        if level not in (present := set(labels(columns[name]))):
            raise InputError(
                f"In {comparison.text}, '{level}' matches nothing: the values are "
                f"{listing(sorted(present))}."
            )
    values = np.broadcast_to(on_columns(node, columns.__getitem__, spec.functions), len(study))
    if not is_text(values) and not np.isfinite(values).all():
        raise InputError(
            f"'{text}' is undefined for subjects {listing(study.ids[~np.isfinite(values)])}."
        )
    return values


def subject_groups(
    posterior: Posterior, by: str | None, subjects: TableLike | None
) -> dict[str, np.ndarray]:
    """Everyone, and then each level of `by`, as masks over the subjects."""
    groups = {"all": np.ones(len(posterior.study), bool)}
    if by is not None:
        levels = labels(subject_values(posterior, by, subjects))
        if len(set(levels)) > 20:
            raise InputError(
                f"'{by}' has over 20 values. Group by categories, or by a comparison such as {by} "
                "> 50."
            )
        groups |= {f"{by} = {level}": levels == level for level in sorted(set(levels))}
    return groups
