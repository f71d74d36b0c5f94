"""A donated step works in place: XLA's memory analysis shows no parameter-sized temporary."""

import jax
import jax.numpy as jnp
import pytest
from recipes import RECIPES
from support import update_and_apply

import adamfn

# The chain's temporary is optax's own clipping.
IN_PLACE = [k for k, r in RECIPES.items() if r.interface != "eager" and k != "adamw-chain"]
SUMS = {"lamb": 1, "prodigy": 1, "adafactor": 2}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="fusion was measured on CPU only")
@pytest.mark.parametrize("name", IN_PLACE)
def test_no_parameter_sized_temporaries(name):
    recipe = RECIPES[name]
    step = adamfn.step if recipe.interface == "step" else update_and_apply
    params = [jax.ShapeDtypeStruct((512, 1024), jnp.dtype(recipe.dtype))] * 3
    state = jax.eval_shape(recipe.ours.init, params)
    train = jax.jit(lambda p, s, g: step(recipe.ours, g, s, p), donate_argnums=(0, 1))
    memory = train.lower(params, state, params).compile().memory_analysis()
    # Each sum over a leaf keeps partial sums that are an eighth of its size.
    partial_sums = SUMS.get(name, 0) * 3 * 512 * 1024 * 4 // 8
    # A 16-bit result leaves its loop as bits. `step` keeps one leaf's at a time, `update` all.
    bits = ("bfloat16" in name) * (3 if recipe.interface == "update" else 1) * 512 * 1024 * 2
    assert memory.temp_size_in_bytes < partial_sums + bits + 512 * 1024 // 4
