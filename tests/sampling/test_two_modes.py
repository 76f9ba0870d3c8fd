"""A posterior with two modes, whose weights are known by symmetry."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import norm

import jointfit as jf
from jointfit.sampling import running, stopping
from jointfit.sampling.convergence import effective_size
from jointfit.sampling.signs import mirrored_mass

LEAN, WIDTH = 1.0, 1.5  # of the association's prior
PINNED = {
    "Intercept": "normal(0, 0.01)",
    "sigma": "lognormal(1.1, 0.05)",
    "sd(Intercept)": "lognormal(0, 0.05)",
}
PRIORS = {"value(m)": f"normal({LEAN}, {WIDTH})", "Intercept": "normal(0, 3)"}
MARKERS = {"m": jf.Marker("y ~ 1 + (1 | id)", priors=PINNED)}


def model_of(formula="Surv(end, died) ~ value(m)", priors=PRIORS, **options):
    return jf.JointModel(
        MARKERS, {"death": jf.Event(formula, "exponential", priors=priors, **options)}, "t"
    )


def with_twins(y, rows):
    """Each subject gets a twin with the opposite marker, so the likelihood is even in the sign."""
    ids, times = np.indices((2 * len(y), y.shape[1])).reshape(2, -1)
    visits = pd.DataFrame({"id": ids, "t": times / 10, "y": np.ravel([y, -y])})
    return visits, pd.concat([rows, rows.assign(id=rows["id"] + len(y))], ignore_index=True)


def mirrored(n=150):
    rng = np.random.default_rng(0)
    end = rng.exponential(size=n) / np.exp(-1 + 1.6 * rng.normal(size=n))
    subjects = pd.DataFrame({"id": np.arange(n), "end": np.minimum(end, 20), "died": end < 20})
    return with_twins(3.2 * rng.normal(size=(n, 1)), subjects.assign(centre=subjects["id"] % 6))


def fitted(model=None, study=None, **settings):
    return (model or model_of()).fit(*study or mirrored(), seed=1, progress=False, **settings)


def assert_weights_follow_the_prior(fit, hazard="death", term="value(m)", lean=LEAN):
    """Given the size of α, the odds of a positive sign are the prior's."""
    draws = fit.to_arviz()["posterior"][hazard].sel({f"{hazard}[term]": term}).values
    assert np.mean(abs(draws) < 0.2) == 0  # no path crosses
    surprise = (draws > 0) - expit(2 * abs(draws) * lean / WIDTH**2)
    error = surprise.std() / np.sqrt(effective_size(surprise[None])[0])
    assert abs(surprise.mean()) < 3 * error < 0.08
    assert fit.converged


@pytest.fixture(scope="module")
def fit():
    return fitted()


def test_each_mode_has_the_weight_that_the_prior_gives_it(fit):
    assert_weights_follow_the_prior(fit)
    found = fit.check().set_index("check").loc["second mode: death: value(m)"]
    assert found["verdict"] == "warning"


@pytest.mark.slow
def test_a_mode_that_is_narrow_is_not_taken_for_the_only_one():
    """Recurrent events tell the size of α so well that its spread gives no cause for doubt."""
    rng, n = np.random.default_rng(0), 60
    rows = []
    for subject, count in enumerate(rng.poisson(np.exp(0.9 * rng.normal(size=n)))):
        stop = np.append(np.sort(rng.uniform(size=count)), 1)
        rows += [(subject, *pair) for pair in zip(np.append(0, stop[:-1]), stop, strict=True)]
    rows = pd.DataFrame(rows, columns=["id", "start", "stop"]).eval("fell = stop < 1")
    model = model_of("Surv(start, stop, fell) ~ value(m)", recurrent=True)
    y = rng.normal(size=(n, 1)) + 3 * rng.normal(size=(n, 2))
    assert_weights_follow_the_prior(fitted(model, with_twins(y, rows)))


@pytest.mark.slow
def test_both_modes_are_weighed_with_centres_and_resumed(tmp_path, monkeypatch):
    model = model_of("Surv(end, died) ~ value(m) + (1 | centre)")
    fit = fitted(model)
    assert_weights_follow_the_prior(fit)
    assert_resumes(fit, tmp_path, monkeypatch)


@pytest.mark.slow
def test_both_modes_are_weighed_in_a_large_study():
    """The marginal sampler finds both, and gives way."""
    fit = fitted(study=mirrored(1500), sampler="marginal")
    assert fit.sampling["marginal_refusal"] == "death: value(m) has two modes"
    assert_weights_follow_the_prior(fit)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["nuts", "metropolis"])
