"""Each subject's likelihood, with their random effects integrated out.

The rule lives in z, where a subject's posterior hardly moves with theta. So it is centred once,
at the mean of theta, and then serves every draw.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jointfit.analysis.centring import centre, normalised
from jointfit.arrays.compiling import compiled
from jointfit.catalog.backend import Array, float64
from jointfit.data.study import Study
from jointfit.density.build import markers_at
from jointfit.density.markers import marker_log_likelihood
from jointfit.density.population import Population, population
from jointfit.density.target import Block, block_terms
from jointfit.density.transport import Centring
from jointfit.design.blocks import Layout
from jointfit.design.design import Design
from jointfit.design.form import Form
from jointfit.design.quadrature import Rule, is_affordable, normal_rule
from jointfit.sampling.resources import available_threads

_POINTS_AT_ONCE = 16
_MOST_POINTS = 2100
TOLERANCE = 0.005  # for any one subject
# Most subjects' posteriors are so nearly normal that a few points do. Such a rule errs in the
# same direction for everyone, so it must meet the tolerance for every 100 subjects together.
_COARSEST_LEVEL = -2


@compiled
def _log_ratios(
    form: Form, given: Population, block: Block, centring: Centring, points: Array
) -> Array:
    """The log of the integrand over the rule's own normal density, as [point, subject]."""

    def at(point: Array) -> Array:
        return block_terms(form, given, centring.place(point), block)[0] + 0.5 * point @ point

    total = jax.vmap(at)(points) + jnp.log(jnp.diagonal(centring.root)).sum(-1)
    for marker, data in zip(form.markers, block.markers, strict=True):
        if marker.conjugate:
            assert data.visits is not None
            total += marker_log_likelihood(marker, given.values, data.visits, 0 * centring.mean)
    return jnp.where(jnp.isnan(total), -jnp.inf, total)


class _Integrator:
    """For one block of subjects."""

    def __init__(self, form: Form, block: Block, typical: np.ndarray) -> None:
        self.form, self.block = form, jax.device_put(block)
        self.centring = centre(
            lambda trial: normalised(self.terms(typical, 0, trial)),
            normal_rule(form.effects, 0)[0],
            len(block.events.real),
        )

    def terms(self, values: np.ndarray, level: int, centring: Centring) -> np.ndarray:
        points, log_weights = normal_rule(self.form.effects, level)
        given, padded = (
            population(self.form, values),
            np.resize(points, (len(points) + -len(points) % _POINTS_AT_ONCE, points.shape[1])),
        )
        parts = [
            _log_ratios(self.form, given, self.block, centring, part)
            for part in np.split(padded, len(padded) // _POINTS_AT_ONCE)
        ]
        return np.asarray(np.concatenate(parts)[: len(points)] + log_weights[:, None])

    def integrals(self, values: np.ndarray, level: int) -> np.ndarray:
        results = np.empty((len(values), len(self.centring.mean.T)))
        for row, own in zip(results, values, strict=True):
            terms = self.terms(own, level, self.centring)
            largest = terms.max(0)
            row[:] = largest + np.log(np.exp(terms - largest).sum(0))
        return results


def marginal_blocks(
    design: Design,
    study: Study,
    rule: Rule,
    values: np.ndarray,
    tolerance: float = TOLERANCE,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block of subjects: the log-likelihoods [draw, subject], and their error, which is
    the change under a finer rule at a few draws."""
    layout = Layout(design, study)
    blocks = Block(markers_at(layout, values.mean(0), with_visits=True), layout.events(rule))
    trial, effects = values[:: -(-len(values) // 4)], design.form.effects
    budget = 2 * _MOST_POINTS * min(1, 200 / len(values))

    def integrate(k: int) -> tuple[np.ndarray, np.ndarray]:
        real, level = layout.real[k], _COARSEST_LEVEL if effects <= 3 else 0
        with float64():
            block = jax.tree.map(lambda x: x[k], blocks)
            integrator = _Integrator(design.form, block, values.mean(0))
            coarse = integrator.integrals(trial, level)
            while True:
                fine = integrator.integrals(trial, level + 1)
                error = (fine - coarse)[:, real]
                small = np.abs(error).max() < tolerance and (
                    level >= 0 or 100 * np.abs(error.mean(1)).max() < tolerance
                )
                if small or (level >= 0 and not is_affordable(effects, level + 2, budget)):
                    return integrator.integrals(values, level)[:, real], error.mean(0)
                level, coarse = level + 1, fine

    threads = available_threads()
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, layout.count, threads):  # so that unread results cannot pile up
            yield from pool.map(integrate, range(layout.count)[first : first + threads])


def marginal_at(design: Design, study: Study, values: np.ndarray) -> pd.DataFrame:
    """At one vector of values, with every rule refined until it no longer matters."""

    def under(rule: Rule) -> list[np.ndarray]:
        blocks = marginal_blocks(design, study, rule, values[None], TOLERANCE / 100)
        return [np.hstack(part).ravel() for part in zip(*blocks, strict=True)]

    rule = Layout(design, study).initial_rule().own_nodes()
    found, _ = under(rule)
    for _ in range(4):
        rule, before = rule.finer().finer_at_entry(), found
        found, error = under(rule)
        if np.abs(found - before).sum() < TOLERANCE:
            break
    error = np.abs(error) + np.abs(found - before)
    return pd.DataFrame({"id": study.ids, "log_likelihood": found, "error": error})
