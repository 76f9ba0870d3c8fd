"""Findings about the model, which real data may rightly raise."""

from collections.abc import Iterator

import numpy as np

from jointfit.assess.checks.verdicts import Check, finding
from jointfit.data.episodes import observed_episodes, on_own_clock
from jointfit.data.nonparametric import kaplan_meier, nelson_aalen
from jointfit.data.study import Study
from jointfit.data.turnbull import turnbull
from jointfit.likelihood.batch import Batch
from jointfit.likelihood.population import constrain, log_prior, unconstrain
from jointfit.posterior.posterior import Posterior
from jointfit.predict.curve import readings_over_follow_up
from jointfit.simulate.inspections import as_inspected
from jointfit.simulate.replicates import observed_records, replicates

_QUARTILES = np.array([0.25, 0.75])
_EXTREME_SUBJECTS = 5
_REPLICATES = 99
_MOST_SUBJECTS = 5000  # whose curve is replicated


def identification(posterior: Posterior) -> Iterator[Check]:
    frozen = posterior.frozen
    simpler = (
        "Use fewer or simpler terms, or a prior that you can defend; do not read much into this "
        "estimate."
    )
    for position, p in enumerate(frozen.parameters):
        if p.kind in ("unknown", "association") and p.prior and not p.shrunk_by:
            own = np.ptp(np.quantile(posterior.pooled[:, position], _QUARTILES))
            ratio = own / np.ptp(p.prior.quantile(_QUARTILES, p.kind == "unknown" and p.positive))
            yield finding(
                f"contraction: {p.submodel}: {p.term}",
                1 - ratio**2,
                "at least",
                0.5,
                "1 minus the squared ratio of the posterior's interquartile range to the prior's.",
                simpler,
            )
    for k, hazard in enumerate(frozen.hazards):
        events, name = len(posterior.study.events_of(k).time), hazard.name
        terms = len(frozen.form.fixed_of(name)) + len(hazard.spec.smooths)
        if terms:
            yield finding(
                f"events per term: {name}",
                events / terms,
                "at least",
                10,
                f"{events} events for {terms} term(s).",
                simpler,
            )
        for position in frozen.positions(name, "association"):
            p = frozen.parameters[position]
            if position in np.atleast_1d(posterior.record.get("bimodal_parameter", [])):
                positive = float(np.mean(posterior.pooled[:, position] > 0))
                yield finding(
                    f"second mode: {name}: {p.term}",
                    min(positive, 1 - positive),
                    "at most",
                    0.005,
                    "The posterior has a mode on each side of zero. This is the lighter's weight.",
                    "The markers barely measure this term, so it acts as a frailty of either "
                    "sign. Report its interval and not its mean, or leave it out.",
                )
            yield finding(
                f"information in {_EXTREME_SUBJECTS} subjects: {name}: {p.term}",
                _concentration(posterior, k, position),
                "at most",
                0.5,
                "The share of the coefficient's information that comes from its "
                f"{_EXTREME_SUBJECTS} most extreme subjects.",
                "Look at the subjects with extreme trajectories, and refit without them or with "
                "a bounded function.",
            )
        for node, (at_events, at_risk) in readings_over_follow_up(posterior, k).items():
            low, high = at_events.min(), at_events.max()
            yield finding(
                f"supported range: {name}: {node.text}",
                np.mean((at_risk >= low) & (at_risk <= high)),
                "at least",
                0.5,
                f"Events occur from {low:.3g} to {high:.3g}. This is the share of subjects' "
                "trajectories inside that range.",
                "Outside that range the association is an extrapolation of its formula. Report "
                "it within the range only.",
            )


def _concentration(posterior: Posterior, k: int, position: int) -> float:
    """A subject's information is the integral of h (f - mean f)², found from H's derivatives."""
    (values, b), spec = posterior.paired(20), posterior.frozen.spec
    subject, start, stop = observed_episodes(spec, posterior.study, list(spec.events)[k])[0]
    step = np.zeros(values.shape[1])
    step[position] = 0.01 * posterior.frozen.parameters[position].scale
    batch = Batch(posterior.frozen, posterior.study.of(subject), values, b[..., subject])
    span, totals = batch.span(start, stop, posterior.rule.own_nodes()), []
    for shift in (-step, 0, step):
        batch.values = values + shift
        totals.append(batch.over(span)[:, k])
    low, here, high = totals
    # Scaling H by exp(-mean f * step) is what centres the term.
    centring = np.sqrt(low.sum(1, keepdims=True) / high.sum(1, keepdims=True))
    information = np.sort(
        np.bincount(subject, (low / centring - 2 * here + high * centring).mean(0))
    )
    return float(information[-_EXTREME_SUBJECTS:].sum() / information.sum())


