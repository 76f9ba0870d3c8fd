"""Columns computed from a subject's events, and histories with a part missing."""

import numpy as np
import pandas as pd
import pytest
from support import MODELS, at_parameters

import jointfit as jf


def recurrences(n=150, seed=1):
    """Start-stop rows from a Poisson process with a frailty, which no history affects."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(n):
        end, age, before = rng.uniform(2, 4), rng.normal(60, 10), rng.poisson(2)
        times = np.sort(rng.uniform(0, end, rng.poisson(end * rng.gamma(2, 0.35))))
        for k, (start, stop) in enumerate(zip([0, *times], [*times, end], strict=True)):
            rows.append((subject, start, stop, int(stop < end), k + 1, age, before, len(times)))
    names = ["id", "start", "stop", "flare", "enum", "age", "before", "total"]
    table = pd.DataFrame(rows, columns=names)
    return table.assign(treated=table["id"] * 2 // n, lab=rng.normal(size=len(table)))


def of_flares(terms, **options):
    event = jf.Event(f"Surv(start, stop, flare) ~ {terms}", "exponential", recurrent=True)
    return jf.JointModel(events={"flare": event}, **options)


def illnesses(n=300, seed=1):
    rng = np.random.default_rng(seed)
    onset, early, late = rng.exponential([[2], [8], [2]], (3, n))
    close = rng.uniform(3, 5, n)
    ill = onset < np.minimum(early, close)
    death = np.where(ill, onset + late, early)
    end = np.minimum(death, close)
    columns = {"onset": np.where(ill, onset, end), "ill": ill * 1, "end": end}
    return pd.DataFrame({"id": np.arange(n), "died": (death < close) * 1} | columns).assign(
        age=rng.normal(60, 10, n)
    )


def as_rows(table):
    fate = np.where(table["died"], "dead", "no")
    well = table.assign(start=0.0, stop=table["onset"], to=np.where(table["ill"], "ill", fate))
    ill = table.assign(start=table["onset"], stop=table["end"], to=fate)[table["ill"] == 1]
    return pd.concat([well.assign(state="well"), ill.assign(state="ill")], ignore_index=True)


def of_illness(terms, in_rows=False, **options):
    onset, death = "Surv(onset, ill)", "Surv(end, died)"
    if in_rows:
        onset, death = (f"Surv(start, stop, to == '{state}')" for state in ("ill", "dead"))
    events = {
        "illness": jf.Event(f"{onset} ~ 1", "exponential", transition=["well", "ill"]),
        "early": jf.Event(f"{death} ~ 1", "exponential", transition=["well", "dead"]),
        "late": jf.Event(f"{death} ~ {terms}", "exponential", transition=["ill", "dead"]),
    }
    return jf.JointModel(events=events, **options)


@pytest.mark.parametrize(
    "copy",
    [
        "onset",
        "onset * ill",
        "(12 * onset).round(1)",
        "log(onset)",
        "age + onset",
        "(onset < 1) * 1",
    ],
)
def test_a_copied_time_of_illness_is_doubted(copy):
    table = illnesses()
    table["copied"] = table.eval(copy, engine="python")
    with pytest.raises(jf.InputError, match=r"(?s)'copied'.*time_of\(illness\).*follows_history"):
        of_illness("age + copied").audit(table)


def test_a_rows_start_points_to_the_time_of_illness_and_not_to_the_clock():
    with pytest.raises(jf.InputError, match=r"'start'.*time_of\(illness\)") as refusal:
        of_illness("start", in_rows=True).audit(as_rows(illnesses()))
    assert "I(time)" not in str(refusal.value)


@pytest.mark.parametrize(
    ("term", "column", "pointer"),
    [
        ("factor(x)", "enum.clip(1, 4)", "previous"),
        ("x", "enum", "previous"),
        ("x", "(enum > 1) * 1", "previous"),
        ("x", "before + enum - 1", "previous"),
        ("x", "365.25 * start", "time_of"),
    ],
)
def test_a_column_that_follows_the_recurrences_is_doubted(term, column, pointer):
    table = recurrences()
    table["x"] = table.eval(column, engine="python")
    with pytest.raises(jf.InputError, match=rf"(?s)'x'.*{pointer}\(flare\).*follows_history: x"):
        of_flares(term).audit(table)
    of_flares(term, confirmed=["follows_history: x"]).audit(table)


@pytest.mark.parametrize(
    "column",
    ["enum - 1 + flare", "before + enum + flare", "total", "(total > 1) * 1", "total - enum"],
)
def test_a_count_that_knows_the_future_is_doubted(column):
    table = recurrences()
    with pytest.raises(jf.InputError, match=r"(?s)'x'.*previous\(flare\).*copy_of_outcome: x"):
        of_flares("x").audit(table.assign(x=table.eval(column, engine="python")))


@pytest.mark.parametrize("n", [15, 40, 150])
def test_ordinary_histories_pass(n):
    for seed in range(3):
        of_flares("treated + age + before + lab + previous(flare)").audit(recurrences(n, seed))
        of_illness("age + time_of(illness)").audit(illnesses(4 * n, seed))


def test_the_bundled_histories_pass():
    of_flares("interferon").audit(jf.datasets.cgd().rename(columns={"infection": "flare"}))
    jf.JointModel.from_toml(MODELS / "oak_states.toml").audit(*jf.datasets.oak())


def test_a_file_of_only_the_events_is_doubted():
    table = recurrences()
    for kept in ("flare == 1", "flare == 1 | total == 0"):
        with pytest.raises(jf.InputError, match="Add a last row with no event.*\n.*ends_in_events"):
            of_flares("treated").audit(table.query(kept))
    for most in (1, 2):  # a study that follows each subject up to so many events
        of_flares("treated").audit(table[table["enum"] <= most + 1])


def test_scans_that_stop_early_are_doubted():
    table = illnesses()

    def scanned_until(last_scan):
        seen = table["onset"] <= last_scan
        return table.assign(onset=np.minimum(table["onset"], last_scan), ill=table["ill"] * seen)

    with pytest.raises(jf.InputError, match="taken to stay 'well'.*\n.*unseen_transition: illness"):
        of_illness("age").audit(scanned_until(1.0))
    of_illness("age").audit(scanned_until(np.maximum(table["end"] - 0.1, 0)))


def test_a_state_that_contradicts_the_events_is_refused():
    rows, model = as_rows(illnesses()), of_illness("1", in_rows=True, initial_state="state")
    assert model.audit(rows)["illness"]["events"] == (rows["to"] == "ill").sum()
    model.audit(rows.assign(state="well"))  # the first state, repeated
    first = rows.index[rows["to"] == "ill"][0]
    rows.loc[first, "to"] = "no"
    with pytest.raises(jf.InputError, match=f"'state' is 'ill'.*'well'.*subjects {first}\\."):
        model.audit(rows)


@pytest.mark.parametrize("cell", ["il", "ill", None])
def test_a_bad_cell_of_from_is_named(cell):
    rows = as_rows(illnesses(60))
    ways = pd.DataFrame({"state": ["well", "well", "ill"], "way": ["ill", "dead", "dead"]})
    rows = rows.merge(ways).eval("status = to == way").drop(columns="to")
    rows = rows.rename(columns={"state": "from", "way": "to"})
    names = ("illness", "early", "late")
    model = of_illness("1").update(events=dict.fromkeys(names, "Surv(start, stop, status) ~ 1"))
    model.audit(rows)
    rows.loc[0, "from"] = cell
    with pytest.raises(jf.InputError, match=f"'from' is '?{cell or 'empty'}.*subjects 0\\."):
        model.audit(rows)
    rows.loc[rows["id"] < 9, "from"] = "Well"
    with pytest.raises(jf.InputError, match="'from' is 'Well', which is none of the states"):
        model.audit(rows)


def test_a_late_entrant_who_is_already_ill_has_no_time_of_illness():
    rows = as_rows(illnesses()).query("~(id < 30 & to == 'ill')")
    options = {"in_rows": True, "initial_state": "state"}
    with pytest.raises(jf.InputError, match="before the entry.*\n.*unknown_onset"):
        of_illness("time_of(illness)", **options).audit(rows)
    seen = "I(previous(illness) > 0)"
    of_illness(f"{seen} + {seen}:time_of(illness)", **options).audit(rows)
    with pytest.raises(jf.InputError, match="during that stay.*\n.*unknown_onset: late"):
        of_illness("1", **options).update(events={"late": {"clock": "reset"}}).audit(rows)


def test_robust_errors_go_with_any_history():
    of_flares("treated + cluster(id)").audit(recurrences(40))
    of_flares("treated + cluster(id) + (1 | id)").audit(recurrences(40))
    of_illness("age + cluster(id)").audit(illnesses())


@pytest.mark.parametrize(
    ("term", "is_capped"), [("previous(flare)", True), ("pmin(previous(flare), 2)", False)]
)
def test_the_cap_on_a_count_is_noted(term, is_capped):
    table = recurrences(40).query("enum <= 4")
    truth = {"flare": {"Intercept": -2, term: 0.1}}
    patients = pd.DataFrame({"id": [1] * 6 + [2], "start": np.arange(7) / 6, "flare": 1})
    patients["stop"] = np.append(patients["start"][1:], 1)
    patients.loc[6, "start"] = 0
    risks = at_parameters(of_flares(term), [table, None], truth).predict(
        subjects=patients, landmark=1, horizon=2
    )
    count = 3 if is_capped else 2
    assert risks["risk"][0] == pytest.approx(1 - np.exp(-np.exp(-2 + 0.1 * count)), abs=1e-3)
    assert ["capped at 3" in note for note in risks["note"]] == [is_capped, False]
