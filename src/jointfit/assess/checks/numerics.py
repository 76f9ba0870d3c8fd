"""Checks of the arithmetic: gradients, the cumulative hazard and the quadrature."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.arrays.spans import AtRisk, Span
from jointfit.assess.checks.verdicts import Check, numerical, skipped
from jointfit.data.episodes import episodes_of
from jointfit.likelihood.batch import Batch
from jointfit.likelihood.population import constrain
from jointfit.quadrature.time import Rule
from jointfit.sampling.accuracy import TOLERANCE, Auditor, Paired
from jointfit.sampling.kernels.hmc import HMC
from jointfit.sampling.kernels.kernel import Metric
from jointfit.sampling.target import Target

_GRADIENT_TOLERANCE = 1e-4
_STEPS = (1e-3, 1e-5)  # in posterior SDs. The better one counts: a kink can spoil the longer.


def _only(risks: tuple[AtRisk, ...], chosen: np.ndarray) -> tuple[AtRisk, ...]:
    """The same arrays, with the records of all but the chosen subjects [block, subject] erased."""

    def rows(owner: np.ndarray | None) -> np.ndarray:
        return (chosen if owner is None else np.take_along_axis(chosen, owner, 1))[:, None]

    def erased(span: Span) -> Span:
        return replace(span, weights=span.weights * rows(span.owner))

    return tuple(
        AtRisk(
            erased(span),
            events
            and events._replace(of={k: own & rows(events.owner) for k, own in events.of.items()}),
            window and erased(window),
        )
        for span, events, window in risks
    )


def gradient_checks(
    layout: Layout, target: Target, points: Paired, z: np.ndarray, uses_gradients: bool
) -> Iterator[Check]:
    """The sampler's own compiled gradient against central differences of its own log density."""
    has_event = np.bincount(layout.study.events.subject, minlength=len(layout.study)) > 0
    rng = np.random.default_rng(0)
    for kind, members in (("event", has_event), ("censored", ~has_event)):
        names = [f"gradient in {part}, {kind} records" for part in ("theta", "b")]
        if not uses_gradients or not members.any():
            reason = (
                f"There are no {kind} records."
                if uses_gradients
                else "Metropolis takes no gradient."
            )
            yield from (skipped(name, reason) for name in names)
            continue
        chosen = layout.blocks.pack(members)
        kernel = HMC(
            layout,
            target._replace(
                blocks=target.blocks._replace(risks=_only(target.blocks.risks, chosen))
            ),
            is_single=False,
        )
        errors = [
            _gradient_errors(kernel, Metric(theta, points.cholesky), own, chosen, rng)
            for theta, own in zip(points.theta, z, strict=False)
        ]
        for name, error in zip(names, np.max(errors, 0), strict=True):
            yield numerical(
                name,
                error,
                "at most",
                _GRADIENT_TOLERANCE,
                f"The largest relative difference from finite differences, at {len(errors)} "
                "points.",
                "Correct or remove any custom derivative in your functions, or use the "
                "Metropolis sampler.",
            )


def _gradient_errors(
    kernel: HMC, metric: Metric, z: np.ndarray, chosen: np.ndarray, rng: np.random.Generator
) -> tuple[float, float]:
    x = np.zeros(len(metric.centre))
    grad_x, grad_z = kernel.gradient(metric, x, z)

    def error(dx: np.ndarray, dz: np.ndarray) -> float:
        exact, best = grad_x @ dx + np.vdot(grad_z, dz), np.inf
        for step in _STEPS:
            up, down = (
                float(kernel.state_at(metric, h * dx, z + h * dz).log_density)
                for h in (step, -step)
            )
            best = np.fmin(best, abs((up - down) / (2 * step) - exact) / (1 + abs(exact)))
            if best < _GRADIENT_TOLERANCE / 100:
                break
        return float(best)

    # What the hazard adds to z's gradient is one direction, so that errors in it cannot cancel.
    directions = [d * chosen[:, None] for d in (grad_z + z, *rng.standard_normal((3, *z.shape)))]
    in_b = [error(x, d / max(np.linalg.norm(d), 1e-300)) for d in directions]
    axes = list(metric.axes)
    if (count := len(x) - len(axes)) > 0:  # the centres' effects, in a few directions at once
        axes += list(np.pad(rng.standard_normal((3, count)) / count**0.5, ((0, 0), (len(axes), 0))))
    return max(error(axis, 0 * z) for axis in axes), max(in_b)


def hazard_checks(
    layout: Layout, risks: tuple[AtRisk, ...], rule: Rule, values: np.ndarray, b: np.ndarray
) -> Iterator[Check]:
    frozen, study, blocks = layout.frozen, layout.study, layout.blocks
    if not frozen.hazards:
        return
    batch, length = Batch(frozen, study, values, b, calls=5), study.records.exit - frozen.origin
    cuts = frozen.origin + length * np.linspace(0, 1, 5)[:, None]
    steps = np.hstack(
        [batch.cumulative(cuts[k], cuts[k + 1], rule.own_nodes()) for k in range(4)]
        + [batch.over(own.span) for own in risks]
    )
    yield numerical(
        "H is finite, non-negative and non-decreasing",
        int((~(np.isfinite(steps) & (steps >= 0))).any((0, 1)).sum()),
        "at most",
        0,
        f"Subjects for whom it is not, over quarters of their follow-up, at {len(values)} draws.",
        "Use functions that are defined for every value of the trajectory, and let the "
        "quadrature refine itself.",
    )
    gaps = []
    for (span, *_), episodes in zip(
        risks, episodes_of(frozen.spec, study, frozen.origin), strict=True
    ):
        covered, (subject, start, stop) = np.zeros(blocks.real.shape), episodes.at_risk
        owner = np.arange(blocks.size) if span.owner is None else span.owner
        np.add.at(covered, (np.arange(blocks.count)[:, None], owner), span.weights.sum(1))
        gaps.append(blocks.unpack(covered) - np.bincount(subject, stop - start, len(study)))
    yield numerical(
        "H runs through each subject's own time",
        np.abs(gaps).max() / length.max(),
        "at most",
        1e-9,
        "The largest gap between a subject's quadrature weights and their time at risk, relative "
        "to the longest.",
        "This is a fault in jointfit. Please report it.",
    )


def quadrature_checks(
    auditor: Auditor, rule: Rule, points: Paired, is_posterior: bool
) -> Iterator[Check]:
    frozen = auditor.layout.frozen
    if not frozen.hazards:
        return
    error, changes = auditor.compare(rule, rule.finer().finer_at_entry(), points)
    remedy = (
        "Leave 'nodes' unset, so that the rule refines itself. If it is unset, use a smoother or "
        "less steep association."
    )
    for part, figure, detail in (
        (
            "log-likelihood",
            error.log_likelihood,
            f"The SD of its change across draws. The rule is {rule}.",
        ),
        ("gradient", error.gradient, "Its largest change, per posterior SD."),
    ):
        yield numerical(f"doubled quadrature: {part}", figure, "at most", TOLERANCE, detail, remedy)
    if is_posterior:
        values = constrain(frozen.form, frozen.coordinates, points.theta).values
        with np.errstate(invalid="ignore"):
            weights = np.exp(changes - changes.max())
            shift = np.abs(weights @ values / weights.sum() - values.mean(0)) / values.std(0)
        detail = "The largest move, in posterior SDs, found by reweighting the draws."
        yield numerical(
            "doubled quadrature: posterior means", shift.max(), "at most", TOLERANCE, detail, remedy
        )