def prior_sensitivity(posterior: Posterior) -> Iterator[Check]:
    """Power-scaling (Kallioinen et al. 2024), by its derivative: raising the prior to a power
    moves an expectation by its covariance with the log prior."""
    frozen, values = posterior.frozen, posterior.pooled
    where = frozen.coordinates
    pivots = constrain(frozen.form, where, unconstrain(frozen.form, where, values)).log_pivots
    prior = log_prior(frozen.form, where, values, pivots)
    prior = (prior - prior.mean()) * np.log(2)
    # A spline's own spread always follows its prior. What matters is whether anything else does.
    rows = np.flatnonzero([p.shown and p.kind != "shrinkage" for p in frozen.parameters])
    standard = (values[:, rows] - values[:, rows].mean(0)) / values[:, rows].std(0)
    products = np.stack([standard, (standard**2 - 1) / 2]) * prior[:, None]
    change = np.abs(products.mean(1))
    noise = 2 * products.std(1) / np.sqrt(np.maximum(posterior.diagnostics.least_ess[rows], 1))
    moment, worst = np.unravel_index((change - noise).argmax(), change.shape)
    yield finding(
        "prior sensitivity",
        change[moment, worst],
        "at most",
        0.25 + noise[moment, worst],
        f"The move in the {('mean', 'SD')[moment]} of {posterior.names[rows[worst]]}, in "
        "posterior SDs, if the priors were squared.",
        "The prior shapes this estimate. Make sure that you believe it, and report the fit under "
        "another one too.",
    )


def kaplan_meier_fit(posterior: Posterior, rng: np.random.Generator) -> Iterator[Check]:
    if not posterior.frozen.hazards:
        return
    if len(posterior.study) > _MOST_SUBJECTS:
        posterior = posterior.of(
            np.sort(rng.choice(len(posterior.study), _MOST_SUBJECTS, replace=False))
        )
    spec, ids, names = (
        posterior.frozen.spec,
        posterior.study.ids,
        list(posterior.frozen.spec.events),
    )
    count = _REPLICATES if len(names) <= 4 else 20 * len(names)
    data, imputed = posterior.study.records, observed_records(posterior, rng)
    has_intervals = (data.upper > data.exit).any()
    studies = [Study.of_outcomes(ids, imputed, posterior.study.past)]
    studies += replicates(
        posterior, count, rng, lambda own, _: Study.of_outcomes(ids, own.records, own.past)
    )
    for name in names:
        at_risk = []
        for study in studies:
            episodes, has_event = observed_episodes(spec, study, name)
            _, start, stop = on_own_clock(spec, study, name, episodes, posterior.frozen.origin)
            at_risk.append((start, stop, has_event))
        # The grid comes from all the studies alike, so that it favours none of them.
        times = np.concatenate([stop[has_event] for _, stop, has_event in at_risk])
        grid = np.quantile(times, np.linspace(0.05, 0.95, 19))
        if has_intervals:
            seen = [data, *(as_inspected(s.records, data, imputed, rng) for s in studies[1:])]
            estimator = "Turnbull"
            curves = np.array(
                [turnbull(r.entry, r.exit, r.upper, r.cause == 0, grid) for r in seen]
            )
        elif spec.has_history:
            estimator = "Nelson-Aalen"
            curves = np.array([nelson_aalen(*times, grid) for times in at_risk])
        else:
            estimator = "Kaplan-Meier"
            curves = np.array([kaplan_meier(*times, grid)[0] for times in at_risk])
        gaps = np.abs(curves - curves.mean(0)) / np.maximum(curves.std(0), 1e-12)
        yield finding(
            f"{estimator} against replicates: {name}",
            np.mean(gaps.max(1) >= gaps[0].max()),
            "at least",
            0.05 / len(names),
            f"A p-value from {count} replicates. The data's curve is {gaps[0].max():.1f} SDs from "
            f"theirs at time {grid[gaps[0].argmax()]:.3g}.",
            "Try the P-spline baseline or more knots, a more flexible trajectory, or another "
            "association. See predictive_check().",
        )
