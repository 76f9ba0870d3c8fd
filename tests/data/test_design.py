"""Reading weights and clusters; and weighted estimators, against subjects copied so many times."""

import json

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.hazard_regression import PHReg
from support import model_of, small_study
from test_history_guards import illnesses, of_flares, of_illness, recurrences

import jointfit as jf
from jointfit.arrays.layout import Layout
from jointfit.assess import statistics
from jointfit.assess.validation.cox import Cox
from jointfit.assess.validation.landmarks import Landmark, marginal_risks
from jointfit.assess.validation.run import folds_of
from jointfit.assess.validation.scores import censoring_weights, scores
from jointfit.catalog.families import FAMILIES
from jointfit.data.assemble import assemble
from jointfit.data.nonparametric import kaplan_meier, survival_at
from jointfit.data.turnbull import turnbull
from jointfit.learning.learn import learn
from jointfit.likelihood.stand_ins import stand_ins
from jointfit.posterior.migrations import remove_clusters

GRID = np.linspace(0.5, 5, 7)


def sampled(n=40):
    visits, subjects = small_study(n)
    return visits, subjects.assign(w=1.0 + subjects["id"] % 4, site=subjects["id"] // 2)


def test_the_audit_states_the_design():
    audit = model_of("x + cluster(site)", weights="w").audit(*sampled())["(subjects)"]
    assert audit["weights, from w"] == "1 to 4, median 2.5"
    assert audit["effective sample size"] == round(100**2 / 300)
    assert audit["clusters, by site"] == 21


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (0, r"'w' is 0, for subjects 3\..*subjects = \"w > 0\""),
        (-1, "'w' is negative or infinite, for subjects 3"),
        (np.inf, "'w' is negative or infinite, for subjects 3"),
        (np.nan, r"'w' is missing for 1 subject\(s\): 3"),
    ],
)
def test_a_bad_weight_is_named(weight, message):
    visits, subjects = sampled()
    subjects.loc[2, "w"] = weight
    with pytest.raises(jf.InputError, match=message):
        model_of(weights="w").audit(visits, subjects)


def test_a_subject_has_one_weight_and_one_cluster():
    visits, subjects = sampled()
    table = visits.merge(subjects)
    table.loc[7, ["w", "site"]] = 9
    with pytest.raises(jf.InputError, match="'w' changes within a subject, for subjects 2"):
        model_of(weights="w").audit(table)
    with pytest.raises(jf.InputError, match="more than one 'site', for subjects 2"):
        model_of("x + cluster(site)").audit(table)
    with pytest.raises(jf.InputError, match="Unknown column.*'weight'"):
        model_of(weights="weight").audit(visits, subjects)


@pytest.mark.parametrize(
    ("hazard", "message"),
    [
        ("cluster(site) + cluster(arm)", "One level is supported"),
        ("cluster(site, arm)", "name one column"),
        ("x:cluster(site)", "interaction with cluster"),
        ("cluster(site) + (1 | site)", r"random effect of 'site' is not .* cluster\(site\)"),
        ("cluster(id) + I(value(m) > 1)", r"step in a trajectory is not .* cluster\(id\)"),
    ],
)
def test_what_a_sandwich_cannot_go_with(hazard, message):
    with pytest.raises(jf.InputError, match=message):
        model_of(hazard)


def test_a_cluster_is_the_subject_only_if_it_is_named_like_one():
    def model(formula):
        return jf.JointModel(events={"death": jf.Event(formula)})

    assert model("Surv(end, died) ~ cluster(patient)").id == "patient"
    assert model("Surv(end, died) ~ cluster(site)").cluster == "site"
    rows = sampled()[1].drop(columns="id").assign(start=0)
    with pytest.raises(jf.InputError, match='subject_id = "site"'):
        model("Surv(start, end, died) ~ x + cluster(site)").audit(rows)


def test_an_earlier_fit_claims_no_sandwich():
    formula = "Surv(end, died) ~ x + cluster(case)"
    model = {"events": {"death": {"formula": formula}}}
    constants = {"model": json.dumps([[], [["death", formula]], None])}
    remove_clusters(model, constants)
    spec = jf.JointModel.from_dict(model)
    assert (spec.sandwich_option, spec.id, spec.events["death"].columns) == (None, "case", ["x"])
    assert "cluster" not in constants["model"]


def with_copies(model, *tables):
    """The weighted study, the study of copies, and the weights' mean."""
    study = assemble(model.update(weights="w"), *tables)[0]
    copies = assemble(model, *tables)[0].of(
        np.repeat(np.arange(len(study)), np.int_(study.given_weights))
    )
    return study, copies, study.given_weights.mean()


def assert_alike(weighted, copied, mean_weight):
    for ours, theirs in zip(weighted, copied, strict=True):
        is_count = ours.name in ("events", "censored", "at risk", "censored by then")
        scaled = ours.values * (mean_weight if is_count else 1)
        # A window's SD divides by one less than the number of visits, which copies raise.
        assert scaled == pytest.approx(theirs.values, rel=0.02 if ours.name == "SD" else 1e-6)


