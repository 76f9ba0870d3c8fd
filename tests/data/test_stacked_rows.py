"""A row for each endpoint, against the same study with a column for each."""

import numpy as np
import pandas as pd
import pytest
from support import at_parameters
from test_history_guards import illnesses, of_illness, recurrences

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.data.episodes import observed_episodes

FILTERS = {"illness": "PARAMCD == 'PFS'", "early": "PARAMCD == 'OS'", "late": "PARAMCD == 'OS'"}


def adtte(table):
    pfs = table.assign(
        PARAMCD="PFS", AVAL=table["onset"], CNSR=1 - table[["ill", "died"]].max(axis=1)
    )
    pfs["EVNTDESC"] = np.where(
        table["ill"], "Progression", np.where(table["died"], "Death", "Censored")
    )
    survival = table.assign(
        PARAMCD="OS", AVAL=table["end"], CNSR=1 - table["died"], EVNTDESC="Last seen"
    )
    other = survival.assign(PARAMCD="DOR", AVAL=np.nan)
    return pd.concat([pfs, survival, other])[["id", "PARAMCD", "AVAL", "CNSR", "EVNTDESC", "age"]]


def stacked_model(status="CNSR == 0 & EVNTDESC != 'Death'", rows=FILTERS):
    death = "Surv(AVAL, CNSR == 0) ~"
    events = {"illness": f"Surv(AVAL, {status}) ~ 1", "early": f"{death} 1", "late": f"{death} age"}
    return of_illness("age").update(events=events, rows=rows)


def assert_same_episodes(first, first_table, second, second_table):
    studies = assemble(first, first_table, None)[0], assemble(second, second_table, None)[0]
    for name in first.events:
        (a, a_events), (b, b_events) = (
            observed_episodes(model, study, name)
            for model, study in zip((first, second), studies, strict=True)
        )
        np.testing.assert_array_equal([*a, a_events], [*b, b_events])


def test_an_adtte_is_read_as_it_is():
    table = illnesses(100)
    assert_same_episodes(stacked_model(), adtte(table), of_illness("age"), table)


def test_stacked_rows_point_to_the_filter():
    rows = adtte(illnesses(100)).dropna(subset="AVAL")
    model = stacked_model(rows={})
    with pytest.raises(jf.InputError, match='rows = { illness = "PARAMCD == '):
        model.update(confirmed=["mixed_tests"]).audit(rows)
    visits = pd.DataFrame({"id": np.arange(100), "time": 0, "y": np.sin(np.arange(100))})
    with pytest.raises(jf.InputError, match='rows = { illness = "PARAMCD == '):
        model.update(markers={"m": "y ~ 1 + (1 | id)"}).audit(visits, rows)


def test_faults_of_stacked_rows_are_named():
    rows = adtte(illnesses(100))
    with pytest.raises(jf.InputError, match="EVNTDESC != 'Death'"):
        stacked_model("CNSR == 0").audit(rows)
    with pytest.raises(jf.InputError, match="No row has PARAMCD == 'PFS'.*subjects 7\\."):
        stacked_model().audit(rows.query("~(id == 7 & PARAMCD == 'PFS')"))
    with pytest.raises(jf.InputError, match="'Os' matches nothing"):
        stacked_model(rows=FILTERS | {"late": "PARAMCD == 'Os'"}).audit(rows)


def test_recurrences_stacked_above_a_terminal_event():
    flares = recurrences(60).rename(columns={"flare": "status"}).assign(strata="R")
    ends = flares.groupby("id").tail(1).assign(start=0.0, strata="T1", status=np.arange(60) % 2)
    record = "Surv(start, stop, status) ~ treated"
    events = {"flare": jf.Event(record, recurrent=True), "death": jf.Event(record)}
    model = jf.JointModel(events=events, rows={"flare": "strata == 'R'", "death": "strata == 'T1'"})
    plain = model.update(events={"death": "Surv(start, stop, died) ~ treated"}, rows={})
    died = flares.index.isin(ends.index[ends["status"] == 1]) * 1
    assert_same_episodes(model, pd.concat([flares, ends]), plain, flares.assign(died=died))


def test_competing_risks_with_a_row_for_each_cause():
    table = pd.DataFrame({"id": np.arange(60), "end": np.arange(1, 61), "cause": np.arange(60) % 3})
    rows = pd.concat(table.assign(CR=k, status=table["cause"] == k) for k in (1, 2))
    events = dict.fromkeys("ab", jf.Event("Surv(end, status) ~ 1"))
    model = jf.JointModel(events=events, rows={"a": "CR == 1", "b": "CR == 2"})
    causes = {"a": "Surv(end, cause == 1) ~ 1", "b": "Surv(end, cause == 2) ~ 1"}
    assert_same_episodes(model, rows, model.update(events=causes, rows={}), table)
    with pytest.raises(jf.InputError, match="'end' differs between the events' rows"):
        model.audit(rows.assign(end=rows["end"] + rows["CR"]))


def test_stacked_rows_are_simulated_and_predicted_from():
    truth = {name: {"Intercept": -1.0} for name in FILTERS}
    truth["late"] = {"Intercept": -0.5, "age": 0.0}
    people, model, plain = illnesses(100)[["id", "age"]], stacked_model(), of_illness("age")
    rows, table = (m.simulate(people, truth, follow_up=3, seed=1).subjects for m in (model, plain))
    assert_same_episodes(model, rows, plain, table)
    patient = pd.DataFrame({"id": [1], "age": 60, "onset": 0.5, "ill": 1, "end": 1, "died": 0})
    fit, when = at_parameters(model, [rows, None], truth), {"landmark": 1, "horizon": 2}
    risks = fit.predict(subjects=adtte(patient), **when)["risk"]
    assert risks.tolist() == pytest.approx([0, 0, 1 - np.exp(-np.exp(-0.5))], abs=1e-3)
    with pytest.raises(jf.InputError, match="has no PARAMCD"):
        fit.predict(subjects=adtte(patient).drop(columns="PARAMCD"), **when)
