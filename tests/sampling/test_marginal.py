"""The marginal sampler, against posteriors that are known, and its refusals on planted faults."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from support import LINE, MARKER_TRUTH

import jointfit as jf
from jointfit.sampling.marginal.search import climbed, laplace
from jointfit.sampling.marginal.stand_in import error_over_theta, fitted_stand_in, pairs_around
from jointfit.sampling.metric import Metric

ROOT = np.array([[1.0, 0, 0], [0.6, 0.8, 0], [-0.03, 0.02, 0.01]])
PRECISION = np.linalg.inv(ROOT @ ROOT.T)


def test_a_stand_in_recovers_a_quadratic_from_its_gradients():
    rng, mode = np.random.default_rng(1), np.array([3.0, -1.0, 0.5])
    points = pairs_around(mode + ROOT[:, 0], ROOT, rng)
    stand_in = fitted_stand_in(points, (mode - points) @ PRECISION)
    others = mode + rng.standard_normal((5, 3)) @ ROOT.T
    exact = stats.multivariate_normal(mode, ROOT @ ROOT.T).logpdf(others)
    assert np.ptp(stand_in.log_likelihood(others) - exact) < 1e-8


def test_a_stand_in_takes_the_skewness_of_a_count():
    """The log of a rate with 30 events has the log-likelihood 30 v − 30 exp(v)."""
    points = np.log(stats.gamma(30).ppf((np.arange(20) + 0.5) / 20) / 30)[:, None]
    stand_in = fitted_stand_in(points, 30 - 30 * np.exp(points))
    grid = np.linspace(-1.2, 1, 4001)
    passed = special.softmax(stand_in.log_likelihood(grid[:, None])).cumsum()
    exact = np.log(stats.gamma(30).ppf([0.025, 0.975]) / 30)
    assert np.interp([0.025, 0.975], passed, grid) == pytest.approx(exact, abs=0.02 / 30**0.5)


@pytest.mark.parametrize(
    ("slope", "expected"),
    [
        (lambda x: 0.1 + 0 * x, 0.1),  # The mean is 0.1 SDs off.
        (lambda x: 0.2 * x, 0.1),  # The SD is 10% off.
        (lambda x: 0.15 * (x**2 - 1), 0.075),  # A skewness of 0.3 moves each end by 0.15.
    ],
)
def test_the_measured_error_is_that_of_a_planted_fault(slope, expected):
    x = stats.norm.ppf((np.arange(4000) + 0.5) / 4000)[:, None]
    mean_square = np.mean(slope(x) ** 2)
    margin = mean_square / 2 + 2 * np.sqrt(mean_square / len(x))  # which the measure adds
    measured = error_over_theta(x, slope(x)).measured.item()
    assert measured == pytest.approx(min(expected + margin, mean_square**0.5), abs=0.002)


def test_a_climb_survives_values_that_are_rounded():
    def log_density(theta):
        value = -1e7 - 0.5 * theta @ PRECISION @ theta
        return float(np.float32(value)), -PRECISION @ theta

    summit = climbed(log_density, np.array([0.9, -0.4, 0.3]), 1e-4 * np.eye(3), 1e-6)
    assert summit.theta @ PRECISION @ summit.theta < 0.01


def test_laplace_gives_a_normals_own_covariance():
    def log_densities(theta):
        return -0.5 * (theta * (theta @ PRECISION)).sum(-1)

    normal = laplace(log_densities, Metric(np.zeros(3), np.diag([0.5, 2.0, 0.1])))
    assert normal.covariance == pytest.approx(ROOT @ ROOT.T, abs=1e-8)


def rates(events_in_rare_level, count=6000):
    """An exponential model with one factor, whose posterior is known under a flat prior."""
    rng = np.random.default_rng(3)
    table = pd.DataFrame({"id": np.arange(count), "end": rng.uniform(0.5, 1.5, count)})
    table["rare"] = (table["id"] < count // 10) * 1
    table["died"] = (
        np.where(table["rare"], table["id"] < events_in_rare_level, table["id"] % 4 == 0) * 1
    )
    priors = {"rare": "normal(0, 100)", "Intercept": "normal(0, 100)"}
    event = jf.Event("Surv(end, died) ~ rare", "exponential", priors=priors)
    return jf.JointModel(events={"death": event}, time="t"), table


def test_a_cohort_is_sampled_marginally_and_meets_its_closed_form():
    model, table = rates(80)
    fit = model.fit(subjects=table, seed=1, progress=False)
    events, exposure = table.groupby("rare")[["died", "end"]].sum().to_numpy().T
    mean = np.diff(special.digamma(events) - np.log(exposure)).item()
    sd = np.sqrt(special.polygamma(1, events).sum())
    row = fit.summary().set_index("term").loc["rare"]
    assert fit.sampling["sampler"] == "marginal"
    assert abs(row["mean"] - mean) < 0.05 * sd + 4 * row["mcse"]
    assert abs(row["sd"] / sd - 1) < 0.05 + 4 / np.sqrt(2 * row["ess_tail"])


def refusal(model, *tables, **options):
    """Why the marginal sampler gave way, and the fit that HMC then made."""
    fit = model.fit(*tables, seed=1, progress=False, sampler="marginal", **options)
    assert fit.sampling["sampler"] == "hmc"
    return fit.sampling["marginal_refusal"], fit


def cohort(hazard, marker_truth, hazard_truth, count, visits=(0, 1, 2, 3), formula=LINE, **options):
    event = jf.Event(f"Surv(end, died) ~ {hazard}", "weibull")
    model = jf.JointModel({"m": jf.Marker(formula, **options)}, {"death": event}, "t")
    truth = {"m": marker_truth, "death": {"Intercept": -2.5, "shape": 1.2} | hazard_truth}
    return model, model.simulate(
        count, truth, visits=list(visits), follow_up=5, dropout=0.1, seed=2
    )


@pytest.mark.slow
def test_it_refuses_a_level_with_two_events():
    model, table = rates(2)
    reason, fit = refusal(model, None, table)
    assert "error over the parameters" in reason
    assert fit.converged


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jointfit.ConvergenceWarning")
def test_it_refuses_a_variance_at_zero():
    truth = MARKER_TRUTH | {"sd(t)": 1e-4}
    model, study = cohort("value(m)", truth, {"value(m)": 0.7}, 2500)
    _, fit = refusal(model, study.visits, study.subjects, draws=100)
    sd = fit.draws()["m: sd(t)"]
    assert sd.quantile(0.025) < 0.2 * sd.median()  # It reaches zero, as no normal in its log would.


def agree(fit, other):
    """Within the marginal sampler's tolerance, and four Monte Carlo errors."""
    a, b = fit.summary(), other.summary()
    assert (abs(a["mean"] - b["mean"]) < 0.05 * b["sd"] + 4 * np.hypot(a["mcse"], b["mcse"])).all()
    noise = np.sqrt(0.5 / a["ess_tail"] + 0.5 / b["ess_tail"])
    assert (abs(a["sd"] / b["sd"] - 1) < 0.05 + 4 * noise).all()


