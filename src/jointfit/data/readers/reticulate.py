"""R's missing values, in a table that the package reticulate has turned into a pandas one.

R stores the NA of a whole number as the smallest 32-bit integer, which reticulate passes on as a
number. It passes the NA of a logical column on as true.
"""

import sys

import pandas as pd

from jointfit.data.readers.sheet import Wants
from jointfit.errors import InputError

INTEGER_NA = -(2**31)
_AS_A_CELL = [INTEGER_NA, str(INTEGER_NA), f"{INTEGER_NA}.0"]  # the table may have been saved since


def without_integer_na(frame: pd.DataFrame) -> pd.DataFrame:
    """No value is lost, since R has no such integer and no study measures one."""
    frame = frame.copy(deep=False)
    for k in range(frame.shape[1]):
        cells = frame.iloc[:, k]
        if isinstance(cells.dtype, pd.CategoricalDtype):
            if codes := [level for level in cells.cat.categories if level in _AS_A_CELL]:
                frame.isetitem(k, cells.cat.remove_categories(codes).array)
        elif cells.dtype.kind in "if":
            if (missing := cells.eq(INTEGER_NA).to_numpy(bool, na_value=False)).any():
                exact = (
                    cells.astype("Int64") if cells.dtype.kind == "i" else cells
                )  # as ids must be
                frame.isetitem(k, exact.mask(missing).array)
        elif cells.dtype.kind in "OU":
            as_objects = cells.astype(object)
            if (missing := as_objects.isin(_AS_A_CELL)).any():
                frame.isetitem(k, as_objects.mask(missing, None).array)
    return frame


def require_no_lost_na(frame: pd.DataFrame, wants: Wants, title: str) -> None:
    """Nothing is left to tell a true from an NA by, so such a column has to come another way."""
    if "rpycall" not in sys.modules:  # the module by which reticulate lets Python call R
        return
    for name, cells in frame.items():
        if wants(str(name)) and cells.dtype == bool and cells.any():
            raise InputError(
                f"The column '{name}' of the {title} table is logical, and reticulate turns its "
                "NAs, if it has any, into TRUE. In R, apply as.integer() to it, or save the table "
                "with saveRDS() and give the file's name."
            )
