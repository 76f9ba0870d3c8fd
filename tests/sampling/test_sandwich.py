"""The sandwich covariance, against closed forms, a jackknife and subjects who are copied."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from scipy.optimize import minimize
from statsmodels.tools.numdiff import approx_fprime, approx_hess
from support import MARKER_TRUTH, model_of

import jointfit as jf
from jointfit.sampling.marginal.sandwich import Design, Sandwich


class Counts:
    """A Poisson regression with a wide normal prior, whose derivatives are known."""

    def __init__(self, x, counts, weights, clusters):
        self.x, self.counts, self.weights, self.clusters = x, counts, weights, clusters
        self.mode = self.mode_with(weights)
        self.curvature = self.curvature_at(self.mode, weights)
        design = Design(weights, clusters, np.full(x.shape[1], weights.max()))
        root = np.linalg.cholesky(np.linalg.inv(self.curvature))
        self.sandwich = Sandwich(self.gradient, self.by_subject, design, self.mode, root)

    def by_subject(self, v):
        return self.counts * (self.x @ v) - np.exp(self.x @ v)

    def gradient(self, v, weights=None):
        weights = self.weights if weights is None else weights
        return self.x.T @ (weights * (self.counts - np.exp(self.x @ v)))

    def curvature_at(self, v, weights):
        return (self.x.T * weights * np.exp(self.x @ v)) @ self.x + np.eye(len(v)) / 25

    def mode_with(self, weights):
        v = np.zeros(self.x.shape[1])
        for _ in range(20):
            v += np.linalg.solve(self.curvature_at(v, weights), self.gradient(v, weights) - v / 25)
        return v

    @property
    def sds(self):
        return np.sqrt(np.diag(np.linalg.inv(self.sandwich.quadratic()[1])))


def clustered(count, size):
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(count), size)
    x = np.column_stack([np.ones(len(clusters)), clusters % 2, rng.normal(size=len(clusters))])
    counts = rng.poisson(np.exp(0.3 * x[:, 2] + rng.normal(0, 0.5, count)[clusters]))
    return x, counts, rng.uniform(0.5, 1.5, len(clusters)), clusters


def test_with_many_clusters_it_is_the_plain_sandwich():
    fit = Counts(*clustered(500, 4))
    terms = fit.x.T * fit.weights * (fit.counts - np.exp(fit.x @ fit.mode))
    moves = np.linalg.solve(fit.curvature, [np.bincount(fit.clusters, row) for row in terms])
    assert fit.sds == pytest.approx(np.linalg.norm(moves, axis=1), rel=0.002)


def test_with_few_it_is_the_jackknife_of_one_newton_step():
    fit = Counts(*clustered(20, 30))
    moves = [
        np.linalg.solve(fit.curvature_at(fit.mode, rest), fit.gradient(fit.mode, rest))
        for rest in (fit.weights * (fit.clusters != c) for c in range(20))
    ]
    assert fit.sds == pytest.approx(np.linalg.norm(moves, axis=0), rel=0.005)


def test_the_adjusted_likelihood_has_the_quadratic_that_is_claimed():
    fit = Counts(*clustered(20, 30))
    adjustment, (slope, curvature) = fit.sandwich.adjustment(), fit.sandwich.quadratic()

    def adjusted(v):
        return adjustment.value(v, fit.weights @ fit.by_subject(adjustment.moved(v)))

    assert approx_fprime(fit.mode, adjusted, centered=True) == pytest.approx(slope, abs=1e-5)
    assert adjustment.gradient(fit.gradient(fit.mode)) == pytest.approx(slope)
    assert -approx_hess(fit.mode, adjusted) == pytest.approx(curvature, rel=0.01, abs=0.05)


def test_a_level_with_no_events_gains_no_confidence():
    x = np.column_stack([np.ones(500), np.arange(500) < 20])
    counts = np.random.default_rng(0).poisson(0.3, 500) * (1 - x[:, 1])
    fit = Counts(x, counts, np.ones(500), np.arange(500))
    # The plain sandwich would give 0.24, as from the scatter of 20 equal scores.
    assert fit.sds[1] >= np.sqrt(np.linalg.inv(fit.curvature)[1, 1])


def test_the_number_of_clusters_that_a_coefficient_rests_on():
    x, counts, weights, clusters = clustered(40, 30)
    x[:, 1] = clusters < 2
    sandwich = Counts(x, counts, weights, clusters).sandwich
    assert sandwich.effective_clusters(np.array([0, 1, 0])) == pytest.approx(2.2, abs=0.2)
    assert sandwich.effective_clusters(np.array([0, 0, 1])) > 30


def families(count=300, size=4):
    """Weibull times with a frailty that the model leaves out."""
    rng = np.random.default_rng(1)
    family = np.repeat(np.arange(count), size)
    treated, x = family % 2, rng.normal(size=len(family))
    rate = np.exp(-1 - 0.5 * treated + 0.4 * x + rng.normal(0, 1, count)[family])
    time = (rng.exponential(size=len(family)) / rate) ** (1 / 1.3)
    columns = {"family": family, "treated": treated, "x": x}
    return pd.DataFrame(columns | {"end": np.minimum(time, 3), "died": (time < 3) * 1})


def survival_model(terms):
    return jf.JointModel(events={"death": jf.Event(f"Surv(end, died) ~ {terms}", "weibull")})


def assert_close(summary, means, sds):
    """Within 0.1 SD and 5% for the approximations, and 3 Monte Carlo errors of each."""
    assert (abs(summary["mean"] - means) < 0.1 * sds + 3 * summary["mcse"]).all()
    assert (abs(summary["sd"] / sds - 1) < 0.05 + 3 / np.sqrt(2 * summary["ess_tail"])).all()


@pytest.mark.slow
def test_cluster_against_an_independent_sandwich():
    table = families()
    treated, x, end, died = table[["treated", "x", "end", "died"]].to_numpy().T

    def by_family(p):
        log_cumulative = p[0] * treated + p[1] * x + p[2] + p[3] * np.log(end)
        terms = died * (log_cumulative + np.log(p[3] / end)) - np.exp(log_cumulative)
        return np.bincount(table["family"], terms)

    best = minimize(
        lambda p: -by_family(p).sum(), [0, 0, -1, 1], bounds=[(-3, 3)] * 3 + [(0.2, 3)]
    ).x
    inverse = np.linalg.inv(-approx_hess(best, lambda p: by_family(p).sum()))
    sds = np.linalg.norm(approx_fprime(best, by_family, centered=True) @ inverse, axis=0)
    assert sds[0] > 1.3 * np.sqrt(inverse[0, 0])  # or the test could not tell them apart
    model = survival_model("treated + x + cluster(family)")
    assert_close(model.fit(table, seed=1, draws=2000, progress=False).summary(), best, sds)

    with pytest.raises(jf.InputError, match=r"rest on fewer: death: treated \(2"):
        model.fit(table.assign(treated=table["family"] < 2), seed=1, progress=False)
    with pytest.raises(jf.InputError, match='sampler "hmc" is not supported together with cluster'):
        model.fit(table, sampler="hmc")


@pytest.mark.slow
def test_a_level_with_no_events_keeps_its_one_sided_posterior():
    table = families(size=1, count=1200).assign(w=1.0)
    table["treated"] = (table["died"] == 0) & (table["family"] < 15)
    model = survival_model("treated + x")
    plain = model.fit(table, seed=1, progress=False).summary().iloc[:1]
    fit = model.update(weights="w").fit(table, seed=1, draws=2000, progress=False)
    assert fit.sampling["sandwich"]["exact"]
    assert_close(plain, *fit.summary()[["mean", "sd"]].iloc[0])


TRUTH = {"m": MARKER_TRUTH, "death": {"Intercept": -4, "shape": 1.2, "x": 0.4, "value(m)": 0.7}}


@pytest.fixture(scope="module")
def sample():
    """All the deaths, and a third of the others, of a cohort that enters late."""
    rng = np.random.default_rng(2)
    model = model_of(surv="entry, end, died", origin=0, weights="w")
    people = pd.DataFrame({"x": np.arange(1000) % 2, "entry": rng.uniform(0, 3, 1000)})
    visits, subjects, *_ = model.simulate(people, TRUTH, visits=[0, 1, 2, 3], follow_up=4, seed=2)
    assert (subjects["w"] == 1).all()
    subjects["w"] = np.where(subjects["died"] == 1, 1, 3 * (rng.uniform(size=1000) < 1 / 3))
    model = model.update(rows={"subjects": "w > 0"})
    return model.fit(visits, subjects, seed=1, progress=False), visits, subjects


def copied(visits, subjects):
    copies = subjects.loc[subjects.index.repeat(subjects["w"])].rename(columns={"id": "original"})
    copies = copies.assign(id=np.arange(len(copies))).drop(columns="w")
    return visits.rename(columns={"id": "original"}).merge(copies[["original", "id"]]), copies


@pytest.mark.slow
def test_the_scale_of_the_weights_changes_nothing(sample):
    fit, visits, subjects = sample
    again = fit.model.fit(visits, subjects.assign(w=10 * subjects["w"]), seed=1, progress=False)
    assert again.draws().equals(fit.draws())


@pytest.mark.slow
def test_weights_with_late_entry_against_the_subjects_own_likelihoods(sample):
    """Those are integrated by other code, in double precision."""
    fit, _, subjects = sample
    weights = subjects.loc[subjects["w"] > 0, "w"].to_numpy()
    count = len(fit.draws())
    draws = fit.draws().drop(columns=["chain", "draw"]).to_numpy()
    x = draws - draws.mean(0)
    j, k = np.triu_indices(x.shape[1])
    quadratic = np.column_stack([np.ones(count), x, x[:, j] * x[:, k]])
    terms = np.linalg.lstsq(quadratic, fit.log_likelihood(count).to_numpy())[0]
    scores, bends = terms[1 : 1 + x.shape[1]] * weights, np.zeros((x.shape[1],) * 2)
    bends[j, k] = terms[1 + x.shape[1] :] @ weights
    moves = np.linalg.solve(-(bends + bends.T), scores)
    sds = np.linalg.norm(moves, axis=1)
    # The priors and the skewness move a mean a little, and the leverages widen an SD.
    assert abs(moves.sum(1) / sds).max() < 0.4
    assert draws.std(0) / sds == pytest.approx(1.03, abs=0.12)


@pytest.mark.slow
def test_a_population_is_that_of_the_copies(sample, tmp_path):
    fit, visits, subjects = sample
    fit.save(tmp_path / "fit.nc")
    fit.export(tmp_path / "model.nc")
    loaded, exported = jf.load(tmp_path / "fit.nc"), jf.load(tmp_path / "model.nc")
    expected = exported.population_survival(5, over=copied(visits, subjects)[1])
    assert "count equally" in expected["note"].iloc[0]
    for table in (loaded.population_survival(5), exported.population_survival(5, over=subjects)):
        assert "weighted by 'w'" in table["note"].iloc[0]
        assert table["estimate"].iloc[0] == pytest.approx(expected["estimate"].iloc[0], abs=0.001)
    assert loaded.audit["(subjects)"] == fit.audit["(subjects)"]
    # Few subjects are weighted one by one, and many are chosen by their weights.
    tables = [
        pd.DataFrame({"id": np.arange(n), "x": np.arange(n) % 2, "w": 1 + 4 * (np.arange(n) % 2)})
        for n in (2, 70_000)
    ]
    tables.append(pd.DataFrame({"id": np.arange(6), "x": [0, 1, 1, 1, 1, 1]}))
    *weighted, plain = (fit.population_survival(5, over=t)["estimate"].iloc[0] for t in tables)
    assert weighted == pytest.approx([plain] * 2, abs=0.001)
    assert expected["estimate"].iloc[0] - plain > 0.01
    patient = pd.DataFrame({"id": [1], "x": [1]})
    assert exported.predict(None, patient, landmark=1, horizon=3)["risk"].between(0, 1).all()


@pytest.mark.slow
def test_the_checks_see_the_cohort_and_not_the_sample(sample):
    fit, _, subjects = sample
    assert not fit.check()["verdict"].isin(["fail", "warning"]).any()
    events = fit.predictive_check(replicates=50).table.query("statistic == 'events'").iloc[0]
    assert events["lower"] < events["observed"] < events["upper"] < subjects["died"].sum()
    residuals = fit.residuals()
    assert abs(residuals.periods.eval("(observed - expected) / sd")).max() < 3.5
    plt.close(residuals.plot())
    assert "Weighted by w" in repr(jf.table(fit))
    for refused in (fit.loo, lambda: fit.forecast_events(5), lambda: fit.dropout("x", 2)):
        with pytest.raises(jf.InputError, match="not supported together with 'weights'"):
            refused()
