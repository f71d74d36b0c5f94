"""How a step reads and writes only the rows that a gradient touches."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from adamfn.storage.floats import widened
from adamfn.trees.rows import Rows, row_numbers


def merged(rows: Any, table: Any) -> Any:
    """`Rows` with each row once, in order, and zeros out of range in the spare places.

    Any other gradient is returned as it is.
    """
    if not isinstance(rows, Rows):
        return rows
    height, *width = jnp.shape(table)
    indices = row_numbers(rows.indices, height).ravel()
    values = jnp.asarray(rows.values).reshape(indices.size, *width)
    values = values.astype(widened(values.dtype))
    # Sorting the indices alone, and then searching them, moves no row of values twice.
    ordered = lax.sort(indices, is_stable=False)
    starts = jnp.append(jnp.ones(min(1, indices.size), bool), ordered[1:] != ordered[:-1])
    unique = jnp.full_like(indices, height).at[jnp.cumsum(starts, dtype=jnp.int32) - 1].set(ordered)
    place = jnp.where(indices < height, jnp.searchsorted(unique, indices), indices.size)
    return Rows(unique, jax.ops.segment_sum(values, place, indices.size))


def read(tables: Any, indices: Array) -> Any:
    """These rows of each table in a tree. A scalar holds for all rows."""

    def rows(x: Array) -> Array:
        return x.at[indices].get(mode="clip", indices_are_sorted=True) if x.ndim else x

    return jax.tree.map(rows, tables)


def write(tables: Any, indices: Array, rows: Any) -> Any:
    """Each table in a tree, with these rows replaced."""

    def replaced(x: Array, new: Array) -> Array:
        return x.at[indices].set(new, mode="drop", indices_are_sorted=True) if x.ndim else new

    return jax.tree.map(replaced, tables, rows)
