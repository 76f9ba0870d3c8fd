"""Recurrences, states and centres at fixed parameters, against SciPy."""

import numpy as np
import pandas as pd
import pytest
from histories import CASES, followed, grid_of_effects, model_of, study_of, table_of, truth_of
from scipy import integrate, stats
from support import MODELS, Likelihood, small_study

import jointfit as jf
from jointfit.likelihood.population import centre_precision, constrain, unconstrain
from jointfit.simulate.parameter_values import from_names
from jointfit.structure.coordinates import CentreSite

# A gap follows the first flare, another follows nothing, and one row is split for no reason.
FLARES = [
    (0, 0.4, "flare"),
    (0.7, 1.1, "no"),
    (1.1, 1.3, "flare"),
    (1.3, 1.8, "no"),
    (2.0, 2.1, "flare"),
]
STATES = [(0, 0.5, "no"), (0.5, 0.9, "ill"), (0.9, 1.7, "no")]
HISTORIES = {
    "states": [[*STATES, (1.7, 2.5, "dead")], [(0, 1.2, "dead")], STATES],
    "reversible": [
        [*STATES, (1.7, 2, "well"), (2, 2.2, "ill"), (2.2, 3, "dead")],
        [(0, 1.2, "dead")],
    ],
    "recurrent": [[*FLARES, (2.1, 3, "death")], FLARES, [(0, 2, "no")]],
    "two clocks": [
        [(0, 0.4, "flare"), (0.6, 1, "ill"), (1, 1.5, "flare"), (1.5, 2, "dead")],
        [(0, 1, "dead")],
    ],
}
SAME = {
    "reset states": "states",
    "renewal": "recurrent",
    "counted": "recurrent",
    "counted in states": "two clocks",
}


def tables(histories):
    subjects = pd.concat(table_of(rows, k + 1) for k, rows in enumerate(histories))
    ids = subjects["id"].unique()
    return pd.DataFrame({"id": ids, "t": 0.0, "y": np.linspace(0, 1, len(ids))}), subjects


def case_of(hazards, data, model=None):
    model = model or model_of(hazards)
    case = Likelihood(model, *data, model.constants(*study_of(hazards, 60)[:2]))
    return case, from_names(case.frozen, truth_of(hazards))


@pytest.mark.parametrize("name", CASES)
def test_hand_built_histories(name):
    hazards, histories = CASES[name], HISTORIES[SAME.get(name, name)]
    case, values = case_of(hazards, tables(histories))
    b = np.random.default_rng(0).normal(size=(2, len(histories)))
    expected = [followed(hazards, rows, *own)[0] for rows, own in zip(histories, b.T, strict=True)]
    assert case.records(values, b[: case.form.effects]) == pytest.approx(expected, abs=1e-7)


def test_three_layouts_are_one_study():
    (visits, rows), model = tables(HISTORIES["states"]), model_of(CASES["reset states"])
    visits = pd.concat([visits, visits.assign(t=0.3, y=[1, 0, 3])])
    wide = pd.DataFrame(
        {
            "id": [1, 2, 3],
            "onset": [0.9, 1.2, 0.9],
            "ill": [1, 0, 1],
            "end": [2.5, 1.2, 1.7],
            "died": [1, 1, 0],
        }
    )
    mstate = pd.DataFrame(
        [
            (k, source, target, start, stop, int(target == reached))
            for k, source, start, stop, reached in [
                (1, "well", 0, 0.9, "ill"),
                (1, "ill", 0.9, 2.5, "dead"),
                (2, "well", 0, 1.2, "dead"),
                (3, "well", 0, 0.9, "ill"),
                (3, "ill", 0.9, 1.7, None),
            ]
            for target in ["ill", "dead"][source == "ill" :]
        ],
        columns=["id", "from", "to", "Tstart", "Tstop", "status"],
    )
    found = []
    for table, records in [
        (rows, ["start, stop, to == 'ill'", *["start, stop, to == 'dead'"] * 2]),
        (wide, ["onset, ill", "end, died", "end, died"]),
        (mstate[::-1], ["Tstart, Tstop, status"] * 3),
        (mstate, [f"Tstart, Tstop, status == 1 & to == '{to}'" for to in ("ill", "dead", "dead")]),
    ]:
        events = {
            name: f"Surv({own}) ~ value(m)" for name, own in zip(model.events, records, strict=True)
        }
        own = model.update(events=events)
        case = Likelihood(own, visits, table)
        values = from_names(case.frozen, truth_of(CASES["reset states"]))
        found.append(case.records(values, np.array([[0.3, -0.2, 1.0]])))
        assert own.audit(visits, table).transitions().to_dict("index") == {
            "well": {"ill": 2, "dead": 1, "(censored)": 0},
            "ill": {"ill": 0, "dead": 1, "(censored)": 1},
        }
    for records in found[1:]:
        assert records == pytest.approx(found[0], abs=1e-12)


