"""What is recorded of each transition, and the compiled loop that takes a batch of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jointfit.catalog.backend import Array
from jointfit.sampling.density import State


class Record(NamedTuple):
    """Of one transition, or of consecutive ones along a first axis."""

    x: Array
    grad_x: Array
    log_density: Array
    energy: Array
    diverging: Array
    evaluations: Array  # of the gradient, or of the density if the sampler takes no gradient
    acceptance: Array  # [move], for the moves whose step is tuned

    @classmethod
    def of(
        cls, state: State, energy: Array, diverging: Array, evaluations: Array, acceptance: Array
    ) -> "Record":
        return cls(
            x=state.x,
            grad_x=state.grad_x,
            log_density=state.log_density,
            energy=jnp.asarray(energy, float),
            diverging=jnp.asarray(diverging),
            evaluations=jnp.asarray(evaluations, float),
            acceptance=jnp.atleast_1d(acceptance),
        )

    @classmethod
    def joined(cls, parts: Sequence["Record"]) -> "Record":
        """End to end."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Segment(NamedTuple):
    """Some consecutive transitions of one chain."""

    end: State
    records: Record
    effects: Array  # [transition, block, effect, subject]

    def first(self, count: int, keep_on_device: bool = False) -> "Segment":
        """Without the padding of a batch of which only `count` were taken."""
        records = Record(*(np.array(part)[:count] for part in self.records))
        effects = self.effects if keep_on_device else np.asarray(self.effects)[:count]
        return Segment(self.end, records, effects)


def take_transitions(
    transition: Callable[[State, Any], tuple[State, Record]],
    state: State,
    inputs: Any,
    count: Array,
    tuned_moves: int = 1,
) -> Segment:
    """Run `transition` on the first `count` of a batch of inputs.

    The batch has a fixed size, so that one compiled program serves any count.
    """

    def take(k: Array, so_far: Segment) -> Segment:
        end, record = transition(so_far.end, jax.tree.map(lambda x: x[k], inputs))
        records = jax.tree.map(lambda kept, new: kept.at[k].set(new), so_far.records, record)
        return Segment(end, records, so_far.effects.at[k].set(end.b))

    batch = len(jax.tree.leaves(inputs)[0])
    blank = Record.of(state, 0.0, False, 0, jnp.zeros(tuned_moves))
    empty = jax.tree.map(lambda x: jnp.zeros((batch, *x.shape), x.dtype), (blank, state.b))
    taken: Segment = jax.lax.fori_loop(0, count, take, Segment(state, *empty))
    return taken
