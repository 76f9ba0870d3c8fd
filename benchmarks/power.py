"""Time 200 replicates of a trial of 400 subjects, in this process or on a local Dask cluster.

python -m benchmarks.power [--dask] [--replicates N]
"""

import argparse
import os
import tempfile
import time
from contextlib import ExitStack

from studies.common import VISITS
from studies.trials import MODEL, truth

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dask", action="store_true")
    parser.add_argument("--replicates", type=int, default=200)
    options, executor, start = parser.parse_args(), None, time.perf_counter()
    with ExitStack() as stack:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        if options.dask:
            from distributed import Client

            cluster = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
            executor = stack.enter_context(Client(host="127.0.0.1", **cluster)).get_executor()
        plan = {"of": "treated", "visits": VISITS, "follow_up": 8, "accrual": 3, "events": 150}
        table = MODEL.power(
            400, truth(0), replicates=options.replicates, executor=executor, progress=False, **plan
        )
    print(table.round(3).to_string(), f"{time.perf_counter() - start:.0f} s", sep="\n")
