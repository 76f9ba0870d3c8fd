"""How the subjects were sampled: each one's weight, and the cluster that holds them.

A subject's sampling weight is how many of the population they stand for, up to a common factor:
one over their chance of being sampled (Horvitz and Thompson 1952), or of getting their treatment.
Subjects of one cluster may be correlated, and those of different clusters are independent.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from jointfit.data.cleaning.cells import read_ids
from jointfit.data.sources import Linked, Sources, one_per_group
from jointfit.data.study import Study
from jointfit.data.wanted import Use, Wanted
from jointfit.errors import InputError, unknown
from jointfit.spec.expression import is_text
from jointfit.spec.model import ModelSpec

# A variance from C clusters has C − 1 degrees of freedom at best. With fewer clusters than this, a
# 95% interval that takes it as known covers less than about 93% of the time.
FEWEST_CLUSTERS = 20


def with_design_columns(wanted: Wanted) -> Wanted:
    """Only a whole sample has them. A new patient needs neither."""
    uses = {wanted.spec.weights: {Use.NUMBER}, wanted.spec.cluster: {Use.ID}}
    return replace(wanted, uses={name: use for name, use in uses.items() if name} | wanted.uses)


def _holders(name: str, sources: Sources, required: bool) -> list[Linked]:
    tables = (sources.subjects, *sources.visits.values())
    holders = [linked for linked in tables if name in linked.table]
    if required and not holders:
        table = sources.subjects.table
        raise unknown(f"column in {table.title}", name, table.header)
    return holders


def read_weights(spec: ModelSpec, sources: Sources, required: bool) -> np.ndarray | None:
    """None if the model has none, or if they are not `required` and no table has them."""
    name = spec.weights
    if name is None or not (holders := _holders(name, sources, required)):
        return None
    columns = [table.values(name) for table, _ in holders]
    if any(map(is_text, columns)):
        raise InputError(f"The weights, '{name}', hold text. Give each subject a number above 0.")
    owner = np.concatenate([subject for _, subject in holders])
    weights, changing = one_per_group(np.concatenate(columns), owner, len(sources.ids))
    sources.refuse(
        changing,
        f"The weight '{name}' changes within a subject",
        "A weight multiplies a subject's whole likelihood, so give each subject one. Weights that "
        "change with time are not supported.",
    )
    sources.refuse(
        np.flatnonzero((weights < 0) | np.isinf(weights)),
        f"The weight '{name}' is negative or infinite",
        "A weight is how many a subject stands for. Correct it.",
    )
    sources.refuse(
        np.flatnonzero(weights == 0),
        f"The weight '{name}' is 0",
        "If they are not in the sample, leave them out by setting "
        f'rows = {{ subjects = "{name} > 0" }} in the model.',
    )
    sources.require_complete(name, weights, np.arange(len(weights)))
    return weights


def read_clusters(spec: ModelSpec, sources: Sources, required: bool) -> np.ndarray | None:
    """A number for each subject's cluster. None if each subject is their own."""
    name = spec.cluster
    if name is None or not (holders := _holders(name, sources, required)):
        return None
    _require_named_subjects(spec, sources)
    cells = np.concatenate([read_ids(table.cells(name)) for table, _ in holders])
    owner = np.concatenate([subject for _, subject in holders])
    clusters, several = one_per_group(cells, owner, len(sources.ids))
    sources.refuse(
        several,
        f"One '{spec.roster_id}' appears in more than one '{name}'",
        f"A cluster holds whole subjects. If ids start again in each {name}, paste the two "
        "together into a new id, in every table.",
    )
    sources.require_complete(name, clusters, np.arange(len(clusters)))
    return np.asarray(pd.factorize(clusters)[0])


def _require_named_subjects(spec: ModelSpec, sources: Sources) -> None:
    """With no id column each row is a subject, which rows that have a start may not be."""
    header = [str(column).strip().casefold() for column in sources.subjects.table.header]
    if not spec.markers and spec.surv.entry and spec.roster_id.casefold() not in header:
        raise InputError(
            f"The table has no '{spec.roster_id}', so cluster({spec.cluster}) could be the subject "
            f'or a group of subjects. If it is the subject, set subject_id = "{spec.cluster}" in '
            "the model. Otherwise add a column of ids."
        )


def cluster_numbers(study: Study) -> np.ndarray:
    """Each subject's cluster, numbered from 0 with no gaps. With none, each is their own."""
    if study.clusters is None:
        return np.arange(len(study))
    return np.asarray(pd.factorize(study.clusters)[0])


def require_enough_clusters(spec: ModelSpec, study: Study) -> None:
    if spec.sandwich_option and (count := cluster_numbers(study).max() + 1) < FEWEST_CLUSTERS:
        column = spec.cluster or spec.roster_id
        remedy = f" Write factor({column}), strata({column}) or (1 | {column}) instead."
        raise InputError(
            f"'{column}' has {count} level(s), and the sandwich covariance needs "
            f"{FEWEST_CLUSTERS}, or its intervals would be too narrow.{remedy * bool(spec.cluster)}"
        )


def effective_size(weights: np.ndarray) -> float:
    """Kish's (1965): so many equal weights would give a mean the same variance."""
    return float(weights.sum() ** 2 / (weights @ weights))


def representative(weights: np.ndarray, count: int) -> np.ndarray:
    """So many positions, each about as often as its share of the weight: systematic sampling."""
    totals = np.cumsum(weights)
    return np.asarray(np.searchsorted(totals, (np.arange(count) + 0.5) / count * totals[-1]))


def median(values: np.ndarray, weights: np.ndarray | None) -> float:
    if weights is None:
        return float(np.median(values))
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
