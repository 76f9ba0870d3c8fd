"""Small studies, and direct access to the likelihood, for the tests."""

from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jointfit as jf
from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import at_risk
from jointfit.catalog.backend import float64
from jointfit.data.assemble import assemble
from jointfit.latent.posterior import first_block
from jointfit.learning.learn import learn
from jointfit.likelihood.events import event_log_likelihood
from jointfit.likelihood.hazard import cumulative_hazards, log_hazards
from jointfit.likelihood.trajectory import subjects_given
from jointfit.posterior.estimates import Estimates
from jointfit.sampling.convergence import Diagnostics
from jointfit.sampling.start import rough_values
from jointfit.sampling.target import build_target, gradient, log_density
from jointfit.simulate.parameter_values import from_names

MODELS = Path(__file__).parents[1] / "benchmarks" / "models"
LINE = "y ~ t + (t | id)"


def model_of(hazard="x + value(m)", marker=LINE, baseline="weibull", surv="end, died", **options):
    if isinstance(marker, str):
        marker = jf.Marker(marker)
    event = jf.Event(f"Surv({surv}) ~ {hazard}", baseline, **options.pop("event", {}))
    return jf.JointModel({"m": marker}, {"death": event}, "t", **options)


def small_study(n=40, seed=0):
    """Tables with no particular truth behind them."""
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame(
        {
            "id": np.arange(1, n + 1),
            "end": rng.uniform(2, 8, n),
            "died": np.arange(n) % 2,
            "x": rng.normal(size=n),
            "arm": np.array(["a", "b", "c"])[np.arange(n) % 3],
        }
    )
    who = np.repeat(np.arange(n), 5)
    t = subjects["end"].to_numpy()[who] * np.tile([0, 0.2, 0.45, 0.7, 0.95], n)
    y = 0.5 + rng.normal(size=n)[who] + rng.normal(0.2, 0.2, n)[who] * t
    return pd.DataFrame({"id": who + 1, "t": t, "y": rng.normal(y, 0.3)}), subjects


def cohort(n, seed, log_hazard, follow_up=(2, 12)):
    """A simulation that shares no code with jointfit: a linear marker, and event times from a
    fine grid. `log_hazard(t, m, subjects)` has the subjects on its last axis."""
    rng = np.random.default_rng(seed)
    b = rng.multivariate_normal([0.5, 0.18], [[1, 0.07], [0.07, 0.033]], n)
    subjects = pd.DataFrame({"id": np.arange(n), "treated": np.arange(n) % 2})
    subjects["age"] = rng.normal(60, 10, n)
    edges = follow_up[1] * np.linspace(0, 1, 4001)[:, None] ** 2
    t = (edges[1:] + edges[:-1]) / 2
    total = np.cumsum(
        np.exp(log_hazard(t, b[:, 0] + b[:, 1] * t, subjects)) * np.diff(edges, axis=0), 0
    )
    event = np.append(t, np.inf)[(total < rng.exponential(size=n)).sum(0)]
    censoring = rng.uniform(*follow_up, n)
    subjects["end"], subjects["died"] = np.minimum(event, censoring), (event <= censoring) * 1
    times = np.arange(12)[:, None] + rng.uniform(-0.3, 0.3, (12, n))
    times[0] = 0
    visit, who = np.nonzero(times < subjects["end"].to_numpy())
    t = times[visit, who]
    y = rng.normal(b[who, 0] + b[who, 1] * t, 0.35)
    return pd.DataFrame({"id": who, "t": t, "y": y}), subjects


MARKER_TRUTH = {
    "Intercept": 0.5,
    "t": 0.18,
    "sigma": 0.35,
    "sd(Intercept)": 1.0,
    "sd(t)": 0.033**0.5,
    "cor(Intercept, t)": 0.07 / 0.033**0.5,
}


