"""Filters of rows, CDISC's tables, and start-stop rows of no length."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import MARKER_TRUTH, model_of, small_study

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.data.study import RESPONSE

ROWS = {"visits": "PARAMCD == 'Y' & is.na(DTYPE)", "subjects": "PARAMCD == 'OS' & ITTFL == 'Y'"}


def adam_model(**options):
    return model_of(marker="AVAL ~ t + (t | id)", surv="AVAL, CNSR == 0", **options)


@pytest.fixture
def adam():
    visits, subjects = small_study()
    adlb = visits.rename(columns={"y": "AVAL"}).assign(PARAMCD="Y", DTYPE="")
    adlb = pd.concat(
        [adlb, adlb.assign(PARAMCD="W", AVAL=-adlb["AVAL"]), adlb[::5].assign(DTYPE="LOCF")]
    )
    adtte = subjects.assign(
        AVAL=subjects["end"], CNSR=1 - subjects["died"], PARAMCD="OS", ITTFL="Y"
    )
    adtte.loc[0, "ITTFL"] = "N"
    return adlb, pd.concat([adtte, adtte.assign(PARAMCD="PFS", AVAL=1)])


def test_filters_give_the_plain_study(adam):
    study, audit = assemble(adam_model(rows=ROWS), *adam)
    plain = assemble(model_of(), *(table[table["id"] > 1] for table in small_study()))[0]
    np.testing.assert_equal(study.records, plain.records)
    assert np.array_equal(*(s.markers["m"].visits.columns[RESPONSE] for s in (study, plain)))
    assert audit["(subjects)"]["rows left out by the filter"] == 41
    assert audit["m"]["rows left out by the filter"] == 200 + 40 + 5


def test_without_them_a_guard_gives_the_line(adam):
    with pytest.raises(jf.InputError, match=r"""rows = \{ subjects = "PARAMCD == 'OS'" \}"""):
        adam_model().audit(*adam)
    with pytest.raises(jf.InputError, match=r"39 row.*LOCF.*is.na\(DTYPE\)"):
        adam_model(rows=ROWS | {"visits": "PARAMCD == 'Y'"}).audit(*adam)
    with pytest.raises(jf.InputError, match="'y' matches nothing.*W, Y"):
        adam_model(rows=ROWS | {"visits": "PARAMCD == 'y'"}).audit(*adam)


def test_each_marker_may_have_its_own_filter_and_simulates_with_it(adam):
    one = adam_model(correlated=False)
    model = replace(
        one,
        markers={"m": one.markers["m"], "w": one.markers["m"]},
        rows=ROWS | {"visits": "DTYPE == ''", "m": "PARAMCD == 'Y'", "w": "PARAMCD == 'W'"},
    )
    m, w = (own.visits.columns[RESPONSE] for own in assemble(model, *adam)[0].markers.values())
    assert np.array_equal(m, -w)
    truth = {"m": MARKER_TRUTH, "w": MARKER_TRUTH}
    truth["death"] = {"Intercept": -2, "shape": 1, "x": 0, "value(m)": 0.5}
    study = model.simulate(small_study()[1][["id", "x"]], truth, visits=[0, 1], follow_up=3, seed=1)
    assert 2 * model.audit(*study[:2])["w"]["measurements used"] == len(study.visits)


@pytest.mark.parametrize(
    "rows",
    [
        [(0, 2, 0, 1), (2, 2, 1, 5)],
        [(0, 0, 0, 5), (0, 2, 1, 1)],
        [(0, 1, 0, 1), (1, 1, 0, 5), (1, 2, 1, 1), (2, 2, 0, 5)],
    ],
)
def test_a_row_of_no_length_is_merged_and_keeps_its_event(rows):
    visits, subjects = small_study(12)
    own = pd.DataFrame(rows, columns=["start", "end", "died", "x"]).assign(id=13)
    table = pd.concat([subjects.assign(start=0), own], ignore_index=True)
    study, audit = assemble(model_of(surv="start, end, died"), visits, table)
    assert [part[-1] for part in study.records] == [0, 2, 2, 0]
    assert study.covariates.fixed["x"][-1] == 1
    assert audit["(subjects)"]["rows of no length, merged"] == sum(r[0] == r[1] for r in rows)


@pytest.mark.parametrize("incomplete", ["error", "drop"])
def test_those_who_never_had_an_operation_are_not_dropped(incomplete):
    visits, subjects = small_study()
    subjects["operation"] = (subjects["end"] / 2).where(subjects["id"] % 3 == 0)
    model = model_of("I(t > operation)", incomplete=incomplete)
    with pytest.raises(jf.InputError, match="never happened, write Inf") as refusal:
        model.audit(visits, subjects)
    assert "drop" not in str(refusal.value)
    never = [model.constants(visits, subjects.fillna(value))["events"] for value in (np.inf, 9999)]
    assert never[0] == never[1]
