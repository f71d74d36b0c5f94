"""One leaf's way through a step: clip, decode, rules, encode, round."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from adamfn.core.plan import Pipeline
from adamfn.core.rows import read, write
from adamfn.core.rule import Context, Rule, Values
from adamfn.storage import disguise, floats, noise, weights
from adamfn.storage.floats import DType
from adamfn.storage.moments import Store


class Leaf(NamedTuple):
    """A leaf's gradient, its weight if the caller passed it, and its arrays of the state."""

    grad: Any
    param: Any
    stored: dict[str, Array]


class Setting(NamedTuple):
    """What is fixed about a leaf at trace time."""

    dtype: DType
    decays: bool
    pipeline: int


class Step(NamedTuple):
    """What all leaves share in one step.

    Attributes:
        number: The step's number, from 1.
        clip: Two factors for the gradient; their product may be too small for a float.
        go: False if the step is to change nothing; None if that cannot happen.
    """

    number: Array
    rate: Array | None
    weight_decay: Array | None
    l2: Array | None
    clip: tuple[Array, Array] | None
    shared: Values
    go: Array | None


class Outcome(NamedTuple):
    """The leaf's update or new weight, its new arrays of the state, and its rules' tallies."""

    output: Array
    stored: dict[str, Array]
    tallies: dict[str, Array]


# Under jit, leaves of equal shape are traced once.
@partial(jax.jit, static_argnames=("setting", "apply"))
def update_leaf(
    pipeline: Pipeline,
    step: Step,
    leaf: Leaf,
    tag: Array,
    rows: Array | None = None,
    *,
    setting: Setting,
    apply: bool,
) -> Outcome:
    """With `apply`, the output is the new weight. `rows` says which rows of a table these are."""
    dtype, arithmetic = setting.dtype, floats.widened(setting.dtype)
    real = floats.real_dtype(arithmetic)
    pipeline, (t, rate, weight_decay, l2, clip, shared) = jax.tree.map(
        lambda x: jnp.asarray(x).astype(real), (pipeline, step[:-1])
    )
    if not setting.decays:
        weight_decay = l2 = None
    weight: Any = None if leaf.param is None else jnp.asarray(leaf.param).astype(arithmetic)
    arrays = {"param": leaf.param, **leaf.stored}
    plain = [name for name, x in arrays.items() if x is not None and x.dtype == arithmetic]
    ctx = Context(t, rate, weight_decay, weight, shared, plain)
    seed = noise.seed(step.number, tag)
    draws = (
        partial(noise.Noise.draw, seed, i, jnp.shape(leaf.grad), rows) for i in itertools.count()
    )
    stored = dict(leaf.stored)

    def keep(field: str, new: Array, bits: int = 32) -> None:
        # On CPU a select ends a fusion, so that what follows reads the stored word. Otherwise XLA
        # computes it twice and must copy the array that it overwrites.
        go = disguise.true(step.number) if step.go is None and bits < 32 else step.go
        stored[field] = new if go is None else jnp.where(go, new, stored[field])

    def decode(stores: list[Store]) -> dict[str, Array]:
        parts = [s.decode(stored[s.field], arithmetic) for s in stores if s.field in stored]
        return {name: x for part in parts for name, x in part.items()}

    g = update = _gradient(pipeline, leaf.grad, arithmetic, clip, l2, weight)
    history: list[tuple[Rule, Values, Values]] = []
    tallies: dict[str, Array] = {}
    for rule, stores in pipeline.stages:
        old = decode(stores)
        replays = history and type(rule).advance is not Rule.advance
        new = dict(rule.advance(_replay(g, history, ctx, step) if replays else update, old, ctx))
        for store in (store for store in stores if store.field in stored):
            keep(store.field, store.encode(new, arithmetic, next(draws)), store.bits)
        # As in optax, a slot that is merely cast (mu_dtype) is used before the cast.
        new |= decode([store for store in stores if store.slots[0].dtype is None or store.packed])
        history.append((rule, old, new))
        tallies |= rule.tally(new, ctx)
        update = rule.direction(update, old, new, ctx)

    if "residual" in stored:
        update, residual = weights.compensated_update(
            weight, stored["residual"], update, dtype, seed
        )
        keep("residual", residual)
    elif pipeline.rounding == "stochastic" and floats.is_half(dtype):
        update = weights.stochastic_update(weight, update, dtype, next(draws)())
    else:
        update = floats.clamp(update, floats.largest(dtype))
    if step.go is not None:
        update = jnp.where(step.go, update, 0)
    # A slip in a rule would otherwise broadcast silently.
    chex.assert_equal_shape([update, g])
    chex.assert_trees_all_equal_shapes_and_dtypes(stored, leaf.stored)
    output = weight + update.astype(arithmetic) if apply else update
    return Outcome(output.astype(dtype), stored, tallies)


@partial(jax.jit, static_argnames=("setting", "apply"))
def update_rows(
    pipeline: Pipeline, step: Step, leaf: Leaf, tag: Array, *, setting: Setting, apply: bool
) -> Outcome:
    """`update_leaf` on the rows that a merged gradient touches."""
    indices, values = leaf.grad
    param, stored = jax.tree.map(lambda table: read(table, indices), (leaf.param, leaf.stored))
    part = Leaf(values, param, stored)
    new = update_leaf(pipeline, step, part, tag, indices, setting=setting, apply=apply)
    tables = leaf.param if apply else jnp.zeros_like(leaf.param), leaf.stored
    output, stored = jax.tree.map(lambda table, x: write(table, indices, x), tables, new[:2])
    return Outcome(output, stored, new.tallies)


def _gradient(
    pipeline: Pipeline,
    grad: Array,
    arithmetic: DType,
    clip: tuple[Array, Array] | None,
    l2: Array | None,
    weight: Array,
) -> Array:
    """The gradient as rules see it: finite and safe to square, or else NaN."""
    g = jnp.asarray(grad)
    if g.dtype.itemsize > arithmetic.itemsize and jnp.issubdtype(g.dtype, jnp.inexact):
        g = floats.carry_nan(floats.saturate(g, floats.largest(arithmetic)), g)
    g = g.astype(arithmetic)
    top = floats.largest(arithmetic)
    # The second factor is NaN for a gradient that is not finite. The clamp between the two
    # keeps XLA from multiplying them first.
    g = floats.carry_nan(g, g) if clip is None else floats.clamp(g * clip[0], top) * clip[1]
    if pipeline.maximize:
        g = -g
    if l2 is not None:
        g = g + l2 * weight
    squares = any(rule.squares for rule in pipeline.rules)
    return floats.clamp(g, (floats.largest_squarable if squares else floats.largest)(arithmetic))


def _replay(
    g: Array, history: list[tuple[Rule, Values, Values]], ctx: Context, step: Step
) -> Array:
    """The same update again, from inputs that XLA takes for different ones.

    Where two results need it, sharing it would cost a float32 array on CPU.
    """
    one = disguise.true(step.number, len(history)).astype(ctx.t.dtype)

    def twin(tree: Any) -> Any:
        return jax.tree.map(lambda x: x * one, tree)

    g, ctx = twin(g), ctx._replace(param=twin(ctx.param))
    for rule, old, new in history:
        g = rule.direction(g, twin(old), twin(new), ctx)
    return g
