"""A data frame saved by R's saveRDS(). The file is parsed, and nothing in it is run."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jointfit.data.formats.sheet import LOST_ZONE, Labels, Sheet, Wants, numbered
from jointfit.errors import InputError


class _Labelled(NamedTuple):
    codes: pd.Series
    labels: Labels


def _plain(values: Any) -> pd.Series:
    if np.ndim(values) == 2 and np.shape(values)[1] == 1:  # as scale() leaves it
        values = np.ravel(values)
    if np.ndim(values) != 1 or isinstance(values, list):
        raise InputError(
            "A column that the model reads is a matrix or a list. Save it as a vector."
        )
    if isinstance(values, np.ma.MaskedArray):
        return pd.Series(np.ma.filled(values.astype(float), np.nan))
    return pd.Series(values)


def _labelled(values: Any, attributes: Mapping[str, Any]) -> _Labelled:
    """A column from the package haven, with SPSS's missing codes if it has them."""
    codes, labels = _plain(values), attributes.get("labels")
    missing = codes.isin(np.asarray(attributes.get("na_values", [])))
    if "na_range" in attributes:
        missing |= codes.between(*np.asarray(attributes["na_range"]))
    if labels is None:
        return _Labelled(codes.mask(missing), {})
    names = labels[labels.dims[0]].values
    return _Labelled(codes.mask(missing), dict(zip(labels.values.tolist(), names, strict=True)))


def _instants(values: Any, attributes: Mapping[str, Any]) -> pd.Series:
    zone = str(next(iter(attributes.get("tzone", [])), "")) or LOST_ZONE
    return pd.to_datetime(_plain(values), unit="s", utc=True).dt.tz_convert(zone)


_CLASSES = {
    "data.frame": lambda columns, _: ("data.frame", columns),
    "Date": lambda days, _: pd.to_datetime(_plain(days), unit="D"),
    "POSIXct": _instants,
    "haven_labelled": _labelled,
    # The package bit64 stores whole numbers in the bits of doubles.
    "integer64": lambda bits, _: pd.Series(bits.view("int64"), dtype="Int64").mask(
        bits.view("int64") == -(2**63)
    ),
}


def read_rds(path: Path, keeps: Wants) -> Sheet:
    import rdata

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="rdata")  # about classes such as tbl_df
        found = rdata.read_rds(
            path,
            constructor_dict={**rdata.conversion.DEFAULT_CLASS_MAP, **_CLASSES},
            default_encoding="utf-8",
        )
    if not (isinstance(found, tuple) and found[0] == "data.frame"):
        raise InputError(f"{path} does not hold a data frame. Save one with saveRDS().")
    columns = {str(name): values for name, values in found[1].items() if keeps(name)}
    labels = {name: v.labels for name, v in columns.items() if isinstance(v, _Labelled)}
    series = {name: v.codes if name in labels else _plain(v) for name, v in columns.items()}
    return Sheet(numbered(pd.DataFrame(series)), [str(name) for name in found[1]], labels)