@pytest.mark.parametrize("name", ["renewal", "reversible"])
def test_splitting_rows_changes_nothing(name):
    visits, rows, *_ = study_of(CASES[name], 40)
    middle, model = (rows["start"] + rows["stop"]) / 2, model_of(CASES[name])
    split = pd.concat([rows.assign(stop=middle, to="no"), rows.assign(start=middle)])
    whole, cut = (Likelihood(model, visits, table) for table in (rows, split))
    assert cut.frozen.constants == whole.frozen.constants
    values, b = from_names(whole.frozen, truth_of(CASES[name])), np.ones((whole.form.effects, 40))
    np.testing.assert_array_equal(cut.records(values, b), whole.records(values, b))


def test_competing_risks_written_as_transitions():
    model = jf.JointModel.from_toml(MODELS / "pbc_competing.toml")
    states = model.update(events={name: {"transition": ["waiting", name]} for name in model.events})
    plain, moved = (Likelihood(own, *jf.datasets.pbc()) for own in (model, states))
    assert [p.prior for p in moved.frozen.parameters] == [p.prior for p in plain.frozen.parameters]
    rng = np.random.default_rng(0)
    values, b = (
        plain.values({}) + 0.02 * rng.normal(size=plain.form.size),
        0.1 * rng.normal(size=(2, 312)),
    )
    assert moved.records(values, b) == pytest.approx(plain.records(values, b), abs=1e-12)


def test_late_entry_in_either_state():
    hazards = CASES["reset states"]
    histories = [[(0.8, 1.5, "ill"), (1.5, 2, "dead")], [(1.2, 3, "no")], [(0, 1, "dead")]]
    first, (visits, rows) = ["well", "ill", "well"], tables(histories)
    model, rows["first"] = (
        model_of(hazards, initial_state="first", origin=0, confirmed=["unknown_onset"]),
        np.array(first)[rows["id"] - 1],
    )
    training = study_of(hazards, 60)
    constants = model.constants(training.visits, training.subjects.assign(first="well"))
    found = model.log_likelihood(visits, rows, parameters=truth_of(hazards), constants=constants)
    b, v, weights = grid_of_effects()
    for k, own in enumerate(histories):
        whole, divisor = (
            np.exp(followed(hazards, part, b, v, first[k])[0])
            for part in (own, [(0, own[0][0], "no")])
        )
        expected = (
            weights @ (whole * stats.norm.pdf(visits["y"][k], 0.5 + b, 0.5)) / (weights @ divisor)
        )
        assert found["log_likelihood"][k] == pytest.approx(np.log(expected), abs=2e-4)


def test_an_outcome_that_was_watched_for_a_shorter_time():
    events = {
        "onset": jf.Event("Surv(scan, ill) ~ 1", "exponential", transition=["well", "ill"]),
        "early": jf.Event("Surv(end, died) ~ 1", "exponential", transition=["well", "dead"]),
    }
    subjects = pd.DataFrame({"scan": [1.0, 2.0], "ill": [0, 1], "end": [3.0, 5.0], "died": [1, 0]})
    case = Likelihood(jf.JointModel(events=events), subjects)
    values = case.values({"onset:Intercept": np.log(0.2), "early:Intercept": np.log(0.1)})
    expected = [np.log(0.1) - 0.2 * 1 - 0.1 * 3, np.log(0.2) - 0.3 * 2]
    assert case.records(values, np.zeros((0, 2))) == pytest.approx(expected)


