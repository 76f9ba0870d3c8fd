"""Make a list of moves in turn, and accept or refuse each by the Metropolis–Hastings rule.

A move proposes a point y' from y, with density q. It is accepted if

    log p(y') − log p(y) + log q(y | y') − log q(y' | y) + E > 0,    E ~ Exponential(1),

which is the usual rule, since −E is the log of a uniform (Hastings 1970). Subjects are independent
given θ. So a move that leaves θ alone is decided for each subject apart, by their own share of p.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from jointfit.catalog.backend import Array
from jointfit.sampling.density import State, WhitenedDensity


class Proposal(NamedTuple):
    """A new x and z, and log q(y | y') − log q(y' | y) for whichever way it is to be decided."""

    state: State  # whose density is still that of the old point
    log_ratio: Array
    subjects_log_ratios: Array  # [block, subject]

    @classmethod
    def joint(cls, state: State, log_ratio: Array) -> "Proposal":
        """One that is accepted or refused as a whole."""
        return cls(state, log_ratio, jnp.full(state.shares.shape, -jnp.inf))

    @classmethod
    def by_subject(cls, state: State, log_ratios: Array) -> "Proposal":
        """One that each subject accepts or refuses alone. It must leave x as it was."""
        return cls(state, jnp.array(-jnp.inf), log_ratios)


Move: TypeAlias = Callable[[State], Proposal]


class Thresholds(NamedTuple):
    """The draws of E. Only one move of a sweep may be by subject, since they share theirs."""

    joint: Array  # [move]
    subjects: Array  # [block, subject]


class Decisions(NamedTuple):
    errors: Array  # [move]: minus the log of a joint move's acceptance ratio
    rates: Array  # [move]: the fraction of the subjects who moved


def is_on_side(side: Array, theta: Array) -> Array:
    """Whether θ has the signs that `side` asks for, where 0 allows either."""
    return (side * theta >= 0).all(-1)


def sweep(
    moves: Sequence[Move],
    density: WhitenedDensity,
    state: State,
    thresholds: Thresholds,
    side: Array,
    first: Array = 0,
    with_value: Array = True,
    is_forced: Array = False,
) -> tuple[State, Decisions]:
    """Make the moves from number `first` on. One that leaves the `side` is refused.

    The last two arguments let a kernel use this same compiled code merely to look at a point:
    `is_forced` accepts whatever is proposed, and without `with_value` the density is not computed.
    """

    def evaluated(proposed: State) -> State:
        new = density.state_at(proposed.x, proposed.z)
        return new._replace(grad_x=proposed.grad_x, grad_z=proposed.grad_z)

    def make_move(k: Array, carried: tuple[State, Decisions]) -> tuple[State, Decisions]:
        old, decisions = carried
        proposal = jax.lax.switch(k, moves, old)
        new = jax.lax.cond(with_value, evaluated, lambda same: same, proposal.state)
        gains = new.shares - old.shares
        error = -proposal.log_ratio - gains.sum() - (new.rest - old.rest)
        # A comparison with NaN is false, so a point with no defined density is refused.
        is_accepted = error < thresholds.joint[k]
        is_accepted &= is_on_side(side, density.metric.theta(new.x))
        is_accepted |= is_forced
        has_moved = gains + (proposal.subjects_log_ratios + thresholds.subjects) > 0
        has_moved |= is_accepted
        decisions = Decisions(
            errors=decisions.errors.at[k].set(error),
            rates=decisions.rates.at[k].set(has_moved.mean(dtype=float)),
        )
        return _merged(old, new, is_accepted, has_moved), decisions

    # This is a compiled loop and not Python's, so that the density is compiled only once.
    undecided = Decisions(errors=jnp.zeros(len(moves)), rates=jnp.zeros(len(moves)))
    state, decisions = jax.lax.fori_loop(first, len(moves), make_move, (state, undecided))
    return state, decisions


def _merged(old: State, new: State, is_accepted: Array, has_moved: Array) -> State:
    """The new state for the subjects who have moved, and for θ if the whole move is accepted."""
    return State(
        x=jnp.where(is_accepted, new.x, old.x),
        z=jnp.where(has_moved[:, None], new.z, old.z),
        shares=jnp.where(has_moved, new.shares, old.shares),
        rest=jnp.where(is_accepted, new.rest, old.rest),
        b=jnp.where(has_moved[:, None], new.b, old.b),
        grad_x=jnp.where(is_accepted, new.grad_x, old.grad_x),
        grad_z=jnp.where(is_accepted, new.grad_z, old.grad_z),
    )
