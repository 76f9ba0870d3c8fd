import gc
import os
import tempfile

import matplotlib
import pytest
from matplotlib import pyplot as plt

matplotlib.use("agg")
gc.set_threshold(200_000, 50, 100)  # as the command line does
# One cache of compiled code for all workers and their subprocesses, and none in the user's home.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jointfit-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name


@pytest.fixture(autouse=True)
def _no_figures_left_open():
    yield
    plt.close("all")
