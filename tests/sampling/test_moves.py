"""The moves, on a density that is no joint model and whose moments are known."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import digamma, polygamma

from jointfit.catalog.backend import float64
from jointfit.latent.normal import Normal
from jointfit.sampling.density import State
from jointfit.sampling.following import NewtonsRule
from jointfit.sampling.metric import Metric
from jointfit.sampling.moves.acceptance import Thresholds, sweep
from jointfit.sampling.moves.hamiltonian import Momentum, move_along_path
from jointfit.sampling.moves.parameters import move_parameters
from jointfit.sampling.moves.subjects import move_subjects

SHAPE, LEAN, SUBJECTS, CHAINS = 2.0, 0.6, 3, 8000
Z_SHAPE = (1, 1, SUBJECTS)


class Skewed:
    """exp(x) is gamma, and given x each z is normal around LEAN * x."""

    metric = Metric(np.zeros(1), np.eye(1))

    def state_at(self, x, z):
        shares = -0.5 * ((z - LEAN * x) ** 2).sum(1)
        return State(x, z, shares, (SHAPE * x - jnp.exp(x)).sum(), z, x, z)

    def gradient(self, x, z):
        return jax.grad(lambda *point: self.state_at(*point).log_density, (0, 1))(x, z)


def transition(kind, side, state, key):
    keys = iter(jax.random.split(key, 6))
    in_x, in_z = jax.random.normal(next(keys), (1,)), jax.random.normal(next(keys), Z_SHAPE)
    if kind == "no gradient":
        move = partial(move_parameters, members=True, angle=0.8, normal=in_x)
    else:
        pace = None if kind == "z held" else np.array([[[1, 0.5, 0]]])
        path = {"momentum": Momentum(in_x, in_z), "step": 0.6, "steps": 2, "pace": pace}
        move = partial(move_along_path, gradient=Skewed().gradient, **path)
    normal = jax.random.normal(next(keys), Z_SHAPE)
    subjects = partial(move_subjects, mixture=None, angle=1.0, normal=normal, uniform=None)
    thresholds = Thresholds(*(jax.random.exponential(next(keys), s) for s in [(2,), (1, SUBJECTS)]))
    return sweep([subjects, move], Skewed(), state, thresholds, side)[0], None


def ends(kind, side=0.0):
    """Of independent chains that all start far out, at x = 2."""

    def chain(key):
        start = Skewed().state_at(jnp.full(1, 2.0), jnp.zeros(Z_SHAPE))
        return jax.lax.scan(partial(transition, kind, side), start, jax.random.split(key, 150))[0]

    with float64():
        end = jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(0), CHAINS))
    return np.asarray(end.x)[:, 0], np.asarray(end.z)[:, 0, 0]


def assert_mean(draws, expected):
    assert (abs(draws.mean(0) - expected) < 4 * draws.std(0) / CHAINS**0.5).all()


@pytest.mark.parametrize(
    "kind", ["z on paths", pytest.param("z held", marks=pytest.mark.slow), "no gradient"]
)
def test_a_list_of_moves_reaches_its_density(kind):
    x, z = ends(kind)
    assert_mean(x, digamma(SHAPE))
    assert_mean((x - digamma(SHAPE)) ** 2, polygamma(1, SHAPE))
    residuals = z - LEAN * x[:, None]
    assert_mean(residuals, 0)
    assert_mean(residuals**2, 1)


@pytest.mark.slow
def test_a_side_truncates_the_density():
    x, _ = ends("no gradient", side=1.0)
    assert x.min() >= 0
    # For a gamma of shape 2, E[g | g > 1] = Γ(3, 1) / Γ(2, 1) = 5 / 2.
    assert_mean(np.exp(x), 2.5)


def test_newtons_rule_follows_the_mode_of_a_quadratic():
    """The mode of each unit's b is at `moves` @ x, and the approximation is not quite right."""
    rng = np.random.default_rng(0)
    moves = rng.normal(size=(2, 3))
    precision = np.array([[2.0, 0.5], [0.5, 1.0]])
    approximation = Normal(
        0.8 * precision[..., None] + 0.1 * np.eye(2)[..., None], np.zeros((2, 1))
    )
    factor = approximation.moments()[1][..., 0]

    def slope(x, z):
        gap = factor @ np.broadcast_to(z, (2, 1)) - moves @ np.broadcast_to(x, 3)[:, None]
        return -factor.T @ precision @ gap

    changes = NewtonsRule(approximation, slope, 0.02).linear_changes(slope, np.eye(3))
    assert np.linalg.solve(approximation.precision[..., 0], changes[..., 0].T) == pytest.approx(
        moves
    )
