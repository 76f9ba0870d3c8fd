"""The pilot against maximum likelihood: statsmodels' mixed model, and quadrature in SciPy."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import optimize, special, stats
from statsmodels.tools.numdiff import approx_hess

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.learning import variational
from jointfit.learning.learn import learn

SUBJECTS = 200


@pytest.fixture(scope="module")
def visits():
    """A random line, a Poisson count with a random level, and from 2 to 6 visits each."""
    rng = np.random.default_rng(0)
    who = np.repeat(np.arange(SUBJECTS), rng.integers(2, 7, SUBJECTS))
    t = rng.uniform(0, 5, len(who))
    b = rng.multivariate_normal([0, 0], [[1, 0.1], [0.1, 0.09]], SUBJECTS)[who]
    treated = who % 2
    y = rng.normal(2 + b[:, 0] - 0.5 * treated + (0.4 + b[:, 1]) * t, 0.4)
    count = rng.poisson(np.exp(0.5 + 0.2 * t + 0.7 * b[:, 0]))
    return pd.DataFrame({"id": who, "t": t, "treated": treated, "y": y, "count": count})


@pytest.fixture(scope="module")
def peer(visits):
    model = smf.mixedlm("y ~ treated * t", visits, groups="id", re_formula="~t")
    return model.fit(reml=False)


def pilot_of(marker, visits):
    """Its values by term, D, and the subjects' means and covariances with the subject first."""
    model = jf.JointModel({"m": marker}, time="t")
    study = assemble(model, visits, None)[0]
    frozen, pilot = learn(model, study)
    values = {p.term: value for p, value in zip(frozen.parameters, pilot.values, strict=False)}
    by_id = np.argsort(study.ids.astype(int))
    covariances = np.linalg.inv(pilot.effects.precision.T)[by_id]
    means = np.einsum("nij,jn->ni", covariances, pilot.effects.linear[:, by_id])
    return values, pilot.covariance, means, covariances


def of_each_subject(by_id):
    return np.array([by_id[k] for k in range(SUBJECTS)])


def test_variational_em_is_maximum_likelihood_for_a_gaussian_marker(visits, peer, monkeypatch):
    monkeypatch.setattr(variational, "_WEIGHT_OF_GUESS", 0)  # which is a penalty on D
    marker = jf.Marker("y ~ treated * t + (t | id)")
    values, covariance, means, covariances = pilot_of(marker, visits)
    for term, estimate in peer.fe_params.items():
        assert values[term] == pytest.approx(estimate, abs=0.02 * peer.bse[term])
    assert values["sigma"] == pytest.approx(peer.scale**0.5, rel=0.001)
    assert covariance == pytest.approx(peer.cov_re.to_numpy(), rel=0.002)
    assert means == pytest.approx(of_each_subject(peer.random_effects), abs=0.001)
    assert covariances == pytest.approx(of_each_subject(peer.random_effects_cov), abs=0.001)


def test_stochastic_em_is_within_a_standard_error_of_it(visits, peer):
    """The same line, written as a nonlinear curve. Both effects have the same covariate, so that
    regressing each alone is maximum likelihood."""
    marker = jf.Marker(
        "y ~ level + rate * t",
        parameters={"level": "~ treated + (1 | id)", "rate": "~ treated + (1 | id)"},
        priors={"level[Intercept]": "normal(0, 5)", "rate[Intercept]": "normal(0, 5)"},
    )
    values, covariance, means, _ = pilot_of(marker, visits)
    names = {"Intercept": "level[Intercept]", "treated": "level[treated]", "t": "rate[Intercept]"}
    names["treated:t"] = "rate[treated]"
    for term, estimate in peer.fe_params.items():
        assert values[names[term]] == pytest.approx(estimate, abs=peer.bse[term])
    residual_df = len(visits) - 2 * SUBJECTS
    assert values["sigma"] == pytest.approx(peer.scale**0.5, rel=(2 * residual_df) ** -0.5)
    # statsmodels gives these standard errors in units of the residual variance.
    errors = peer.bse[["id Var", "t Var"]].to_numpy() * peer.scale
    assert (abs(np.diag(covariance) - np.diag(peer.cov_re)) < errors).all()
    # Each subject's mean is of 30 correlated draws, so it is nearer than one draw would be.
    sds = np.sqrt(np.diagonal(of_each_subject(peer.random_effects_cov), 0, 1, 2))
    assert np.mean(((means - of_each_subject(peer.random_effects)) / sds) ** 2) < 0.5


def test_variational_em_is_near_maximum_likelihood_for_counts(visits):
    z = np.linspace(-6, 6, 121)[:, None]

    def log_likelihood(parameters):
        intercept, slope, sd = parameters
        rate = np.exp(intercept + slope * visits["t"].to_numpy() + sd * z)
        of_visits = pd.DataFrame(stats.poisson.logpmf(visits["count"], rate).T)
        of_subjects = of_visits.groupby(visits["id"]).sum().to_numpy().T
        return special.logsumexp(of_subjects + stats.norm.logpdf(z), 0).sum()

    best = optimize.minimize(lambda x: -log_likelihood(x), [0.5, 0.2, 0.7], tol=1e-3).x
    errors = np.sqrt(np.diag(np.linalg.inv(-approx_hess(best, log_likelihood))))
    values, covariance, _, _ = pilot_of(jf.Marker("count ~ t + (1 | id)", "poisson"), visits)
    estimates = [values["Intercept"], values["t"], covariance.item() ** 0.5]
    assert (abs(estimates - best) < errors / 4).all()
