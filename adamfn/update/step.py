"""One step over all trainable leaves: skip, accumulate, clip, then update each leaf."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from adamfn import cpu
from adamfn.rules.arithmetic import saturate
from adamfn.rules.pipeline import Pipeline
from adamfn.rules.rule import Context, Scalar
from adamfn.storage.noise import Seed
from adamfn.trees.leaves import DType, flatten
from adamfn.trees.placement import keeping_places
from adamfn.update import accumulate
from adamfn.update.compiled import jit_for_pipelines
from adamfn.update.leaf import Leaf, Outcome, Step, update_leaf
from adamfn.update.norm import global_norm
from adamfn.update.rows import merged

Arrays = dict[str, Array]


class Setup(NamedTuple):
    """What is fixed when a step is compiled.

    Attributes:
        dtypes: Each leaf's weight's dtype.
        choices: Which pipeline each leaf takes.
        apply: Whether to return new weights rather than updates.
        shard_state: The mesh axis that the state is split over.
    """

    dtypes: tuple[DType, ...]
    choices: tuple[int, ...]
    apply: bool
    shard_state: str | None


class Inputs(NamedTuple):
    """What a compiled step is called with. Schedules are already evaluated."""

    pipelines: Sequence[Pipeline]
    clip_norm: Scalar | None
    accumulate: int | Array | None
    counters: Arrays
    shared: Arrays
    leaves: list[Leaf]


class NewState(NamedTuple):
    """The state's counters, its rules' scalars, and each leaf's arrays."""

    counters: Arrays
    shared: Arrays
    leaves: list[Arrays]


def take_step(setup: Setup, inputs: Inputs) -> tuple[list[Array], NewState]:
    """Each leaf's update or new weight, and the new state. All are placed as the old ones were."""
    # Compiled also when the caller does not jit, which saves a dispatch for every operation.
    return _compiled_step(inputs.pipelines)(setup, inputs)


def _placed_step(setup: Setup, inputs: Inputs) -> tuple[list[Array], NewState]:
    weights = [leaf.shaped_like for leaf in inputs.leaves]
    state = NewState(inputs.counters, inputs.shared, [leaf.state for leaf in inputs.leaves])
    return keeping_places(lambda x: _step(setup, x), inputs, weights, state, setup.shard_state)


_compiled_step = jit_for_pipelines(_placed_step, 0)
# Under a jit of its own, leaves of one shape are traced once.
_compiled_leaf = jit_for_pipelines(update_leaf, 3, 4)


def _step(setup: Setup, inputs: Inputs) -> tuple[list[Array], NewState]:
    counters = dict(inputs.counters)
    number = optax.safe_increment(counters["count"])
    leaves = [
        Leaf(merged(grad, param), None if param is None else param.astype(dtype), state)
        for (grad, param, state), dtype in zip(inputs.leaves, setup.dtypes, strict=True)
    ]

    go = norm = None
    if "total_notfinite" in counters:
        norm = global_norm([leaf.grad for leaf in leaves if leaf.grad is not None])
        go, skipped = norm.finite, counters["total_notfinite"]
        counters["total_notfinite"] = jnp.where(go, skipped, optax.safe_increment(skipped))

    means: list[Arrays] = [{} for _ in leaves]
    if inputs.accumulate is not None:
        seen = counters["mini_step"]
        seed = Seed.at(number, seen + 1)
        for i, leaf in enumerate(leaves):
            store = accumulate.store_for(inputs.pipelines[setup.choices[i]].moments)
            old = leaf.state.pop(store.field)
            means[i][store.field], mean = accumulate.added(store, old, leaf.grad, seen, go, seed)
            leaves[i] = leaf._replace(grad=mean)
        seen += 1 if go is None else go.astype(seen.dtype)
        go, norm = seen >= jnp.asarray(inputs.accumulate).astype(seen.dtype), None
        counters["mini_step"] = jnp.where(go, 0, seen)
    counters["count"] = number if go is None else jnp.where(go, number, counters["count"])

    clip = None
    if inputs.clip_norm is not None:
        clip = (norm or global_norm([x.grad for x in leaves])).clip_factors(inputs.clip_norm)

    def update(go: Array | None) -> tuple[list[Array], Arrays, list[Arrays]]:
        step = Step(number, Seed.at(number), clip, inputs.shared, go, number)
        outcomes = _each_leaf(setup, inputs, step, leaves)
        shared = _concluded(inputs.pipelines[0], step, outcomes)
        return [x.output for x in outcomes], shared, [x.state for x in outcomes]

    if inputs.accumulate is not None and setup.apply:
        # Within a window this touches neither weights nor moments. `update` cannot branch so:
        # its zeros would have to be written out.
        idle = [x.param for x in leaves], inputs.shared, [x.state for x in leaves]
        outputs, shared, states = lax.cond(go, lambda: update(None), lambda: idle)
    else:
        outputs, shared, states = update(go)
    states = [state | mean for state, mean in zip(states, means, strict=True)]
    return outputs, NewState(counters, shared, states)


def _each_leaf(setup: Setup, inputs: Inputs, step: Step, leaves: list[Leaf]) -> list[Outcome]:
    outcomes = []
    for i, leaf in enumerate(leaves):
        pipeline, own = inputs.pipelines[setup.choices[i]], step
        if inputs.leaves[i].grad is None:
            had_one = accumulate.had_gradient(leaf.grad)
            own = step._replace(go=had_one if step.go is None else step.go & had_one)
        outcomes.append(_compiled_leaf(pipeline)(pipeline, own, leaf, setup.dtypes[i], setup.apply))
        step = step._replace(turn=cpu.after(step.turn, outcomes[-1].state.get("residual")))
    return outcomes


def _concluded(pipeline: Pipeline, step: Step, outcomes: Sequence[Outcome]) -> Arrays:
    """The rules' shared scalars after this step."""
    old = dict(step.shared)
    if not old or not outcomes:
        return old
    dtype = next(iter(old.values())).dtype
    pipeline, t, tallies = jax.tree.map(
        lambda x: jnp.asarray(x).astype(dtype),
        (pipeline, step.number, [x.tallies for x in outcomes]),
    )
    sums = jax.tree.map(lambda *terms: saturate(sum(terms[1:], terms[0])), *tallies)
    ctx = Context(t, pipeline.rate, None, None, old)
    new = {name: x for rule in pipeline.rules for name, x in rule.conclude(sums, ctx).items()}
    return new if step.go is None else {k: jnp.where(step.go, new[k], old[k]) for k in old}


def gradient_norm(grads: Any, params: Any) -> Array:
    """The global norm of a tree of gradients, some of which may be `Rows`."""
    weights, structure = flatten(params)
    return global_norm(list(map(merged, structure.flatten_up_to(grads), weights))).value
