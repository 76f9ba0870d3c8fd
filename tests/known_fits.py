"""A `Fit` whose parameters are known, for tests of what a fit does with its own study."""

import numpy as np

import jointfit as jf
from jointfit.data.assemble import assemble
from jointfit.learning.learn import learn
from jointfit.posterior.posterior import Posterior
from jointfit.sampling.convergence import Diagnostics
from jointfit.sampling.sample import Effects
from jointfit.simulate.parameter_values import from_names


def fit_at(model, tables, parameters, spread=None, draws=400):
    """Each draw is `parameters`, but for normal noise with the SDs in `spread`, which is keyed by
    submodel and term. The subjects' own random effects are all 0."""
    study, audit = assemble(model, *tables)
    frozen, rng = learn(model, study)[0], np.random.default_rng(0)
    values = np.tile(from_names(frozen, parameters), (2, draws // 2, 1))
    for k, parameter in enumerate(frozen.parameters):
        if sd := (spread or {}).get((parameter.submodel, parameter.term)):
            noise = rng.normal(size=values.shape[:2])
            values[..., k] += sd * (noise - noise.mean()) / noise.std()
    diagnostics = Diagnostics(*np.array([[1000], [1000], [1], [0]]).repeat(frozen.form.size, 1))
    zeros = np.zeros((frozen.form.effects, len(study)))
    effects = Effects(zeros, zeros, np.tile(zeros, (draws, 1, 1)), np.arange(draws))
    record = {"faults": []}
    return jf.Fit(Posterior(frozen, values, diagnostics, record, study, audit, {}, effects))
