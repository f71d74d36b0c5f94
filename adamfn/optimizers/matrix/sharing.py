"""Work on many matrices: equal shapes go in batches, and each matrix goes to one device."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from adamfn.rules.stacked import one_by_one
from adamfn.trees.placement import devices_in, mesh_of
from adamfn.trees.slices import BATCH, read_slice, turns_for, write_slice

# Arrays whose first axis runs over the same matrices.
Stack = dict[str, Array]
Work = Callable[[Stack], Stack]


def for_each_matrix(work: Work, stacks: Sequence[Stack], is_heavy: bool = False) -> list[Stack]:
    """Each stack after `work`, which returns new values for some of a stack's arrays.

    With `is_heavy`, batches wait for each other, so that their temporaries do not add up.
    """
    mesh = mesh_of(stacks)
    alike = collections.defaultdict(list)
    for i, stack in enumerate(stacks):
        alike[tuple((name, x.shape[1:], x.dtype) for name, x in stack.items())].append(i)
    batches = [x for numbers in alike.values() for x in _batches(numbers, stacks, devices_in(mesh))]
    job, inputs = functools.partial(_joined, work, mesh), [[stacks[i] for i in x] for x in batches]
    new = one_by_one([job] * len(inputs), inputs) if is_heavy else map(job, inputs)
    results = dict(zip(itertools.chain(*batches), itertools.chain(*new), strict=True))
    return [results[i] for i in range(len(stacks))]


def _joined(work: Work, mesh: Any, stacks: list[Stack]) -> list[Stack]:
    joined = jax.tree.map(lambda *xs: jnp.concatenate(xs), *stacks)
    new = _shared(work, joined, mesh) if devices_in(mesh) > 1 else _in_turns(work, joined)
    ends = itertools.accumulate(map(_count, stacks))
    return [
        old | {name: x[end - _count(old) : end] for name, x in new.items()}
        for old, end in zip(stacks, ends, strict=True)
    ]


def _count(stack: Stack) -> int:
    return len(next(iter(stack.values())))


def _elements(stack: Stack) -> int:
    return sum(x.size for x in stack.values())


def _batches(numbers: list[int], stacks: Sequence[Stack], devices: int) -> Iterator[list[int]]:
    """A batch ends as soon as it gives every device the same work, and enough of it."""
    batch, count, elements = [], 0, 0
    for i in numbers:
        batch.append(i)
        count, elements = count + _count(stacks[i]), elements + _elements(stacks[i])
        if i == numbers[-1] or (count % devices == 0 and elements >= devices * BATCH):
            yield batch
            batch, count, elements = [], 0, 0


def _in_turns(work: Work, stack: Stack) -> Stack:
    """A few matrices at a time, so that the temporaries do not grow with the stack."""
    turns = turns_for(_count(stack), _elements(stack))
    if turns == 1:
        return work(stack)

    def take_turn(turn: Array, done: Stack) -> Stack:
        new = work({k: read_slice(x, 0, turn, turns) for k, x in (stack | done).items()})
        return {name: write_slice(x, new[name], 0, turn) for name, x in done.items()}

    return lax.fori_loop(0, turns, take_turn, {k: stack[k] for k in jax.eval_shape(work, stack)})


def _shared(work: Work, stack: Stack, mesh: Any) -> Stack:
    """Each device takes some whole matrices. Zeros make up an even count."""
    spare = -_count(stack) % devices_in(mesh)
    stack = {k: jnp.pad(x, [(0, spare)] + [(0, 0)] * (x.ndim - 1)) for k, x in stack.items()}
    # Without this XLA would spread the weights and state over devices as the batch is.
    as_the_leaves = NamedSharding(mesh, P(None, P.UNCONSTRAINED, P.UNCONSTRAINED))
    each_device = jax.shard_map(
        lambda stack: _in_turns(work, stack),
        mesh=mesh,
        in_specs=P(mesh.auto_axes),
        out_specs=P(mesh.auto_axes),
        axis_names=set(mesh.auto_axes),
    )
    new = each_device(lax.with_sharding_constraint(stack, as_the_leaves))
    return lax.with_sharding_constraint(new, as_the_leaves)
