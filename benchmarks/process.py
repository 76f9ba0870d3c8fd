"""The time and memory of a whole process."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Process(NamedTuple):
    output: str
    seconds: float
    megabytes: float
    status: int


def measure(module, arguments, cache, checkout=None):
    """`checkout` holds another version of jointfit to run."""
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    if checkout:
        environment["PYTHONPATH"] = str(checkout / "src")
    command = [sys.executable, "-m", module, *map(str, arguments)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, status = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    if status and not output:
        raise SystemExit(f"{' '.join(command)} failed")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Process(output, seconds, peak, status)
