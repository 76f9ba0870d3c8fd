"""Input past each stated limit, and random input, must be refused quickly and in little memory.

python -m studies.limits [SECONDS_OF_FUZZING]
"""

import random
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import pandas as pd

import jointfit as jf

SECONDS, GIGABYTES = 5, 1
MODEL = """time = "t"
[markers.m]
formula = "y ~ {marker} + ({effects} | id)"
[events.death]
formula = "Surv(end, died) ~ {hazard}"
{more}
"""


def model_file(marker="t", effects="t", hazard="x + value(m)", more=""):
    return MODEL.format(marker=marker, effects=effects, hazard=hazard, more=more)


NAMES = [f"x{k}" for k in range(140)]
MARKERS = "".join(f'[markers.m{k}]\nformula = "y ~ t + (1 | id)"\n' for k in range(4000))
PAST_THE_LIMITS = {
    "at most 5000 characters": model_file(hazard="x + " * 40_000 + "x"),
    "nested at most 30 deep": model_file(hazard="I(" * 1500 + "x" + ")" * 1500),
    "at most 150 operations": model_file(hazard="x+" * 2000 + "x"),
    "at most 300 terms": model_file(hazard=f"({'+'.join(NAMES)})^140"),
    "expand to at most": model_file(hazard="*".join(NAMES)),
    "over 500 columns": model_file(marker="ns(t, 50):ns(x, 50):bs(t, 50):factor(id)"),
    "from 1 to 50": model_file(marker="ns(t, 1e9)"),
    "degree of at most 10": model_file(marker="poly(t, 50)"),
    "from 3 to 50": model_file(hazard="s(value(m), k=1e9)"),
    "1 to 50 of them": model_file(more="knots = 1000000000"),
    "at most 30 random effects": model_file(effects="ns(t, 50)"),
    "at most 30 markers": model_file(more=MARKERS),
    "limit of 200,000 bytes": model_file(more="#" * 50_000_000),
    "key of over 30 parts": model_file(more="a." * 90_000 + "a = 1"),
    "not valid TOML": model_file(more="knots = " + "[" * 90_000),
}
SEEDS = [
    model_file("ns(t, 2) * arm", "1", "strata(arm) + s(value(m), k=5) + I(area(m, window=2)^2)"),
    model_file("poly(t, 2) + offset(x)", hazard="factor(arm, ref='b'):slope(m, lag=1) + (x > 0)"),
    model_file(hazard="random(m, 'Intercept') + bs(t, 4):x + arm %in% c('a')", more="knots = [3]"),
    model_file(
        more='baseline = "weibull"\npriors = { x = "normal(0, 1)" }\nscaling = { x = [0, 1] }'
    ),
    'origin = 0\nmissing = { y = [-9, "n/a"] }\nwide = { y = "y*" }\nlong = ["a", "b"]\n'
    'dates = { origin = "d", unit = "days", columns = ["t"] }\n' + model_file(),
    model_file().replace("[events", 'lower = -1\nsigma = "~ arm"\nfamily = "gaussian"\n[events'),
]
_PIECE = re.compile(r"\w+|\W")
_EXTRA = ["1e308", "-1", "0", "1e-320", "9" * 400, "nan", "inf", "true", "[]", "{}", "1979-05-27"]
_EXTRA += ["exp(", "log(", "sqrt(", "expected(m)", "average(m)", "c()", "''", "\0", "é", "`", "!"]


def study(n=60):
    rng = np.random.default_rng(0)
    subjects = pd.DataFrame({"id": range(n), "end": rng.uniform(4, 8, n), "x": rng.normal(size=n)})
    subjects = subjects.assign(died=subjects["id"] % 2, arm=np.resize(["a", "b", "c"], n))
    visits = pd.DataFrame({"id": np.repeat(range(n), 3), "t": rng.uniform(0, 4, 3 * n)})
    return visits.assign(y=rng.normal(size=3 * n) + subjects["x"].repeat(3).to_numpy()), subjects


def attempt(text, path, tables):
    """The refusal, or None if the text is a model of these data. Anything else is a fault."""
    path.write_text(text, encoding="utf-8")
    try:
        jf.JointModel.from_toml(path).priors(*tables)
    except jf.InputError as error:
        return str(error)
    return None


def mutated(rng):
    pieces = _PIECE.findall(rng.choice(SEEDS))
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        other = _PIECE.findall(rng.choice(SEEDS))
        start, at = rng.randrange(len(other)), rng.randrange(len(pieces))
        new = rng.choice([[], [rng.choice(_EXTRA)], other[start : start + rng.choice([1, 1, 4])]])
        pieces[at : at + rng.choice([0, 1, 1, 3])] = new * rng.choice([1] * 9 + [300])
    return "".join(pieces)


def main(seconds="120"):
    def overdue(*_):
        raise SystemExit(f"Over {SECONDS} s on:\n{text[:2000]}")

    signal.signal(signal.SIGALRM, overdue)
    rng, tables, faults, tried, accepted = random.Random(1), study(), {}, 0, 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.toml"
        for expected, text in PAST_THE_LIMITS.items():
            signal.alarm(SECONDS)
            start, message = time.perf_counter(), attempt(text, path, tables)
            print(f"{time.perf_counter() - start:5.2f} s  {expected}")
            if expected not in (message or ""):
                faults[expected] = message
        end = time.monotonic() + float(seconds)
        while time.monotonic() < end:
            text, tried = mutated(rng), tried + 1
            signal.alarm(SECONDS)
            try:
                accepted += attempt(text, path, tables) is None
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                faults.setdefault(f"{place.filename}:{place.lineno}", f"{error!r}\n{text[:600]}")
        signal.alarm(0)
    unit = 1e9 if sys.platform == "darwin" else 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    print(*(f"FAULT {place}: {what}" for place, what in faults.items()), sep="\n")
    print(f"{tried} random files, {accepted} accepted, {len(faults)} faults; peak {peak:.2f} GB.")
    return int(bool(faults) or peak > GIGABYTES)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