def test_every_sampler_weighs_both_modes(sampler):
    assert_weights_follow_the_prior(fitted(sampler=sampler))


@pytest.mark.slow
def test_two_associations_each_have_their_own_two_modes():
    """A second marker drives a second cause, and it is mirrored apart from the first."""
    rng, n = np.random.default_rng(0), 110
    times = rng.exponential(size=(2, n)) / np.exp(-1 + 2 * rng.normal(size=(2, n)))
    y, w = 3.2 * rng.normal(size=(2, n))
    subjects = pd.DataFrame({"end": times.min(0), "cause": times.argmin(0) + 1})
    subjects.loc[subjects["end"] > 20] = 20, 0
    twins = [subjects.assign(y=a * y, w=b * w) for a in (1, -1) for b in (1, -1)]
    table = pd.concat(twins, ignore_index=True).rename_axis("id").reset_index().assign(t=0.0)
    priors = {"value(n)": f"normal({-LEAN / 2}, {WIDTH})", "Intercept": "normal(0, 3)"}
    model = jf.JointModel(
        MARKERS | {"n": jf.Marker("w ~ 1 + (1 | id)", priors=PINNED)},
        {
            "death": jf.Event("Surv(end, cause == 1) ~ value(m)", "exponential", priors=PRIORS),
            "cure": jf.Event("Surv(end, cause == 2) ~ value(n)", "exponential", priors=priors),
        },
        "t",
        correlated=False,
    )
    fit = fitted(model, (table,))
    assert_weights_follow_the_prior(fit)
    assert_weights_follow_the_prior(fit, "cure", "value(n)", -LEAN / 2)


@pytest.mark.filterwarnings("ignore::jointfit.errors.ConvergenceWarning")
def test_a_mode_that_no_chain_reaches_is_not_called_converged(monkeypatch):
    from jointfit.sampling import modes

    monkeypatch.setattr(modes, "_NEGLIGIBLE", 1.0)  # every chain starts in the heavier
    monkeypatch.setattr(modes.Jumping, "_jumped", lambda self, state, metric, rng: state)
    fit = fitted()
    assert not fit.converged
    assert "no chain reached a mode" in " ".join(fit.problems)


def test_a_term_that_is_well_measured_costs_no_search(monkeypatch):
    from jointfit.sampling import modes

    rng, n = np.random.default_rng(0), 300
    level = rng.normal(size=n)
    end = rng.exponential(size=n) / np.exp(-1 + level)
    visits = pd.DataFrame({"id": np.arange(n), "t": 0.0, "y": level + 0.3 * rng.normal(size=n)})
    subjects = pd.DataFrame({"id": np.arange(n), "end": np.minimum(end, 20), "died": end < 20})
    precise = jf.Marker("y ~ 1 + (1 | id)", priors=PINNED | {"sigma": "lognormal(-1.2, 0.05)"})
    monkeypatch.setattr(modes, "begin", lambda *_: pytest.fail("Another side was warmed up."))
    assert fitted(model_of().update(markers={"m": precise}), (visits, subjects)).converged


def test_it_resumes_to_the_same_draws(fit, tmp_path, monkeypatch):
    assert_resumes(fit, tmp_path, monkeypatch)


def assert_resumes(fit, tmp_path, monkeypatch):
    def failing(group, kernel, tuning, until, tick):
        if until > 200:
            raise MemoryError
        return draw(group, kernel, tuning, until, tick)

    draw = stopping.draw
    monkeypatch.setattr(running, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(stopping, "draw", failing)
    with pytest.raises(MemoryError):
        fitted(fit.model, checkpoint=tmp_path / "checkpoint")
    monkeypatch.undo()
    assert (tmp_path / "checkpoint").exists()
    resumed = fitted(fit.model, checkpoint=tmp_path / "checkpoint")
    assert np.array_equal(resumed._posterior.values, fit._posterior.values)


def test_the_other_signs_mass_against_two_normal_likelihoods():
    """The markers alone give 0.6 ± 0.4, and the draws lie between zero and that."""
    draws = np.array([0.2, 0.4, 0.5])
    exact = np.mean(norm.pdf(-draws, 0.6, 0.4) / norm.pdf(draws, 0.6, 0.4))
    assert mirrored_mass(draws, 1.5, 0.4) == pytest.approx(exact)
    assert mirrored_mass(-draws, -1.5, 0.4) == pytest.approx(exact)
    # Neither draws on the wrong side, nor a large z from a barely measured term, rule it out.
    assert mirrored_mass(-draws, 5.0, 0.4) == 1
    assert mirrored_mass(draws, 3.0, 100.0) > 0.9
