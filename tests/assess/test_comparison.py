"""The marginal likelihood against exact values, and LOO against refits and a known truth."""

import arviz_stats.base
import numpy as np
import pytest
from scipy import special
from support import cohort, fitted, model_of, pbc_model, pbc_parameters

import jointfit as jf
from jointfit.assess.marginal import marginal
from jointfit.assess.psis import left_out
from jointfit.cli.main import run
from jointfit.latent.draws import Draws

TERMS = {"linear": "value(m)", "squared": "I(value(m)**2)"}


@pytest.mark.parametrize(
    ("term", "alpha", "shape", "expected"),
    [
        ("value(bili)", 1.35, 1.1, -1892.5039),
        ("I(value(bili)**2)", 0.4, 1.1, -1922.8598),
        ("value(bili)", 1.35, 0.6, -1964.1563),
    ],
)
def test_exact_log_likelihoods_on_pbc(term, alpha, shape, expected):
    """The expected values come from 61² and 121² Gauss-Hermite points in separate NumPy code."""
    table = pbc_model(term).log_likelihood(
        *jf.datasets.pbc(), parameters=pbc_parameters(term, alpha, shape)
    )
    assert table["log_likelihood"].sum() == pytest.approx(expected, abs=0.02)
    assert table["error"].sum() < 0.02


def fit_of(name, study):
    return fitted(model_of(TERMS[name], baseline="exponential"), study)


@pytest.mark.slow
@pytest.mark.parametrize("truth", TERMS)
def test_loo_prefers_the_true_association(truth):
    study = cohort(300, 13, lambda t, m, s: -3 + (1.5 * m if truth == "linear" else 0.8 * m**2))
    table = jf.compare({name: fit_of(name, study) for name in TERMS}, draws=200)
    assert table["model"][0] == truth
    assert table["elpd_diff"][1] < -2 * table["se_diff"][1]
    assert table["elpd_waic"].idxmax() == 0
    # The two agree only for a model that fits, where no subject is very influential.
    assert table["elpd_waic"][0] == pytest.approx(table["elpd_loo"][0], abs=1)


@pytest.fixture(scope="module")
def small():
    study = cohort(40, 14, lambda t, m, s: -3 + m)
    return study, fit_of("linear", study)


@pytest.mark.slow
def test_loo_agrees_with_exact_refits(small):
    (visits, subjects), fit = small
    pointwise, posterior = fit.loo(draws=2000).pointwise, fit._posterior
    weights = np.exp(-fit.log_likelihood(2000).to_numpy())
    psis_error = weights.std(0) / weights.mean(0) / np.sqrt(400)  # at least 400 effective draws
    for k in pointwise["p_loo"].nlargest(5).index:  # those whom leaving out matters most
        rest = (visits[visits["id"] != k], subjects[subjects["id"] != k])
        draws = fitted(fit.model, rest, constants=fit.constants)._posterior.pooled[:2000]
        frozen, alone = posterior.frozen, posterior.study.of(np.array([k]))
        ((_, exact),) = marginal(Draws(frozen, draws), alone, posterior.rule, lambda f: f.draws)
        error = np.hypot(np.exp(exact).std() / np.exp(exact).mean() / np.sqrt(400), psis_error[k])
        assert (
            abs(pointwise["elpd_loo"][k] - special.logsumexp(exact) + np.log(len(exact)))
            < 3.5 * error
        )


def test_fits_of_different_things_are_refused(small, tmp_path, capsys):
    (visits, subjects), fit = small
    others = {
        "subjects": (visits[visits["id"] > 0], subjects[subjects["id"] > 0]),
        "responses": (visits.assign(y=2 * visits["y"]), subjects),
        "sets of events": (visits, subjects.assign(died=1 - subjects["died"])),
    }
    for what, study in others.items():
        other = fit_of("linear", study)
        with pytest.raises(jf.InputError, match=f"different {what}"):
            jf.compare(fit, other)
    paths = [str(tmp_path / f"{name}.nc") for name in "abc"]
    for saved, path in zip((fit, fit, other), paths, strict=True):
        saved.save(path)
    assert run(["compare", *paths[:2], "--draws", "100"]) == 0
    assert "elpd_diff" in capsys.readouterr().out
    assert run(["compare", *paths]) == 2


def test_arviz_gives_the_same_loo(small):
    fit = small[1]
    ours, theirs = (
        fit.loo(draws=10**5).summary(),
        arviz_stats.loo(fit.to_arviz(log_likelihood=True)),
    )
    assert theirs.elpd == pytest.approx(ours["elpd_loo"], abs=0.1)


@pytest.mark.slow
def test_the_integration_error_cannot_decide_a_comparison_with_four_effects():
    def spline(hazard):
        model = pbc_model(hazard, "exponential")
        return model.update(markers={"bili": "log(bilirubin) ~ ns(year, 3) + (ns(year, 3) | id)"})

    tables = jf.datasets.pbc()
    fits = {h: fitted(spline(h), tables) for h in ("value(bili)", "value(bili) + slope(bili)")}
    table = jf.compare(fits, draws=200)
    assert table["integration_error"].max() < table["se_diff"][1] / 10


@pytest.mark.parametrize("draws", [100, 1000])
def test_pareto_smoothing_is_arvizs(draws):
    own = -np.random.default_rng(0).chisquare(3, (4, draws)) * [[0.01], [0.2], [0.5], [2]]
    log_weights, k = arviz_stats.base.array_stats.psislw(own)
    expected = special.logsumexp(log_weights + own, 1) - special.logsumexp(log_weights, 1)
    assert np.array(left_out(own)) == pytest.approx(np.array([expected, k]))
    assert np.ravel(left_out(np.full((1, draws), -2.0))).tolist() == [-2, 0]
