"""Model files as people type them, past each limit, and at random."""

import random

import pytest

import jointfit as jf
from studies import limits

PLAIN = limits.model_file(more='baseline = "weibull"')


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"# Étude\n\n{PLAIN}".encode("cp1252"),
        PLAIN.replace("weibull", "Weibull").replace("formula", "Formula").encode(),
        PLAIN.replace("[markers", "[Markers").replace("time", "TIME").encode(),
    ],
    ids=["CR", "BOM", "UTF-16", "Windows", "capital values", "capital keys"],
)
def test_ways_of_saving_one_model(content, tmp_path):
    (tmp_path / "a.toml").write_text(PLAIN)
    (tmp_path / "b.toml").write_bytes(content)
    first, second = (jf.JointModel.from_toml(tmp_path / f"{name}.toml") for name in "ab")
    assert first == second


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace('"t"', "“t”"), "curly quote"),
        (PLAIN.replace(" = ", "\xa0= "), "no-break space"),
        (limits.model_file(hazard="arm == ‘a’"), "straight quotes"),
        (PLAIN + 'late_visits = "drop"', "move it above the first"),
        ('Time = "u"\n' + PLAIN, "one key twice"),
        ('functions = { f = "os.system" }\n' + PLAIN, "cannot define functions"),
        ('dates = { origin = "d", unit = "yeras" }\n' + PLAIN, "Did you mean 'years'"),
        (limits.model_file(more="knots = [3e-320]"), "must lie apart"),
        (limits.model_file(hazard="bs(t, knots=3e-320, boundary=c(0, 9))"), "knots"),
        ("missing = { xx = [9] }\n" + PLAIN, "Did you mean 'x'"),
        *((text, message) for message, text in limits.PAST_THE_LIMITS.items()),
    ],
    ids=lambda text: text[:30],
)
def test_refusals(text, message, tmp_path):
    assert message in limits.attempt(text, tmp_path / "model.toml", limits.study())


def test_a_damaged_model_file_is_a_model_or_a_clear_error(tmp_path):
    rng, tables = random.Random(0), limits.study(20)
    found = [limits.attempt(limits.mutated(rng), tmp_path / "m.toml", tables) for _ in range(500)]
    assert 0 < found.count(None) < len(found)
