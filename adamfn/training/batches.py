"""Sources of batches. Each hands out chunks: the input of many steps, in arrays of fixed shape."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamfn.trees.leaves import flatten
from adamfn.trees.paths import leaf_names

# A chunk's size is fixed by shapes alone, so any number of steps needs one compilation.
_CHUNK_BYTES = 2**22
_CHUNK_STEPS = 2**13


def capacity(bytes_a_step: int) -> int:
    return max(1, min(_CHUNK_STEPS, _CHUNK_BYTES // max(bytes_a_step, 1)))


class Chunk(NamedTuple):
    """Step i reads `data[indices[i]]`, or all of `data` if there are no indices.

    Attributes:
        short: For each step, whether it takes an epoch's short last batch. None if none does.
        positions: Before each step and after the last, the epoch and the batches read in it.
    """

    steps: int
    data: Any
    indices: np.ndarray | None = None
    short: np.ndarray | None = None
    positions: list[tuple[int, int]] | None = None


class Whole:
    """Every step sees all of the data, if there is any."""

    steps_an_epoch: int | None = 1
    last_batch = 0

    def __init__(self, data: Any) -> None:
        self.data = data

    def take(self, first: int, steps: int) -> Chunk | None:
        return Chunk(min(steps, _CHUNK_STEPS), self.data)


class Shuffled(Whole):
    """Mini-batches of arrays. An epoch's order depends on the seed and the epoch alone."""

    def __init__(self, data: Any, batch_size: int, seed: list[int]) -> None:
        self.data, self.batch_size, self.seed = data, batch_size, seed
        self.size = len(jax.tree.leaves(data)[0])
        self.steps_an_epoch: int = -(-self.size // batch_size)
        self.last_batch = self.size % batch_size
        # Small data sets are shuffled many epochs at a time.
        self.epochs_a_block = max(1, _CHUNK_STEPS // self.size)
        self.cached: tuple[int, np.ndarray] | None = None

    def _block(self, number: int) -> np.ndarray:
        if self.cached is None or self.cached[0] != number:
            order = np.zeros(
                (self.epochs_a_block, self.steps_an_epoch * self.batch_size), np.uint32
            )
            used = order[:, : self.size]
            used[:] = np.arange(self.size)
            np.random.default_rng([*self.seed, number]).permuted(used, axis=1, out=used)
            self.cached = number, order.reshape(-1, self.batch_size)
        return self.cached[1]

    def take(self, first: int, steps: int) -> Chunk:
        indices = np.zeros((capacity(4 * self.batch_size), self.batch_size), np.uint32)
        steps, filled = min(steps, len(indices)), 0
        while filled < steps:
            block, offset = divmod(first + filled, self.epochs_a_block * self.steps_an_epoch)
            part = self._block(block)[offset : offset + steps - filled]
            indices[filled : filled + len(part)] = part
            filled += len(part)
        if not self.last_batch:
            return Chunk(steps, self.data, indices)
        short = (first + 1 + np.arange(len(indices))) % self.steps_an_epoch == 0
        return Chunk(steps, self.data, indices, short)


class Stream(Whole):
    """Batches from an iterable, stacked a few megabytes at a time."""

    steps_an_epoch = None

    def __init__(
        self, batches: Iterable[Any], epochs: int | None, position: tuple[int, int]
    ) -> None:
        once = isinstance(batches, Iterator)
        if once and (epochs or 1) > 1:
            raise ValueError(
                f"epochs={epochs}, but an iterator can be read only once. Pass something that "
                "starts again each time it is iterated, such as a data loader."
            )
        self.position = position
        self.batches = self._read(batches, 1 if once else epochs, 0 if once else position[1])
        self.waiting: list[Any] = []

    def _read(self, batches: Iterable[Any], epochs: int | None, skip: int) -> Iterator[Any]:
        first = self.position[0]
        for epoch in itertools.islice(itertools.count(first), epochs):
            read = 0
            for read, batch in enumerate(batches, 1):
                if read > skip or epoch > first:
                    # A copy, because a loader may fill the same buffer again.
                    yield (epoch, read), jax.tree.map(_copied, batch)
            if not read and (epoch, self.position) == (0, (0, 0)):
                raise ValueError("data is empty: it yields no batch.")
            if not read:
                return

    def take(self, first: int, steps: int) -> Chunk | None:
        items = self.waiting or list(itertools.islice(self.batches, 1))
        self.waiting = []
        if not items:
            return None
        form = _form(items[0][1])
        room = capacity(sum(x.nbytes for x in jax.tree.leaves(items[0][1])))
        for item in itertools.islice(self.batches, min(steps, room) - 1):
            if _form(item[1]) != form:
                self.waiting = [item]
                break
            items.append(item)

        def stack(*arrays: np.ndarray) -> np.ndarray:
            stacked = np.zeros((room, *arrays[0].shape), arrays[0].dtype)
            stacked[: len(arrays)] = arrays
            return stacked

        positions = [self.position, *(position for position, _ in items)]
        self.position = positions[-1]
        data = jax.tree.map(stack, *(batch for _, batch in items))
        return Chunk(len(items), data, np.arange(room, dtype=np.uint32), None, positions)


def _copied(x: Any) -> np.ndarray:
    return np.asarray(x).copy()


def _form(batch: Any) -> Any:
    leaves, structure = flatten(batch)
    return structure, [(x.shape, x.dtype) for x in leaves]


def _is_numbers(x: Any) -> bool:
    """Whether this is an array written as a list."""
    return isinstance(x, list) and bool(x) and (isinstance(x[0], int | float) or _is_numbers(x[0]))


def is_stream(data: Any, batch_size: int | None) -> bool:
    """Whether `data` yields batches. A list does if its items are containers, like (x, y)."""
    if isinstance(data, list) and not _is_numbers(data):
        return batch_size is None and all(isinstance(x, tuple | list | dict) for x in data)
    opaque = jax.tree_util.all_leaves([data]) and not hasattr(data, "__array__")
    return opaque and (isinstance(data, Iterable) or hasattr(data, "__getitem__"))


def examples(data: Any, name: str) -> Any:
    """`data` as device arrays, checked to hold equally many examples."""
    leaves, structure = flatten(data, _is_numbers)
    arrays = [x if isinstance(x, jax.Array) else np.asarray(x) for x in leaves]
    lengths = {
        path: x.shape[0] if x.ndim else "no axis"
        for path, x in zip(leaf_names(structure), arrays, strict=True)
    }
    if len(set(lengths.values())) > 1 or "no axis" in lengths.values():
        listed = ", ".join(f"{path}: {n}" for path, n in itertools.islice(lengths.items(), 8))
        raise ValueError(f"{name} must hold arrays of one length. The lengths are {listed}.")
    if not any(lengths.values()):
        raise ValueError(f"{name} is empty.")
    return structure.unflatten([jnp.asarray(x) for x in arrays])
