"""Seeds, the stopping rule, adaptation, and what a failed fit says."""

import jax
import numpy as np
import pytest
from support import MARKER_TRUTH, assert_recovers, cohort, model_of

import jointfit as jf
from jointfit.sampling import sites, start
from jointfit.sampling.chain import Kept
from jointfit.sampling.kernels import hmc, kernel


@pytest.fixture(scope="module")
def data():
    return cohort(200, 2, lambda t, m, s: -3.5 + m)


@pytest.fixture(scope="module")
def steep():
    return cohort(200, 3, lambda t, m, s: -5 + m**2)


def fit(data, hazard="value(m)", **settings):
    return model_of(hazard).fit(*data, **{"seed": 1, "progress": False} | settings)


def draws(result):
    return result.to_arviz()["posterior"]["death"].values


def test_a_default_fit_converges_and_leaves_jax_as_it_was(data, capsys):
    result = fit(data, progress=True)
    summary = result.summary(everything=True)
    assert result.converged
    assert summary["r_hat"].max() <= 1.01
    assert summary[["ess_bulk", "ess_tail"]].min(axis=None) >= 400
    assert draws(result).shape[0] == 4
    assert not jax.config.jax_enable_x64
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "measurements used" in printed.err


def test_the_seed_fixes_the_draws_and_is_recorded(data):
    first = fit(data, seed=None)
    seed = first.sampling["settings"]["seed"]
    assert np.array_equal(draws(first), draws(fit(data, seed=seed)))
    assert not np.array_equal(draws(first)[:, :9], draws(fit(data, seed=seed + 1))[:, :9])


def test_sampling_goes_on_when_mixing_is_slow_and_stops_at_the_cap(data, monkeypatch):
    monkeypatch.setattr(hmc, "_PATH", (0.3, 0.5))
    slow = fit(data)
    assert slow.converged
    assert draws(slow).shape[1] > 500
    with pytest.warns(jf.ConvergenceWarning, match="effective sample size"):
        capped = fit(data, max_draws=100)
    assert "NOT CONVERGED" in repr(capped)
    for method in (
        capped.summary,
        capped.hazard_ratios,
        capped.baseline_hazard,
        capped.random_effects,
        capped.to_arviz,
    ):
        with pytest.warns(jf.ConvergenceWarning):
            method()


def test_divergences_cause_a_new_adaptation(steep, monkeypatch, capsys):
    monkeypatch.setattr(
        kernel.Kernel,
        "acceptance_target",
        lambda _, caution: np.array([(0.2, 0.99, 0.995, 0.999)[caution]]),
    )
    result = fit(steep, "I(value(m)**2)", progress=True)
    assert "divergent" in result.sampling["adaptations"][0]
    assert f"Adapting again, after {result.sampling['adaptations'][0]}" in capsys.readouterr().err
    assert result.converged


def test_divergences_that_remain_fail_the_fit(steep, monkeypatch):
    monkeypatch.setattr(kernel.Kernel, "acceptance_target", lambda _, caution: np.array([0.2]))
    monkeypatch.setattr(sites, "_USUAL_STIFFNESS", np.inf)  # so that nobody is slowed
    with pytest.warns(jf.ConvergenceWarning, match="diverged"):
        result = fit(steep, "I(value(m)**2)", draws=200)
    assert len(result.sampling["adaptations"]) == 3


@pytest.mark.slow
def test_the_rule_refines_itself_and_a_fixed_one_reports_its_error(steep, capsys):
    with pytest.warns(jf.ConvergenceWarning, match="quadrature"):
        fixed = fit(steep, "I(value(m)**2)", quadrature="simpson", nodes=3, draws=200)
    assert fixed.sampling["rule"]["panels"] == 1
    refined = fit(steep, "I(value(m)**2)", quadrature="simpson", progress=True)
    assert "needs a finer rule" in capsys.readouterr().err
    assert refined.sampling["rule"]["panels"] > 8
    assert max(refined.sampling["quadrature_error"].values()) < 0.05
    assert_recovers(refined, {"death": {"I(value(m)**2)": 1, "Intercept": -5, "shape": 1}})


@pytest.mark.slow
def test_rough_gradients_are_taken_in_double_precision_and_it_says_so(data, monkeypatch, capsys):
    monkeypatch.setattr(start, "_SLOPE_TOLERANCE", -np.inf)
    assert fit(data, progress=True).converged
    assert capsys.readouterr().err.count("double precision") == 1


@pytest.mark.parametrize("sampler", ["hmc", "nuts"])
def test_gradient_samplers_refuse_a_step(data, sampler):
    with pytest.raises(jf.InputError, match=r"value\(m\) > 1.*Metropolis"):
        fit(data, "I(value(m) > 1)", sampler=sampler)


@pytest.mark.slow
def test_metropolis_fits_a_step_and_takes_no_derivative():
    @jax.custom_jvp
    def opaque(x):
        return x

    @opaque.defjvp
    def refuse(*_):
        raise AssertionError("a derivative was taken")

    study = cohort(200, 4, lambda t, m, s: -3 + 1.5 * (m > 1))
    model = model_of("I(f(value(m)) > 1)", baseline="exponential", functions={"f": opaque})
    result = model.fit(*study, sampler="metropolis", seed=1, progress=False)
    assert_recovers(
        result, {"m": MARKER_TRUTH, "death": {"Intercept": -3, "I(f(value(m)) > 1)": 1.5}}
    )


def test_whole_draws_of_the_effects_are_bounded_and_moments_use_all():
    kept, effects = Kept(10), np.random.default_rng(0).normal(size=(1000, 3))
    for batch in np.array_split(effects, 37):
        kept.add(None, batch)
    assert 5 <= len(kept.whole) <= 10
    assert all((b == effects[k]).all() for k, b in kept.whole.items())
    assert kept.sums == pytest.approx(effects.sum(0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chain": 2}, "Did you mean 'chains'"),
        ({"draws": 0}, "whole number"),
        ({"sampler": "gibbs"}, "hmc, nuts, metropolis"),
    ],
)
def test_bad_settings(data, settings, message):
    with pytest.raises(jf.InputError, match=message):
        fit(data, **settings)
