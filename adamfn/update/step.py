"""One step over all trainable leaves: skip, accumulate, clip, then update each leaf."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from adamfn.rules.arithmetic import saturate
from adamfn.rules.pipeline import Pipeline
from adamfn.rules.rule import Context, Rule, Scalar
from adamfn.storage.noise import Seed
from adamfn.trees.leaves import DType
from adamfn.trees.placement import keeping_places
from adamfn.update import accumulate, average, metrics
from adamfn.update.compiled import jit_for_pipelines
from adamfn.update.leaf import SQUARED_UPDATE, Leaf, Outcome, Step, Task
from adamfn.update.leaves import update_leaves
from adamfn.update.norm import Norm, norm_of
from adamfn.update.rows import merged

Arrays = dict[str, Array]


class Setup(NamedTuple):
    """What is fixed when a step is compiled.

    Attributes:
        dtypes: Each leaf's weight's dtype.
        choices: Which pipeline each leaf takes.
        apply: Whether to return new weights rather than updates.
        flush: Whether to end the window as it is, with no new gradient.
        shard_state: The mesh axis that the state is split over.
    """

    dtypes: tuple[DType, ...]
    choices: tuple[int, ...]
    apply: bool
    flush: bool
    shard_state: str | None


class Inputs(NamedTuple):
    """What a compiled step is called with. Schedules are already evaluated.

    Attributes:
        weight: That of this call's gradients in their window.
        scalars: The state's counters, its rules' shared scalars, and its options' figures.
        norm: The whole gradient's, if `leaves` has only a part of it.
    """

    pipelines: Sequence[Pipeline]
    clip_norm: Scalar | None
    accumulate: int | Array | None
    weight: Scalar | None
    ema: Scalar | None
    scalars: Arrays
    leaves: list[Leaf]
    norm: Norm | None = None


class Results(NamedTuple):
    """Each leaf's update or new weight, the state's scalars, and each leaf's arrays."""

    outputs: list[Array]
    scalars: Arrays
    states: list[Arrays]


def take_step(setup: Setup, inputs: Inputs) -> Results:
    """The results are placed on devices as the old weights and state were."""
    # Compiled also when the caller does not jit, which saves a dispatch for every operation.
    return _compiled_step(inputs.pipelines)(setup, inputs)


def _placed_step(setup: Setup, inputs: Inputs) -> Results:
    def step(inputs: Inputs) -> tuple[list[Array], tuple[Arrays, list[Arrays]]]:
        results = _step(setup, inputs)
        return results.outputs, (results.scalars, results.states)

    weights = [leaf.shaped_like for leaf in inputs.leaves]
    state = inputs.scalars, [leaf.state for leaf in inputs.leaves]
    outputs, state = keeping_places(step, inputs, weights, state, setup.shard_state)
    return Results(outputs, *state)


_compiled_step = jit_for_pipelines(_placed_step, 0)


def _step(setup: Setup, inputs: Inputs) -> Results:
    scalars = dict(inputs.scalars)
    leaves = [
        Leaf(merged(grad, param), None if param is None else param.astype(dtype), state)
        for (grad, param, state), dtype in zip(inputs.leaves, setup.dtypes, strict=True)
    ]

    go, norm = None, inputs.norm
    if "total_notfinite" in scalars:
        norm = norm or norm_of([leaf.grad for leaf in leaves])
        go, skipped = norm.finite, scalars["total_notfinite"]
        scalars["total_notfinite"] = jnp.where(go, skipped, optax.safe_increment(skipped))

    means: list[Arrays] = [{} for _ in leaves]
    if inputs.accumulate is not None:
        entry, go, window = _window(setup, inputs, go)
        scalars, norm = scalars | window, None
        for i, leaf in enumerate(leaves):
            store = accumulate.store_for(inputs.pipelines[setup.choices[i]].moments)
            mean = leaf.state.pop(store.field)
            mean = mean if setup.flush else accumulate.added(store, mean, leaf.grad, entry)
            means[i], leaves[i] = (
                {store.field: mean},
                leaf._replace(grad=accumulate.as_gradient(mean)),
            )

    if norm is None and (inputs.clip_norm is not None or "grad_norm" in scalars):
        norm = norm_of([leaf.grad for leaf in leaves])

    if inputs.accumulate is not None and setup.apply:
        # Within a window this touches neither weights nor moments. `update` cannot branch so:
        # its zeros would have to be written out.
        idle = Results([x.param for x in leaves], scalars, [x.state for x in leaves])
        new = lax.cond(
            go, lambda: _update(setup, inputs, scalars, leaves, norm, None), lambda: idle
        )
    else:
        new = _update(setup, inputs, scalars, leaves, norm, go)
    return new._replace(states=[x | mean for x, mean in zip(new.states, means, strict=True)])


