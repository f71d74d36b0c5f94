"""The compiled loop: many steps of one chunk in one call."""

import dataclasses
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adamfn.training.batches import capacity
from adamfn.training.lookups import Lookups, value_and_sparse_grad
from adamfn.training.model import Rest
from adamfn.transform.chain import ChainUpdate, plans_of
from adamfn.transform.optimizer import Update, step, with_rate
from adamfn.transform.report import global_norm
from adamfn.transform.state import nodes_with
from adamfn.trees.leaves import aval, flatten, hashable
from adamfn.trees.paths import leaf_names
from adamfn.trees.placement import take_rows
from adamfn.trees.rows import Rows

RUNNING, NONFINITE, CONVERGED = range(3)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What is fixed when the loop is compiled.

    Attributes:
        last_batch: The size of an epoch's short last batch.
    """

    loss: Callable[..., Any]
    opt: Any
    lookups: Lookups | None
    maximize: bool
    has_aux: bool
    with_key: bool
    trajectory: bool
    last_batch: int

    def __hash__(self) -> int:
        return hash(tuple(map(hashable, vars(self).values())))

    def __eq__(self, other: object) -> bool:
        return [*map(hashable, vars(self).values())] == [*map(hashable, vars(other).values())]


class Inputs(NamedTuple):
    """What may change between runs without a new compilation."""

    rest: Rest
    rate: float | None
    key: Array
    tolerance: float | None


class Carry(NamedTuple):
    weights: Any
    state: Any


class Outcome(NamedTuple):
    """Unless `status` is RUNNING, step `end` set it, and `carry` is past that step."""

    carry: Carry
    end: Array
    status: Array
    records: dict[str, Any]
    has_nan: Array


def evaluate(task: Task, rest: Rest, weights: Any, batch: Any, key: Array) -> tuple[Array, Any]:
    """The loss, and its auxiliary output or None."""
    result = task.loss(rest.join(weights), *[batch] * (batch is not None), *[key] * task.with_key)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if task.has_aux and not is_pair:
        raise TypeError("With has_aux=True, loss must return a pair: (value, aux).")
    value, aux = result if task.has_aux else (result, None)
    kind = aval(value)
    if kind is None or kind.shape or not jnp.issubdtype(kind.dtype, jnp.floating):
        hint = " If the second item is auxiliary, pass has_aux=True." * (is_pair > task.has_aux)
        got = kind or f"a {type(value).__name__}"
        raise TypeError(f"loss must return a real floating-point scalar, got {got}.{hint}")
    return jnp.asarray(value), aux


def _skips(state: Any) -> list[Array]:
    """The counters of skipped steps, adamfn's or optax.apply_if_finite's."""
    return [node.total_notfinite for node in nodes_with(state, "total_notfinite")]


def _trained(opt: Any, grads: Any) -> Any:
    """The gradients, with None for those of frozen groups."""
    plans = plans_of(opt, "minimize") if isinstance(opt.update, Update | ChainUpdate) else []
    leaves, structure = flatten(grads, lambda x: isinstance(x, Rows))

    def is_frozen(path: str) -> bool:
        return any((group := plan.group_of(path)) and group.frozen for plan in plans)

    return structure.unflatten(
        [
            None if is_frozen(path) else g
            for path, g in zip(leaf_names(structure), leaves, strict=True)
        ]
    )


def _step(
    task: Task, inputs: Inputs, carry: Carry, batch: Any, number: Array, fresh: bool
) -> tuple[Carry, Array, dict[str, Any]]:
    """One step. `fresh` says that the next will see another batch or key."""
    key = jax.random.fold_in(inputs.key, number)

    def objective(weights: Any, batch: Any) -> tuple[Array, Any]:
        value, aux = evaluate(task, inputs.rest, weights, batch, key)
        return -value if task.maximize else value, (value, aux)

    if task.lookups:
        differentiated = value_and_sparse_grad(objective, task.lookups, has_aux=True)
    else:
        differentiated = jax.value_and_grad(objective, has_aux=True)
    (signed, (value, aux)), grads = differentiated(carry.weights, batch)
    # JAX's gradient of a real function of complex weights is the conjugate of the ascent.
    grads = jax.tree.map(jnp.conj, grads)
    # Line searches and plateau schedules read these.
    extras = {"value": signed, "grad": grads, "value_fn": lambda w: objective(w, batch)[0]}
    opt = with_rate(task.opt, inputs.rate)
    if nodes_with(carry.state, "window_weight"):
        extras["weight"] = next((len(x) for x in jax.tree.leaves(batch) if jnp.ndim(x)), 1)
    new = Carry(*step(opt, grads, carry.state, carry.weights, **extras))

    fine = jnp.isfinite(value)
    if fresh:
        for before, after in zip(_skips(carry.state), _skips(new.state), strict=True):
            fine |= after > before
    status = jnp.int32(RUNNING)
    if inputs.tolerance is not None:
        status = jnp.where(
            global_norm(_trained(opt, grads), carry.weights) <= inputs.tolerance, CONVERGED, status
        )
    record = {"losses": value, "aux": aux, "trajectory": new.weights if task.trajectory else None}
    return new, jnp.where(fine, status, NONFINITE), record


def _run(
    task: Task, inputs: Inputs, carry: Carry, chunk: Any, first: Array, begin: Array, end: Array
) -> Outcome:
    """Steps `begin` to `end` of a chunk whose step 0 is the run's step `first`.

    It returns sooner when a step stops the run, or when its records are full.
    """
    data, indices, short = chunk

    def take(size: int | None, carry: Carry, i: Array) -> tuple[Carry, Array, dict[str, Any]]:
        batch = data
        if indices is not None:
            rows = indices[i][:size] if size else indices[i]
            batch = jax.tree.map(lambda x: take_rows(x, rows), data)
        return _step(task, inputs, carry, batch, first + i, task.with_key or indices is not None)

    full = jax.jit(partial(take, None))
    shapes = jax.eval_shape(full, carry, begin)[2]
    room = capacity(sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes)))
    end = jnp.minimum(end, begin + room)

    def running(loop: Any) -> Array:
        return (loop[1] < end) & (loop[2] == RUNNING)

    def body(fn: Callable[..., Any], loop: Any) -> Any:
        carry, i, _, records = loop
        carry, status, record = fn(carry, i)
        records = jax.tree.map(
            lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, i - begin, 0), records, record
        )
        return carry, i + 1, status, records

    def epoch(loop: Any) -> Any:
        # A loop for each size of batch, because XLA copies the state through a branch.
        loop = lax.while_loop(lambda x: running(x) & ~short[x[1]], partial(body, full), loop)
        last = partial(body, partial(take, task.last_batch))
        return lax.while_loop(lambda x: running(x) & short[x[1]], last, loop)

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype, out_sharding=x.sharding), shapes)
    records = jax.tree.map(lambda x: lax.broadcast(x, (room,)), zeros)
    carry, i, status, records = lax.while_loop(
        running,
        partial(body, full) if short is None else epoch,
        (carry, begin, jnp.int32(RUNNING), records),
    )
    has_nan = jnp.array([jnp.isnan(x).any() for x in jax.tree.leaves(carry.weights)]).any()
    return Outcome(carry, jnp.where(status == RUNNING, i, i - 1), status, records, has_nan)


class Compiled(NamedTuple):
    run: Callable[..., Outcome]
    evaluate: Callable[..., tuple[Array, Any]]


# Bounded, because a loss may close over large arrays.
@lru_cache(maxsize=16)
def compiled(task: Task) -> Compiled:
    return Compiled(*(jax.jit(partial(fn, task)) for fn in (_run, evaluate)))