def test_the_statistics_of_first_events_and_markers():
    model = model_of()
    study, copies, mean_weight = with_copies(model, *sampled())
    windows = statistics.Windows.of(study.markers["m"].visits.time)

    def of(study):
        everyone, visits = np.ones(len(study), bool), study.markers["m"].visits
        yield from statistics.of_first_events(model, study.records, None, GRID, study.weights)
        yield from statistics.of_follow_up(study.records, GRID, study.weights)
        yield from statistics.of_marker(
            "m", FAMILIES["gaussian"], visits, everyone, windows, study.weights
        )

    assert_alike(of(study), of(copies), mean_weight)
    visits, subjects = sampled()
    assert model.update(weights="w").explore(visits, subjects, by="arm").axes


@pytest.mark.parametrize(
    ("model", "rows"), [(of_flares("treated"), recurrences(40)), (of_illness("age"), illnesses())]
)
def test_the_statistics_of_histories(model, rows):
    study, copies, mean_weight = with_copies(model, rows.assign(w=1 + rows["id"] % 3), None)
    weighted = statistics.of_histories(model, study, GRID, study.weights)
    assert_alike(weighted, statistics.of_histories(model, copies, GRID), mean_weight)


def outcomes(n=150):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 2))
    time = rng.exponential(3 * np.exp(-0.7 * x[:, 0])) + 0.3
    weights = rng.integers(1, 4, n)
    return time, rng.uniform(size=n) < 0.7, x, weights * 1.0, np.repeat(np.arange(n), weights)


def test_turnbull_with_weights():
    time, has_event, _, weights, copies = outcomes()
    records = 0 * time, np.floor(time) + 0.1, np.ceil(time) + 0.1, has_event
    copied = turnbull(*(part[copies] for part in records), GRID)
    assert turnbull(*records, GRID, weights) == pytest.approx(copied)


def test_the_variance_of_kaplan_meier_is_the_sum_of_squared_influences():
    time, has_event, _, weights, _ = outcomes()
    records = np.minimum(np.arange(150) % 3 * 0.4, time / 2), time.round(1), has_event, GRID
    clusters = np.arange(150) // 5
    survival, variance = kaplan_meier(*records, weights, clusters)
    nudged = [survival_at(*records, weights * (1 + 1e-6 * (clusters == c))) for c in range(30)]
    assert variance == pytest.approx((((nudged - survival) / 1e-6) ** 2).sum(0), rel=1e-4)


def test_the_cox_model_with_ties_and_with_weights():
    time, has_event, x, weights, copies = outcomes()
    tied = PHReg(time.round(), x, has_event * 1, ties="efron").fit().params
    assert Cox.fit(time.round(), has_event, x, None).coefficients == pytest.approx(tied, abs=1e-5)
    # Copies tie, and it is Breslow's rule that counts them as one weighted subject.
    copied = PHReg(time[copies], x[copies], has_event[copies] * 1, ties="breslow").fit().params
    assert Cox.fit(time, has_event, x, weights).coefficients == pytest.approx(copied, abs=1e-5)


def test_the_scores_of_validation():
    time, has_event, x, weights, copies = outcomes()
    cause = (has_event & (time < 3)) * (1 + (x[:, 1] > 1))

    def scored(rows, weights, clusters=None):
        none = np.empty((len(rows), 0))
        at = Landmark(rows, np.minimum(time, 3)[rows], cause[rows], none, none, 2, 1, weights)
        risk, rng = 1 / (1 + np.exp(-x[rows, 0])), np.random.default_rng(0)
        censoring = censoring_weights(at, 3, False)
        table = scores(
            risk, {}, at.cause == 1, censoring, np.array([0.3]), 0.95, rng, weights, clusters
        )
        table = pd.DataFrame(table).set_index(0)
        return table[~table.index.str.contains("group")], marginal_risks(at, 2)

    ours, risks = scored(np.arange(150), weights)
    # A subject's copies are one cluster, so even the resamples are the same.
    theirs, copied_risks = scored(copies, None, copies)
    assert ours.to_numpy() == pytest.approx(theirs.to_numpy())
    assert risks == pytest.approx(copied_risks)


def test_a_fold_holds_whole_clusters():
    study = assemble(model_of("x + cluster(site)"), *sampled())[0]
    folds = pd.Series(folds_of(study, 3, np.random.default_rng(0)))
    assert (folds.groupby(study.clusters).nunique() == 1).all()
    assert folds.nunique() == 3


def test_the_stand_ins_for_entry_times_are_weighted():
    visits, subjects = sampled(200)
    subjects["entry"] = np.random.default_rng(0).uniform(0.5, 1.9, 200) * (subjects["w"] + 6) / 10
    model = model_of("value(m)", surv="entry, end, died", weights="w", origin=0)
    study = assemble(model, visits, subjects)[0]
    layout = Layout.of(learn(model, study)[0], study)
    chains = stand_ins(layout, layout.initial_rule())
    assert chains.time.size < 100
    expected = study.weights @ study.records.entry**3
    assert (chains.weight * chains.time**3).sum() == pytest.approx(expected)