def _window(
    setup: Setup, inputs: Inputs, finite: Array | None
) -> tuple[accumulate.Entry, Array, Arrays]:
    """How this call's gradients enter the window, whether it ends, and its new scalars."""
    seen, new = inputs.scalars["mini_step"], {}
    share = 1 / (seen + 1).astype(float)
    if inputs.weight is not None:
        old = inputs.scalars["window_weight"]
        weight = jnp.asarray(inputs.weight).astype(old.dtype)
        # A negative weight cannot be refused under jit. It shows as NaN.
        total = jnp.where(seen == 0, 0, old) + jnp.where(weight < 0, jnp.nan, weight)
        share = weight / jnp.where(total == 0, 1, total)
        new["window_weight"] = total if finite is None else jnp.where(finite, total, old)
    entry = accumulate.Entry(seen == 0, share, finite, Seed.at(inputs.scalars["count"], seen + 1))
    seen += 1 if finite is None else finite.astype(seen.dtype)
    ends = ~entry.is_first if setup.flush else seen >= jnp.asarray(inputs.accumulate).astype(int)
    return entry, ends, new | {"mini_step": jnp.where(ends | setup.flush, 0, seen)}


def _update(
    setup: Setup,
    inputs: Inputs,
    scalars: Arrays,
    leaves: list[Leaf],
    norm: Norm | None,
    go: Array | None,
) -> Results:
    """Update each leaf, and then the scalars that a whole step changes."""
    number = optax.safe_increment(scalars["count"])
    clip = None if norm is None or inputs.clip_norm is None else norm.clip_factors(inputs.clip_norm)
    step = Step(number, Seed.at(number), clip, scalars, go, number)
    tasks = []
    for i, leaf in enumerate(leaves):
        own = step
        if inputs.leaves[i].grad is None and leaf.grad is not None:
            own = step._replace(had_gradient=accumulate.had_gradient(leaf.grad))
        tasks.append(Task(inputs.pipelines[setup.choices[i]], own, leaf, setup.dtypes[i]))
    outcomes = update_leaves(tasks, setup.apply)

    new = {"count": number} | _concluded(inputs.pipelines, step, outcomes)
    if inputs.ema is not None:
        new["average_weight"] = average.next_total(scalars["average_weight"], inputs.ema)
    if norm is not None and "grad_norm" in scalars:
        squares = [x.tallies[SQUARED_UPDATE] for x in outcomes if x.tallies]
        new |= metrics.figures(inputs.pipelines[0].rate, norm, squares)
    new = {name: x.astype(scalars[name].dtype) for name, x in new.items()}
    new = new if go is None else {name: jnp.where(go, x, scalars[name]) for name, x in new.items()}
    return Results([x.output for x in outcomes], scalars | new, [x.state for x in outcomes])


def _concluded(pipelines: Sequence[Pipeline], step: Step, outcomes: Sequence[Outcome]) -> Arrays:
    """The rules' shared scalars after this step."""
    new: Arrays = {}
    for pipeline, rule in ((x, rule) for x in pipelines for rule in x.rules):
        if rule.shared().keys() <= new.keys():
            continue
        dtype = step.scalars[next(iter(rule.shared()))].dtype
        tallies = [x.tallies for x in outcomes if x.tallies.keys() - {SQUARED_UPDATE}]
        if type(rule).tally is not Rule.tally and not tallies:
            continue
        rule, t, rate, tallies = jax.tree.map(
            lambda x, dtype=dtype: jnp.asarray(x).astype(dtype),
            (rule, step.number, pipeline.rate, tallies),
        )
        names = {name for terms in tallies for name in terms}
        sums = {
            k: saturate(sum((x[k] for x in tallies if k in x), jnp.zeros((), dtype)))
            for k in sorted(names)
        }
        new |= rule.conclude(sums, Context(t, rate, None, None, step.scalars))
    return new
