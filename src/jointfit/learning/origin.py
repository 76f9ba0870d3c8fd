"""When the hazard starts, if the model does not say."""

import numpy as np

from jointfit.catalog.splines import rounded
from jointfit.data.study import Records

_FEWEST_WHO_SHARE = 5  # subjects with one time of entry, for it to be nobody's own
# `rounded` keeps three digits of a width. These widths leave two digits of the study's length, and
# one of the entry itself.
_WIDTH_IN_LENGTHS = 10
_WIDTH_IN_ENTRIES = 100


def default_origin(records: Records) -> float:
    """The earliest entry, rounded down, since an export must not hold the youngest subject's age.

    It keeps two digits of the study's length, as in whole years for ages from 65 to 100. It also
    keeps its own first digit, so that it never becomes 0, where log(t) is undefined.
    """
    earliest = float(records.entry.min())
    length = float(records.upper.max()) - earliest
    shared_by = (records.entry == earliest).sum()
    if earliest <= 0 or length <= 0 or shared_by >= min(_FEWEST_WHO_SHARE, len(records.entry)):
        return earliest
    width = min(_WIDTH_IN_LENGTHS * length, _WIDTH_IN_ENTRIES * earliest)
    return min(earliest, float(rounded(earliest, width, np.floor)))
