"""Equal slices of an array, for loops that work through it in place."""

from jax import Array, lax

# A batch of this many elements fills a GPU, and is small beside a model that needs the memory.
BATCH = 2**22


def turns_for(count: int, elements: int) -> int:
    """Into how many equal batches to cut `count` items that hold `elements` between them."""
    fitting = (n for n in range(1, count) if count % n == 0 and elements <= n * BATCH)
    return next(fitting, count)


def read_slice(x: Array, axis: int, turn: Array, turns: int) -> Array:
    size = x.shape[axis] // turns
    return lax.dynamic_slice_in_dim(x, turn * size, size, axis, allow_negative_indices=False)


def write_slice(x: Array, part: Array, axis: int, turn: Array) -> Array:
    start = turn * part.shape[axis]
    return lax.dynamic_update_slice_in_dim(x, part, start, axis, allow_negative_indices=False)
