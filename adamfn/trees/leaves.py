"""What a leaf is, as JAX will see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

DType = np.dtype[Any]
Shape = tuple[int, ...]


class Aval(NamedTuple):
    """A leaf's shape and dtype, as JAX will see them."""

    shape: Shape
    dtype: DType

    @property
    def trainable(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.inexact)

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def aval(x: Any) -> Aval | None:
    """None for what is no array or number, such as a model's activation function."""
    if isinstance(x, jax.Array):
        return Aval(x.shape, x.dtype)
    if isinstance(x, int | float | complex):
        x = np.asarray(x)
    if isinstance(x, np.ndarray | np.generic | jax.ShapeDtypeStruct):
        dtype: Any = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return Aval(x.shape, dtype)
    return None


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, whose own annotations hide the structure's methods."""
    return jax.tree.flatten(tree, is_leaf)


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def are_weights(params: Any) -> list[bool]:
    """For each leaf, whether it is one to differentiate."""
    # In a callable model, such as an Equinox module, a Python float is a setting: a dropout rate.
    parts = jax.tree.leaves(params, is_leaf=callable)
    return [
        (kind := aval(x)) is not None and kind.trainable and (is_array(x) or not callable(part))
        for part in parts
        for x in jax.tree.leaves(part)
    ]


def hashable(x: Any) -> Any:
    """`x` if it has a hash, an array's values, and otherwise its identity."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        return (x.shape, *np.ravel(x).tolist()) if x.ndim else x.item()
    try:
        hash(x)
    except TypeError:
        return id(x)
    return x


def identity(tree: Any) -> Any:
    """A hashable value that is equal for equal trees."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(map(hashable, leaves))
