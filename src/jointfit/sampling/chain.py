"""Chains: their states, their random numbers, and what they keep of their draws."""

from collections.abc import Callable, Sequence

import numpy as np

from jointfit.catalog.backend import Array, namespace
from jointfit.sampling.adaptation import StepSize
from jointfit.sampling.kernels.kernel import Info, Kernel, State, Tuning

Tick = Callable[[int], bool]
"""Counts draws, and says whether to go on."""


class Kept:
    """Every draw of theta; of the random effects, running moments and a few whole draws.

    Draws times subjects is what would exhaust memory, so whole draws are thinned as they come.
    On an accelerator, the effects stay there.
    """

    def __init__(self, most_whole: int) -> None:
        self.most_whole, self.stride, self.count = most_whole, 1, 0
        self.parts: list[Info] = []
        self.whole: dict[int, Array] = {}
        self.sums: Array = np.zeros(())
        self.squares: Array = np.zeros(())

    def add(self, draws: Info, effects: Array) -> None:
        self.parts.append(draws)
        self.sums, self.squares = effects.sum(0) + self.sums, (effects**2).sum(0) + self.squares
        for k in range(self.count, self.count + len(effects)):
            if k % self.stride == 0:
                self.whole[k] = effects[k - self.count].copy()
            if len(self.whole) > self.most_whole:
                self.stride *= 2
                self.whole = {j: b for j, b in self.whole.items() if j % self.stride == 0}
        self.count += len(effects)

    @property
    def draws(self) -> Info:
        self.parts = [Info(*map(np.concatenate, zip(*self.parts, strict=True)))]
        return self.parts[0]


class Chain:
    def __init__(self, state: State, rng: np.random.Generator) -> None:
        self.state, self.rng, self.kept = state, rng, Kept(0)


def _advance(group: Sequence[Chain], kernel: Kernel, tuning: Tuning, count: int) -> np.ndarray:
    """Returns the mean acceptance."""
    rngs, rounds = [chain.rng for chain in group], []
    for _ in range(kernel.thinning):
        rounds.append(kernel.advance_together([c.state for c in group], tuning, rngs, count))
        for chain, (state, *_) in zip(group, rounds[-1], strict=True):
            chain.state = state
    found = [_thinned(own) for own in zip(*rounds, strict=True)]
    for chain, own in zip(group, found, strict=True):
        chain.kept.add(*own)
    return np.asarray(np.mean([draws.acceptance for draws, _ in found], (0, 1)))


def _thinned(rounds: Sequence[tuple[State, Info, Array]]) -> tuple[Info, Array]:
    """As many draws as one round has. Each also answers for the transitions that led to it."""
    _, infos, effects = zip(*rounds, strict=True)
    if len(rounds) == 1:
        return infos[0], effects[0]

    def by_draw(parts: Sequence[Array]) -> Array:
        return namespace(*parts).concatenate(parts).reshape(-1, len(rounds), *parts[0].shape[1:])

    every = Info(*map(by_draw, zip(*infos, strict=True)))
    last = Info(*(part[:, -1] for part in every))._replace(
        diverging=every.diverging.any(1),
        evaluations=every.evaluations.sum(1),
        acceptance=every.acceptance.mean(1),
    )
    return last, by_draw(effects)[:, -1]


def adapt(
    group: Sequence[Chain],
    kernel: Kernel,
    tuning: Tuning,
    target: np.ndarray,
    count: int,
    tick: Tick,
) -> np.ndarray:
    """Take draws of chains that move together while tuning their step size, and return it."""
    size = StepSize(tuning.step, target, kernel.largest_step)
    while count:
        # In a small study a call costs more than a draw, so later updates each rest on a few.
        draws = min(count, kernel.batch, 1 + size.count // 3, 5)
        if not tick(draws * len(group)):
            break
        size.update(_advance(group, kernel, tuning._replace(step=np.exp(size.current)), draws))
        count -= draws
    return np.asarray(np.exp(size.average))


def draw(group: Sequence[Chain], kernel: Kernel, tuning: Tuning, until: int, tick: Tick) -> None:
    while (count := min(kernel.batch, until - group[0].kept.count)) > 0 and tick(
        count * len(group)
    ):
        _advance(group, kernel, tuning, count)
