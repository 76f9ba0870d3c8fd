"""The chains' draws, put together."""

from collections.abc import Sequence

import numpy as np

from jointfit.arrays.layout import Layout
from jointfit.sampling.chain import Chain
from jointfit.sampling.kernels.kernel import Info
from jointfit.sampling.sample import Effects

_WHOLE_DRAWS = (48, 400)  # the fewest and the most that the chains have room for
_WHOLE_NUMBERS = 4_000_000


def room_for_whole_draws(layout: Layout) -> int:
    return int(
        np.clip(
            _WHOLE_NUMBERS // (layout.blocks.real.size * layout.frozen.form.effects or 1),
            *_WHOLE_DRAWS,
        )
    )


def common_draws(chains: Sequence[Chain]) -> Info:
    """[chain, draw, ...], as far as every chain has come."""
    length = min(chain.kept.count for chain in chains)
    return Info(
        *(
            np.stack([part[:length] for part in parts])
            for parts in zip(*(c.kept.draws for c in chains), strict=True)
        )
    )


def whole_draws(
    chains: Sequence[Chain], most: int = _WHOLE_DRAWS[1], skipped: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of whole draws of the effects, and those draws."""
    length = min(chain.kept.count for chain in chains)
    whole = [
        (c * length + k, b)
        for c, chain in enumerate(chains)
        for k, b in chain.kept.whole.items()
        if skipped <= k < length
    ]
    position, effects = zip(*whole[:: -(-len(whole) // most)], strict=True)
    return np.array(position), np.array(effects)


def effects_of(chains: Sequence[Chain], layout: Layout) -> Effects:
    total = sum(chain.kept.count for chain in chains)
    mean = sum(np.asarray(chain.kept.sums) for chain in chains) / total
    variance = (sum(np.asarray(chain.kept.squares) for chain in chains) - total * mean**2) / (
        total - 1
    )
    position, whole = whole_draws(chains)
    parts = mean, np.sqrt(np.maximum(variance, 0)), whole.swapaxes(0, 1)
    mean, sd, whole = (layout.blocks.unpack(part)[..., np.argsort(layout.order)] for part in parts)
    return Effects(mean, sd, whole, position)


def subjects_r_hat(chains: Sequence[Chain], layout: Layout) -> np.ndarray:
    """The largest of each one's random effects. One stuck subject hardly shows in theta."""
    counts = np.array([chain.kept.count for chain in chains])[:, None, None, None]
    means = np.array([chain.kept.sums for chain in chains]) / counts
    within = (np.array([chain.kept.squares for chain in chains]) / counts - means**2).mean(0)
    ratio = means.var(0, ddof=1) / np.maximum(within, 1e-300)
    return np.asarray(np.sqrt(1 + layout.blocks.unpack(ratio).max(0, initial=0)))


def statistics(draws: Info, has_energy: bool) -> dict[str, np.ndarray]:
    return {
        "lp": draws.log_density,
        "diverging": draws.diverging,
        "n_steps": draws.evaluations.astype(int),
        "acceptance_rate": draws.acceptance.mean(-1),
    } | ({"energy": draws.energy} if has_energy else {})
