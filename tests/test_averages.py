"""`eval_params` gives the average, or says why it cannot."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from support import f64, normal, scan, tree
from test_frameworks import import_nnx
from test_weights import assert_within

import adamfn

FROZEN = {"kernel": False, "bias": True}


def optax_average(params, grads):
    params, state, _ = scan(optax.contrib.schedule_free_adamw(0.01), params, grads)
    return optax.contrib.schedule_free_eval_params(state, params)


@pytest.mark.parametrize("library", [adamfn, optax.contrib])
def test_the_average_inside_a_chain_and_a_partition(library):
    opt = optax.chain(optax.identity(), library.schedule_free_adamw(0.01))
    opt = optax.partition({False: opt, True: optax.set_to_zero()}, FROZEN)
    params, state, _ = scan(opt, tree(0), tree(1, 30))
    expected = optax_average(tree(0), tree(1, 30)) | {"bias": tree(0)["bias"]}
    chex.assert_trees_all_close(adamfn.eval_params(state, params), expected, atol=2e-6)


@pytest.mark.parametrize("link", [optax.freeze(FROZEN), optax.scale(0.5)])
@pytest.mark.parametrize("library", [adamfn, optax.contrib])
def test_a_later_link_is_refused_before_any_step(library, link):
    opt = optax.chain(library.schedule_free_adamw(0.01), link)
    with pytest.raises(ValueError, match="Put the optimizer last"):
        adamfn.eval_params(opt.init(tree(0)), tree(0))
    with pytest.raises(ValueError, match="Put the optimizer last"):
        adamfn.minimize(pytest.fail, tree(0), opt, steps=1)


@pytest.mark.parametrize("wrap", [lambda opt: opt, adamfn.chain])
def test_the_average_of_bfloat16_weights_is_that_of_their_masters(wrap):
    params, grads = 1 + normal(0, 500, dtype=jnp.bfloat16) / 8, normal(1, 30, 500)
    new, state, _ = scan(wrap(adamfn.schedule_free_adamw(0.01)), params, grads)
    expected = f64(optax_average(params.astype("float32"), grads))
    assert_within(0.5, adamfn.eval_params(state, new), expected, jnp.bfloat16, atol=1e-5)


def test_the_boxed_state_of_an_nnx_optimizer():
    nnx = import_nnx()
    opt = adamfn.schedule_free_adamw(0.01, warmup_steps=10)
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    start, optimizer = (
        {"kernel": model.kernel[...], "bias": model.bias[...]},
        nnx.Optimizer(model, opt, wrt=nnx.Param),
    )
    for _ in range(5):
        optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    theirs = optax.contrib.schedule_free_adamw(0.01, warmup_steps=10)
    params, state, _ = scan(theirs, start, jax.tree.map(jnp.ones_like, tree(0, 5)))
    average = adamfn.eval_params(optimizer.opt_state, nnx.state(model, nnx.Param))
    expected = optax.contrib.schedule_free_eval_params(state, params)
    chex.assert_trees_all_close(nnx.to_pure_dict(average), expected, atol=1e-6)
    assert adamfn.learning_rate(opt, optimizer.opt_state) == pytest.approx(0.005)
