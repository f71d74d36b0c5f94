"""Gradients that touch only some rows of a table."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from adamfn.trees.leaves import Aval, aval


class Rows(NamedTuple):
    """A gradient that is zero but for some rows: it stands for `zeros.at[indices].add(values)`.

    A step gives those rows the optimizer's rule, and leaves the other rows' weights and state
    as they are.

    Attributes:
        indices: Integers of any shape. They may repeat. A negative one counts from the end, and
            one out of range touches nothing.
        values: One row for each index: its shape is `indices.shape + table.shape[1:]`.
    """

    indices: Any
    values: Any


def dense_aval(rows: Rows, table: Aval) -> Aval:
    """The shape and dtype of the gradient that `rows` stands for."""
    indices, values = (aval(jnp.asarray(x) if isinstance(x, list) else x) for x in rows)
    if indices is None or not jnp.issubdtype(indices.dtype, jnp.integer):
        raise ValueError(
            f"Rows.indices must be integers, got {indices or rows.indices}. Transforms that are "
            "not adamfn's cannot read Rows, so none may come earlier in a chain"
        )
    if not table.shape or not table.shape[0]:
        raise ValueError(f"the gradient is Rows, but a parameter of shape {table.shape} has none")
    expected = indices.shape + table.shape[1:]
    if values is None or values.shape != expected:
        raise ValueError(
            f"indices of shape {indices.shape} into a table of shape {table.shape} need "
            f"Rows.values of shape {expected}, got {values or rows.values}"
        )
    return Aval(table.shape, values.dtype)


def row_numbers(indices: Any, height: int) -> Array:
    """Indices counted from the start, with `height` for any that is out of range."""
    indices = jnp.asarray(indices)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"Rows are named by integers, got {indices.dtype}. For a boolean mask, pass "
            "jnp.flatnonzero(mask, size=most, fill_value=len(table))."
        )
    if indices.dtype.itemsize < 4:
        indices = indices.astype(jnp.int32)
    indices = jnp.where(indices < 0, indices + height, indices)
    indices = jnp.where((indices < 0) | (indices > height), height, indices)
    return indices.astype(jnp.int32 if height < 2**31 else indices.dtype)
