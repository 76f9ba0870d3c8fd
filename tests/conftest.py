import gc
import os
import tempfile

import matplotlib

matplotlib.use("agg")
gc.set_threshold(200_000, 50, 100)  # as the command line does
# One cache of compiled code for all workers and their subprocesses, and none in the user's home.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jointfit-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
