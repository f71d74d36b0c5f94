"""No program around a step changes what it computes. Leaves have the sizes of real ones."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import normal, optax_factory, scan, update_and_apply

import adamfn

P, G = normal(0, 128, 128), normal(1, 128, 128)


def close(actual, expected):
    chex.assert_trees_all_close(actual, expected, rtol=2e-6, atol=1e-6)


def stepper(opt, step=adamfn.step):
    return lambda p, s, g: step(opt, g, s, p)


def test_inputs_that_are_not_donated_survive():
    opt = adamfn.adamw(0.1)
    state = opt.init(P)
    jax.jit(stepper(opt), donate_argnums=2)(P, state, G + 0)
    close((P, state.mu), (normal(0, 128, 128), jnp.zeros_like(P)))


@pytest.mark.parametrize(
    "program",
    [
        lambda step, opt, p: step(opt, G, opt.init(p), p),
        lambda step, opt, p: step(opt, p, opt.init(p), p),
        lambda step, opt, p: step(opt, (2 * p).T, opt.init(p), p),
        lambda step, opt, p: step(opt, G, opt.init(2 * p[::-1]), 2 * p[::-1]),
        lambda step, opt, p: step(opt, p, opt.init(P), P),
        lambda step, opt, p: (step(opt, G, opt.init(p), p)[0] - p.T, None),
    ],
    ids=["fresh", "same", "transposed", "computed", "constant", "old and new"],
)
@pytest.mark.parametrize("name", ["adamw", "schedule_free_adamw"])
def test_overwriting_is_safe_wherever_the_inputs_come_from(name, program):
    ours, theirs = getattr(adamfn, name), optax_factory(name)
    run = jax.jit(lambda p: program(adamfn.step, ours(0.1), p)[0], donate_argnums=0)
    expected = jax.jit(lambda p: program(update_and_apply, theirs(0.1), p)[0])(P)
    chex.assert_trees_all_close(run(P + 0), expected, atol=3e-6)


def test_one_constant_as_both_moments():
    opt, moment = adamfn.adam(0.1, b1=0.5, b2=0.75), np.asarray(G * G)
    state = opt.init(P)._replace(mu=moment, nu=moment)
    _, new = jax.jit(lambda p: adamfn.step(opt, G, state, p), donate_argnums=0)(P + 0)
    close((new.mu, new.nu), (0.5 * moment + 0.5 * G, moment))


@pytest.mark.parametrize("shape", [(4099,), (1, 1, 64, 64), (2500, 1)])
def test_operands_that_xla_could_merge(shape):
    # Two streams of noise index alike, and two decays are equal constants.
    opt = adamfn.amsgrad(0.01, moments="16bit", l2=0.1, weight_decay=0.1)
    params, grads = normal(0, *shape), normal(1, 3, *shape)
    plain = jax.vmap(lambda p: scan(opt, p, grads)[0])(params[None])[0]
    assert np.mean(np.isclose(scan(opt, params, grads, step=adamfn.step)[0], plain)) > 0.999


@pytest.mark.parametrize("shape", [(2731, 3), (30, 31, 10)])
def test_a_short_last_axis(shape):
    params, grads = normal(0, *shape), normal(1, 2, *shape)
    close(*(scan(x.adamw(0.1), params, grads, step=adamfn.step)[0] for x in (adamfn, optax)))


def test_an_exported_step_gives_optax_numbers():
    ours, theirs = adamfn.adamw(0.1), optax.adamw(0.1)
    arguments = P, ours.init(P), G
    exported = jax.export.export(jax.jit(stepper(ours)))(*arguments)
    close(exported.call(*arguments)[0], update_and_apply(theirs, G, theirs.init(P), P)[0])


def spectral_step(opt, step, **options):
    def program(p, s, g):
        p, s = step(opt, g, s, p)
        return p, optax.tree.get(s, "mu"), jnp.linalg.norm(p, 2)

    return jax.jit(program, **options)(P + 0, opt.init(P), G)


@pytest.mark.parametrize("donate", [(), (0,)], ids=["kept", "donated"])
def test_linear_algebra_on_the_new_weight(donate):
    actual = spectral_step(adamfn.adam(1e-2), adamfn.step, donate_argnums=donate)
    close(actual, spectral_step(optax.adam(1e-2), update_and_apply))


def test_without_the_fusion_emitters():
    options = {"xla_cpu_use_fusion_emitters": False}
    try:
        expected = spectral_step(optax.adam(1e-2), update_and_apply, compiler_options=options)
    except jax.errors.JaxRuntimeError as error:
        pytest.skip(f"this JAX has no such option: {error}")
    close(spectral_step(adamfn.adam(1e-2), adamfn.step, compiler_options=options), expected)
