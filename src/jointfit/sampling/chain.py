"""Chains: their states, their random numbers, and what they keep of their draws."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from jointfit.catalog.backend import Array, namespace
from jointfit.sampling.adaptation import StepSize
from jointfit.sampling.density import State
from jointfit.sampling.kernels.kernel import Kernel, Tuning
from jointfit.sampling.kernels.records import Record, Segment

Tick: TypeAlias = Callable[[int], bool]
"""Counts draws, and says whether to go on."""

# In a small study a call costs more than a draw. So as the step settles, each update of it rests on
# more draws: one more after every few updates, up to a limit.
_UPDATES_PER_EXTRA_DRAW = 3
_MOST_DRAWS_PER_UPDATE = 5


class Kept:
    """Every draw of θ. Of the random effects, running moments and a few whole draws.

    Draws times subjects is what would exhaust memory. So whole draws are kept at a stride, which
    doubles whenever they grow too many. On an accelerator, the effects stay there.
    """

    def __init__(self, most_whole: int) -> None:
        self.most_whole = most_whole
        self.stride = 1
        self.count = 0
        self.parts: list[Record] = []
        self.whole: dict[int, Array] = {}  # by the number of the draw
        self.sums: Array = np.zeros(())
        self.squares: Array = np.zeros(())

    def add(self, records: Record, effects: Array) -> None:
        self.parts.append(records)
        self.sums = effects.sum(0) + self.sums
        self.squares = (effects**2).sum(0) + self.squares
        for number in range(self.count, self.count + len(effects)):
            if number % self.stride == 0:
                self.whole[number] = effects[number - self.count].copy()
            if len(self.whole) > self.most_whole:
                self.stride *= 2
                self.whole = {k: b for k, b in self.whole.items() if k % self.stride == 0}
        self.count += len(effects)

    @property
    def records(self) -> Record:
        self.parts = [Record.joined(self.parts)]
        return self.parts[0]

    @property
    def divergences(self) -> int:
        return sum(int(part.diverging.sum()) for part in self.parts)


class Chain:
    def __init__(self, state: State, rng: np.random.Generator) -> None:
        self.state = state
        self.rng = rng
        self.kept = Kept(0)


def adapt(
    group: Sequence[Chain],
    kernel: Kernel,
    tuning: Tuning,
    acceptance_target: np.ndarray,
    count: int,
    tick: Tick,
) -> np.ndarray:
    """Take `count` draws of chains that move together while tuning their step, and return it."""
    size = StepSize(tuning.step, acceptance_target, kernel.largest_step)
    while count:
        per_update = min(1 + size.updates // _UPDATES_PER_EXTRA_DRAW, _MOST_DRAWS_PER_UPDATE)
        draws = min(count, kernel.batch, per_update)
        if not tick(draws * len(group)):
            break
        size.update(_advance(group, kernel, tuning._replace(step=size.trial), draws))
        count -= draws
    return size.settled


def draw(group: Sequence[Chain], kernel: Kernel, tuning: Tuning, until: int, tick: Tick) -> None:
    """Take draws of chains that move together, until each has kept that many."""
    while group[0].kept.count < until:
        count = min(kernel.batch, until - group[0].kept.count)
        if not tick(count * len(group)):
            break
        _advance(group, kernel, tuning, count)


def _advance(group: Sequence[Chain], kernel: Kernel, tuning: Tuning, count: int) -> np.ndarray:
    """Add `count` draws to each chain. Returns the mean acceptance of each tuned move."""
    rngs = [chain.rng for chain in group]
    by_chain: list[list[Segment]] = [[] for _ in group]
    for _ in range(kernel.strategy.moves.thinning):
        segments = kernel.advance_together([chain.state for chain in group], tuning, rngs, count)
        for chain, so_far, segment in zip(group, by_chain, segments, strict=True):
            chain.state = segment.end
            so_far.append(segment)
    acceptances = []
    for chain, segments in zip(group, by_chain, strict=True):
        records, effects = _thinned(segments)
        chain.kept.add(records, effects)
        acceptances.append(records.acceptance)
    return np.asarray(np.mean(acceptances, (0, 1)))


def _thinned(segments: Sequence[Segment]) -> tuple[Record, Array]:
    """Of k equal segments end to end, every k-th record and its effects.

    Each draw also answers for the transitions that led to it, so that no divergence is lost.
    """
    thinning = len(segments)
    if thinning == 1:
        return segments[0].records, segments[0].effects

    def by_draw(transitions: Array) -> Array:
        return transitions.reshape(-1, thinning, *transitions.shape[1:])

    every = Record(*map(by_draw, Record.joined([segment.records for segment in segments])))
    last = Record(*(part[:, -1] for part in every))._replace(
        diverging=every.diverging.any(1),
        evaluations=every.evaluations.sum(1),
        acceptance=every.acceptance.mean(1),
    )
    effects = [segment.effects for segment in segments]
    return last, by_draw(namespace(*effects).concatenate(effects))[:, -1]
