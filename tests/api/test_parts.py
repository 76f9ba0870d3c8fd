"""A mixed model alone and a survival model alone, against independent fits."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess
from support import assert_recovers, pbc_model

import jointfit as jf

JOINT = pbc_model("value(bili)")


def assert_near(summary, term, estimate, error=None):
    """With 312 subjects and weak priors, a posterior is the likelihood to about 1 / sqrt(140)."""
    row = summary.set_index("term").loc[term]
    assert abs(row["mean"] - estimate) < 0.25 * row["sd"] + 3 * row["mcse"], (term, estimate)
    if error is not None:
        assert row["sd"] == pytest.approx(error, rel=0.12), term


def assert_saves_and_checks(fit, folder):
    fit.save(folder / "fit.nc")
    loaded = jf.load(folder / "fit.nc")
    assert loaded.summary().equals(fit.summary())
    assert loaded.report(folder / "report.html")
    assert 0 < loaded.loo(draws=200).summary()["p_loo"] < 5 * len(fit.summary())
    return loaded


def test_a_mixed_model_is_statsmodels(tmp_path):
    visits = jf.datasets.pbc()[0]
    fit = JOINT.update(events={"death": None}).fit(visits, seed=1, progress=False)
    peer = smf.mixedlm("np.log(bilirubin) ~ year", visits, groups="id", re_formula="~year").fit()
    summary, sds = fit.summary(), np.sqrt(np.diag(peer.cov_re))
    for term, estimate in peer.fe_params.items():
        assert_near(summary, term, estimate, peer.bse[term])
    assert_near(summary, "sigma", peer.scale**0.5)
    assert_near(summary, "sd(Intercept)", sds[0])
    assert_near(summary, "sd(year)", sds[1])
    assert_near(summary, "cor(Intercept, year)", peer.cov_re.iloc[0, 1] / sds.prod())

    loaded = assert_saves_and_checks(fit, tmp_path)
    line = peer.fe_params.to_numpy() + peer.random_effects[4].to_numpy()
    found = loaded.forecast(visits[visits["id"] == 4], landmark="last", times=6)
    assert found["mean"].item() == pytest.approx(line @ [1, 6], abs=0.01)
    assert len(loaded.simulate(10, visits=[0, 1, 2], seed=1).visits) == 30
    with pytest.raises(jf.InputError, match="not supported for a model with no events"):
        loaded.predict(visits, landmark=2, horizon=5)


def test_a_survival_model_is_a_weibull_regression(tmp_path):
    subjects = jf.datasets.pbc()[1]
    model = JOINT.update(
        markers={"bili": None}, events={"death": "Surv(years, status == 'dead') ~ treated + age"}
    )
    fit = model.fit(subjects, seed=1, progress=False)
    x, dead = np.c_[np.ones(312), subjects[["treated", "age"]]], subjects["status"] == "dead"

    def weibull(p):
        return stats.weibull_min(p[3], scale=np.exp(-x @ p[:3] / p[3]))

    def log_likelihood(p):
        t = subjects["years"]
        return np.where(dead, weibull(p).logpdf(t), weibull(p).logsf(t)).sum()

    start, options = [-5, 0.1, 0.04, 1], {"maxiter": 5000, "xatol": 1e-7}
    best = optimize.minimize(
        lambda p: -log_likelihood(p), start, method="Nelder-Mead", options=options
    ).x
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess(best, log_likelihood))))
    for row in zip(("Intercept", "treated", "age", "shape"), best, errors, strict=True):
        assert_near(fit.summary(), *row)

    loaded = assert_saves_and_checks(fit, tmp_path)
    risks = loaded.predict(subjects=subjects[["id", "treated", "age"]], landmark=2, horizon=5)
    exact = 1 - weibull(best).sf(5) / weibull(best).sf(2)
    assert (abs(risks["risk"] - exact) < 0.1 * (risks["upper"] - risks["lower"])).all()
    with pytest.raises(jf.InputError, match="not supported for a model with no markers"):
        loaded.population_trajectory()


def test_a_survival_model_with_a_covariate_that_changes():
    model = jf.JointModel(
        events={"death": jf.Event("Surv(start, stop, died) ~ dose", "exponential")}
    )
    rng, truth = np.random.default_rng(0), {"death": {"Intercept": -2, "dose": 0.6}}
    rows = pd.DataFrame({"id": np.repeat(np.arange(400), 3), "start": np.tile([0, 1, 3], 400)})
    study = model.simulate(rows.assign(dose=rng.normal(size=1200)), truth, follow_up=6, seed=1)
    fit = model.fit(study.subjects, seed=1, progress=False)
    assert_recovers(fit, truth)
    table = study.subjects.assign(length=lambda t: t["stop"] - t["start"])
    peer = smf.poisson("died ~ dose", table.astype({"died": int}), exposure=table["length"]).fit(
        disp=0
    )
    for term, estimate in peer.params.items():
        assert_near(fit.summary(), term, estimate, peer.bse[term])


def test_update_leaves_the_original_and_a_repr_reads_as_the_model():
    changed = JOINT.update(events={"death": {"baseline": "piecewise"}}, late_visits="drop")
    assert changed.events["death"].formula == JOINT.events["death"].formula
    assert [m.events["death"].baseline for m in (JOINT, changed)] == ["weibull", "piecewise"]
    assert f"event death: {JOINT.events['death'].formula}  [piecewise]" in repr(changed)
    assert "late_visits='drop'" in repr(changed)