class Likelihood:
    """The product's own event likelihood on a study, at parameters of the test's choosing."""

    def __init__(self, model, visits, subjects=None, constants=None):
        self.study = assemble(model, visits, subjects)[0]
        self.frozen, self.pilot = learn(model, self.study, constants)
        self.layout, self.form = (
            Layout.of(self.frozen, self.study, len(self.study)),
            self.frozen.form,
        )
        self.names = [f"{p.submodel}:{p.term}" for p in self.frozen.parameters]
        self.rule = self.layout.initial_rule()

    def values(self, given):
        """Anything not given is 0, or 1 if it has to be positive."""
        values = np.array([float(p.positive) for p in self.frozen.parameters])
        for name, value in given.items():
            values[self.names.index(name)] = value
        return values

    def target(self, layout=None):
        values = rough_values(self.frozen, self.study, self.pilot)
        return build_target(layout or self.layout, self.rule, values)

    def subjects(self, values, b):
        """`b` is [effect, subject]. The result has JAX arrays if `values` is one."""
        return subjects_given(self.form, values, b, first_block(self.layout.subjects))

    def records(self, values, b, rule=None):
        """Each subject's event log-likelihood."""
        with jax.ensure_compile_time_eval():
            risks = first_block(at_risk(self.layout, rule or self.rule))
        with float64():
            return event_log_likelihood(self.form, self.subjects(values, b), risks)

    def cumulative(self, values, b, rule=None):
        span = first_block(at_risk(self.layout, rule or self.rule))[0].span
        with float64():
            return np.array(
                [*cumulative_hazards(self.form, self.subjects(values, b), span).values()]
            )

    def log_hazard(self, values, b, t):
        """The first hazard's, as [time, subject]."""
        times = np.repeat(np.array(t, float)[:, None], len(self.study), 1)
        at = first_block(self.layout.at(times, self.frozen.spec.events))
        with float64():
            result, *_ = log_hazards(self.form, self.subjects(values, b), at).values()
        return np.broadcast_to(result, times.shape)


def assert_meets_reference(summary, case):
    """Each mean within 0.25 reference SDs, and each SD from 0.85 to 1.18 times the reference."""
    reference = pd.read_csv(Path(__file__).parent / "sampling" / "reference" / f"{case}.csv")
    both = reference.merge(summary, on=["submodel", "term"], suffixes=("_reference", ""))
    assert len(both) == len(reference)
    assert both["ess_bulk"].min() >= 1000
    assert ((both["mean"] - both["mean_reference"]).abs() < 0.25 * both["sd_reference"]).all()
    assert (both["sd"] / both["sd_reference"]).between(0.85, 1.18).all()


def assert_recovers(fit, truth, sds=3.5):
    """3.5 posterior SDs: a chance of about 1 in 2,000 for each parameter."""
    summary = fit.summary().set_index(["submodel", "term"])
    for submodel, terms in truth.items():
        for term, value in terms.items():
            row = summary.loc[submodel, term]
            assert abs(row["mean"] - value) < sds * row["sd"], (submodel, term, row["mean"], value)


def people(n, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {"id": np.arange(n), "treated": np.arange(n) % 2, "closes": rng.uniform(4, 8, n)}
    )


def simulated(model, truth, n, seed=1, **options):
    plan = {"visits": [0, 0.5, 1, 2, 3, 4, 5, 6], "follow_up": "closes"} | options
    return model.simulate(people(n), {"m": MARKER_TRUTH} | truth, seed=seed, **plan)


def fitted(model, study, **settings):
    return model.fit(*study[:2], **{"seed": 1, "progress": False} | settings)


def pbc_model(term, baseline="weibull"):
    return jf.JointModel(
        {"bili": jf.Marker("log(bilirubin) ~ year + (year | id)")},
        {"death": jf.Event(f"Surv(years, status == 'dead') ~ treated + age + {term}", baseline)},
        "year",
    )


def pbc_parameters(term, alpha, shape):
    spread = {
        "sd(Intercept)": 1,
        "sd(year)": 0.032**0.5,
        "cor(Intercept, year)": 0.075 / 0.032**0.5,
    }
    return {
        "bili": {"Intercept": 0.5, "year": 0.18, "sigma": 0.35} | spread,
        "death": {"Intercept": -7.9, "treated": -0.04, "age": 0.062, term: alpha, "shape": shape},
    }


def at_parameters(model, tables, parameters, constants=None):
    """A model that predicts from one known vector of parameters."""
    frozen = learn(model, assemble(model, *tables)[0], constants)[0]
    values = np.tile(from_names(frozen, parameters), (2, 16, 1))
    diagnostics = Diagnostics(*np.array([[1000], [1000], [1], [0]]).repeat(frozen.form.size, 1))
    return jf.Predictor(Estimates(frozen, values, diagnostics, {"faults": []}))


def value_and_gradient(program, target, theta, z):
    own, rest, _ = log_density(program, target, theta, z)
    return own.sum() + rest, *gradient(program, target, theta, z)


def at_truth(model, truth):
    tables = model.simulate(60, truth, visits=[0, 0.3, 0.6, 1, 1.5], follow_up=2.5, seed=1)[:2]
    return at_parameters(model, tables, truth)