@pytest.mark.slow
def test_subjects_with_two_modes_do_not_get_the_small_rule(monkeypatch):
    """Under a square, one noisy visit leaves an early death two explanations."""
    from jointfit.sampling.marginal import likelihood

    truth = {"Intercept": 0.3, "sigma": 0.7, "sd(Intercept)": 1}
    square = {"I(value(m)**2)": 0.8}
    model, study = cohort("I(value(m)**2)", truth, square, 5000, [0, 0.5], "y ~ 1 + (1 | id)")
    tables, gathered, real = (study.visits, study.subjects), [], likelihood.mixture_tier
    monkeypatch.setattr(likelihood, "mixture_tier", lambda *a: gathered.append(a[4]) or real(*a))
    fit = model.fit(*tables, seed=1, progress=False)
    assert len(gathered[-1]) > 20
    agree(fit, model.fit(*tables, seed=1, progress=False, sampler="hmc"))


@pytest.mark.slow
def test_with_late_entry_and_centres_it_agrees_with_hmc(tmp_path):
    count, rng = 6000, np.random.default_rng(4)
    roster = pd.DataFrame({"id": np.arange(count), "site": np.arange(count) % 20})
    roster["entry"] = rng.uniform(0, 2, count)
    event = jf.Event("Surv(entry, end, died) ~ value(m) + (1 | site)", "weibull")
    model = jf.JointModel({"m": jf.Marker(LINE)}, {"death": event}, "t", origin=0)
    hazard = {"Intercept": -3, "shape": 1.2, "value(m)": 0.8, "sd(Intercept | site)": 0.4}
    study = model.simulate(
        roster, {"m": MARKER_TRUTH, "death": hazard}, visits=[0, 1, 2], follow_up=5, seed=2
    )
    fit = model.fit(study.visits, study.subjects, seed=1, progress=False)
    exact = model.fit(study.visits, study.subjects, seed=1, progress=False, sampler="hmc")
    assert fit.sampling["sampler"] == "marginal"
    agree(fit, exact)

    ours, theirs = fit._estimates.effects, exact._estimates.effects
    assert np.sqrt(np.mean(((ours.mean - theirs.mean) / theirs.sd) ** 2)) < 3 / 1000**0.5
    assert np.mean(ours.sd / theirs.sd) == pytest.approx(1, abs=0.01)
    scores = (ours.whole - theirs.mean) / theirs.sd
    assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=0.02)

    fit.save(tmp_path / "fit.nc")
    checks = jf.load(tmp_path / "fit.nc").check().set_index("check")
    assert checks.index.str.startswith("marginal sampler").sum() == 2
    assert "fail" not in checks["verdict"].str.lower().tolist()


@pytest.mark.slow
def test_a_subjects_sd_includes_that_of_their_fixed_effect():
    """Precise visits fix each subject's level, so their effect is as uncertain as their group's
    mean: 1 / √20 in a group of 20."""
    rng, count = np.random.default_rng(5), 5000
    visits = pd.DataFrame({"id": np.arange(count).repeat(4), "t": np.tile(range(4), count)})
    visits["rare"] = (visits["id"] < 20) * 1
    visits["y"] = rng.normal(size=count).repeat(4) + 0.1 * rng.normal(size=4 * count)
    model = jf.JointModel({"m": jf.Marker("y ~ rare + (1 | id)")}, time="t")
    fit = model.fit(visits, seed=1, progress=False)
    assert fit.sampling["sampler"] == "marginal"
    of_the_mean = fit.draws()["m: rare"].std()
    assert of_the_mean == pytest.approx(20**-0.5, rel=0.1)
    effects = fit.random_effects().set_index("id")
    rare = effects.loc[[str(k) for k in range(20)]]
    assert rare["sd"].to_numpy() == pytest.approx(np.hypot(of_the_mean, 0.05), rel=0.02)
    assert effects["sd"].median() == pytest.approx(np.hypot(count**-0.5, 0.05), rel=0.02)
