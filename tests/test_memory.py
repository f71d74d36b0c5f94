"""A donated step works in place: XLA's memory analysis shows no parameter-sized temporary."""

import re

import jax
import jax.numpy as jnp
import pytest
from recipes import RECIPES
from support import update_and_apply

import adamfn

SUMS = {"lamb": 1, "prodigy": 1, "adafactor": 2}


def temporaries(opt, step, params):
    train = jax.jit(lambda p, s, g: step(opt, g, s, p), donate_argnums=(0, 1))
    lowered = train.lower(params, jax.eval_shape(opt.init, params), params)
    return lowered.compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("step", [adamfn.step, update_and_apply])
@pytest.mark.parametrize("name", RECIPES)
def test_no_parameter_sized_temporaries(name, step):
    recipe = RECIPES[name]
    params = [jax.ShapeDtypeStruct((512, 1024), jnp.dtype(recipe.dtype))] * 3
    # Each sum over a leaf keeps partial sums that are an eighth of its size.
    partial_sums = SUMS.get(name, 0) * 3 * 512 * 1024 * 4 // 8
    # A 16-bit result leaves its loop as bits. One leaf's are kept at a time.
    bits = ("float16" in name) * 512 * 1024 * 2
    if name == "adamw-mu-bfloat16" and step is update_and_apply:
        # As with optax, the old moment is copied for the caller's addition to read.
        bits *= 3
    assert temporaries(recipe.ours, step, params) < partial_sums + bits + 512 * 1024 // 4


@pytest.mark.parametrize("step", [adamfn.step, update_and_apply])
@pytest.mark.parametrize(
    ("opt", "dtype"),
    [
        (adamfn.lamb(0.1, rounding="stochastic"), "bfloat16"),
        (adamfn.adafactor(0.1), "float16"),
        (adamfn.prodigy(moments="16bit"), "float32"),
    ],
)
def test_a_cast_or_packed_array_is_summed_without_a_float32_copy(opt, dtype, step):
    params = jax.ShapeDtypeStruct((512, 1024), dtype)
    assert temporaries(opt, step, params) < 3 * params.size


@pytest.mark.parametrize("name", ["momentum", "adamw", "16bit", "adamw-mu-bfloat16", "clip"])
def test_a_backward_pass_costs_no_more_copies_than_with_optax(name):
    def loss(weights, x):
        for weight in weights:
            x = jnp.tanh(x @ weight)
        return x.sum()

    def copies(opt):
        params = [jax.ShapeDtypeStruct((256, 256), "float32")] * 4
        train = jax.jit(
            lambda p, s, x: adamfn.step(opt, jax.grad(loss)(p, x), s, p), donate_argnums=(0, 1)
        )
        lowered = train.lower(params, jax.eval_shape(opt.init, params), jnp.ones((8, 256)))
        return len(re.findall(r"\[256,256\]\S* copy\(", lowered.compile().as_text()))

    assert copies(RECIPES[name].ours) <= copies(RECIPES[name].theirs)