def test_a_piecewise_baseline_jumps_on_its_own_clock():
    event = jf.Event(
        "Surv(start, stop, to == 'flare') ~ 1",
        "piecewise",
        knots=[0.3],
        recurrent=True,
        clock="reset",
    )
    case = Likelihood(jf.JointModel(events={"flare": event}), table_of(FLARES))
    values = case.values({"flare:baseline[2]": np.log(3)})
    # The clock runs 0 to 0.4, then 0 to 0.6, then 0 to 0.5 and 0.7 to 0.8.
    expected = 3 * np.log(3) - 3 * 0.3 - 3 * (0.1 + 0.3 + 0.2 + 0.1)
    assert case.records(values, np.zeros((0, 1))) == pytest.approx([expected])


@pytest.fixture(scope="module")
def in_centres():
    visits, subjects = small_study(12)
    subjects["site"] = np.array(list("ABCDEF"))[np.arange(12) // 2]
    marker = jf.Marker("y ~ t + (1 | id) + (t | site)")
    event = jf.Event("Surv(end, died) ~ value(m) + (x | site)", "exponential")
    model = jf.JointModel({"m": marker}, {"death": event}, "t")
    return model, visits, subjects, Likelihood(model, visits, subjects).frozen


def test_subjects_in_centres(in_centres):
    model, visits, subjects, frozen = in_centres
    values = constrain(
        frozen.form,
        frozen.coordinates,
        0.5 * np.random.default_rng(1).normal(size=frozen.form.size),
    ).values
    given = {name: {} for name in model.submodels}
    for p, value in zip(frozen.parameters, values, strict=True):
        given[p.submodel][p.term] = value
    m, death = given["m"], given["death"]
    assert "cor(Intercept, t | site)" in m
    found = model.log_likelihood(visits, subjects, parameters=given)["log_likelihood"]
    for row, mine in zip(subjects.itertuples(), found, strict=True):
        own, at = visits[visits["id"] == row.id], f" | site[{row.site}]"
        slope = m["t"] + m["t" + at]
        level = death["Intercept"] + death["Intercept" + at] + death["x" + at] * row.x

        def density(b, own=own, at=at, slope=slope, level=level, row=row):
            start, rate = m["Intercept"] + m["Intercept" + at] + b, death["value(m)"] * slope
            first = np.exp(level + death["value(m)"] * start)
            record = (first * np.exp(rate * row.end)) ** row.died * np.exp(
                -first * np.expm1(rate * row.end) / rate
            )
            measured = stats.norm.pdf(own["y"], start + slope * own["t"], m["sigma"]).prod()
            return record * measured * stats.norm.pdf(b, 0, m["sd(Intercept)"])

        expected = integrate.quad(density, -10, 10, epsabs=0, points=np.arange(-6, 7))[0]
        assert mine == pytest.approx(np.log(expected), abs=2e-4)


def test_the_centres_coordinates_keep_the_density(in_centres):
    frozen, rng = in_centres[-1], np.random.default_rng(2)
    form, flat = frozen.form, frozen.coordinates
    root = rng.normal(size=(6, 4, 4))
    site = CentreSite((root @ root.mT).T, *(rng.normal(size=x.shape) for x in flat.centres[1:]))
    shaped, theta = flat._replace(centres=site), 0.5 * rng.normal(size=(3, form.size))
    found = constrain(form, shaped, theta)
    assert unconstrain(form, shaped, found.values) == pytest.approx(theta)
    none = constrain(form, flat._replace(centres=None), theta[0]).log_adjustment
    u, w = found.values[0, form.population :], np.eye(form.size)[form.population :]
    jacobian = constrain(form, shaped, theta[0] + w).values[:, form.population :] - u
    prior = stats.multivariate_normal(cov=np.linalg.inv(centre_precision(form, found.values[0])))
    expected = (
        prior.logpdf(u.reshape(4, 6).T).sum()
        + 12 * np.log(2 * np.pi)
        + np.linalg.slogdet(jacobian)[1]
    )
    assert found.log_adjustment[0] - none == pytest.approx(expected)
