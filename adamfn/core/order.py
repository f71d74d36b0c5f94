"""The order in which leaves are updated: on CPU, some are stacked and some are queued."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adamfn.core.devices import mesh_of
from adamfn.core.leaf import Leaf, Outcome, Setting, Step, update_leaf, update_rows
from adamfn.core.leaves import is_large, is_small
from adamfn.core.plan import Pipeline
from adamfn.core.rows import Rows
from adamfn.storage import disguise
from adamfn.storage.floats import is_half

FEWEST = 16


def update_leaves(
    pipelines: Sequence[Pipeline],
    step: Step,
    leaves: Sequence[Leaf],
    settings: Sequence[Setting],
    apply: bool,
) -> list[Outcome]:
    def update(setting: Setting, leaf: Leaf, tag: Any) -> Outcome:
        fn = update_rows if isinstance(leaf.grad, Rows) else update_leaf
        return fn(pipelines[setting.pipeline], step, leaf, tag, setting=setting, apply=apply)

    done: dict[int, Outcome] = {}
    for group in _stacks(pipelines, leaves, settings):
        fn, members = partial(update, settings[group[0]]), [leaves[i] for i in group]
        done.update(zip(group, _update_stack(fn, members, group, step.number), strict=True))
    previous: dict[str, Array] = {}
    for i in (i for i in range(len(leaves)) if i not in done):
        leaf, setting, tag = leaves[i], settings[i], disguise.tag(i)
        # Otherwise XLA runs all the kernels before the caller's additions, and stores every update.
        if not apply and is_half(setting.dtype) and _on_cpu(leaf) and is_large(leaf.grad.shape):
            done[i] = update(setting, leaf, _after(previous, tag, step.number))
            previous = done[i].stored
        else:
            done[i] = update(setting, leaf, tag)
    return [done[i] for i in range(len(leaves))]


def _on_cpu(leaf: Leaf) -> bool:
    """Whether the leaf has a dense gradient, on one CPU."""
    return jax.default_backend() == "cpu" and isinstance(leaf.grad, Array) and not mesh_of(leaf)


@jax.jit
def _after(stored: dict[str, Array], tag: Array, count: Array) -> Array:
    """`tag`, once the last of the `stored` arrays has been written."""
    if not stored:
        return tag
    x = jax.tree.leaves(stored)[-1]
    return jnp.where(disguise.true(count), tag, x[(0,) * x.ndim].astype(tag.dtype))


def _stacks(
    pipelines: Sequence[Pipeline], leaves: Sequence[Leaf], settings: Sequence[Setting]
) -> list[list[int]]:
    """The numbers of the leaves that share an update.

    Compact formats take hundreds of operations, which XLA would compile again for each leaf.
    """
    groups = defaultdict(list)
    for i, (leaf, setting) in enumerate(zip(leaves, settings, strict=True)):
        pipeline = pipelines[setting.pipeline]
        if (
            (pipeline.moments != "full" or is_half(setting.dtype))
            and all(rule.elementwise for rule in pipeline.rules)
            and _on_cpu(leaf)
            and leaf.grad.ndim > 0
            and is_small(leaf.grad.shape)
        ):
            arrays, structure = jax.tree.flatten(leaf)
            groups[setting, structure, *map(jax.typeof, arrays)].append(i)
    return [group for group in groups.values() if len(group) >= FEWEST]


def _update_stack(
    update: Callable[[Leaf, Any], Outcome], leaves: list[Leaf], numbers: list[int], count: Array
) -> list[Outcome]:
    stack = jax.tree.map(lambda *xs: lax.concatenate(xs, 0).reshape(len(xs), *xs[0].shape), *leaves)
    inputs = stack, np.stack([disguise.tag(i) for i in numbers])

    def never(*inputs: Any) -> Outcome:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(jax.vmap(update), *inputs))

    # Without a branch around it, XLA would copy the whole update into each leaf's slice of it.
    outcomes = lax.cond(disguise.true(count), jax.vmap(update), never, *inputs)
    return [_take(outcomes, disguise.tag(i), count) for i in range(len(leaves))]


@jax.jit
def _take(stack: Outcome, tag: Array, count: Array) -> Outcome:
    i = disguise.untag(tag, count)
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False), stack)
