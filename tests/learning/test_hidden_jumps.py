"""A jump inside a user's function is refused, and kinks and steep curves are not."""

import jax
import jax.numpy as jnp
import pytest
from support import model_of, small_study

import jointfit as jf


def test_a_jump_inside_a_function_is_refused():
    model = model_of("f(value(m))", functions={"f": lambda m: m + jnp.where(m > 1, 0.5, 0)})
    with pytest.raises(jf.InputError, match=r"I\(value\(m\) > 1.000\)"):
        model.priors(*small_study())


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, k: jnp.maximum(m - k, 0),
        lambda m, x, k: jax.nn.sigmoid(1000 * (m - k)),
        lambda m, x, k: jnp.where(x > 0, m, k * jnp.cbrt(m)),
    ],
)
def test_a_continuous_function_passes(function):
    model_of("f(value(m), x, 2)", functions={"f": function}).priors(*small_study())
