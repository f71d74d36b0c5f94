"""Reading users' trees: leaf types, paths, and errors that name a leaf."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from adamfn.storage.floats import DType
from adamfn.storage.moments import Shape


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


def _is_box(node: Any) -> bool:
    """Whether this is one of the wrappers in which Flax keeps a weight and its annotations."""
    children = jax.tree.leaves_with_path(node, is_leaf=lambda x: x is not node)
    return [path for path, _ in children] == [(jax.tree_util.GetAttrKey("value"),)]


@functools.lru_cache(maxsize=32)
def unboxed(structure: Any) -> Any:
    """The same tree with bare leaves in place of Flax's boxes."""
    numbered = structure.unflatten(range(structure.num_leaves))
    return jax.tree.structure(
        numbered, is_leaf=lambda x: _is_box(x) and len(jax.tree.leaves(x)) == 1
    )


# Cached, because an un-jitted step with a mask pattern asks at every call.
@functools.lru_cache(maxsize=32)
def leaf_names(structure: Any) -> tuple[str, ...]:
    """Each leaf's path as masks and errors spell it: "encoder/0/kernel"."""
    # NNX boxes a weight in some calls and not in others, and its name must not change.
    numbered = unboxed(structure).unflatten(range(structure.num_leaves))
    paths = [path for path, _ in jax.tree.leaves_with_path(numbered)]
    return tuple(jax.tree_util.keystr(x, simple=True, separator="/") or "(root)" for x in paths)


class LeafInfo(NamedTuple):
    """A leaf's place in a model. `owner` is the class name of the node that holds it."""

    path: str
    shape: Shape
    owner: str


def trainable_leaves(params: Any) -> dict[int, LeafInfo]:
    """By position among the leaves of `params`."""

    def owners(node: Any, parent: str) -> list[str]:
        if node.node_data() is None:
            return [parent]
        name = node.node_data()[0].__name__
        return [owner for child in node.children() for owner in owners(child, name)]

    leaves, structure = flatten(params)
    entries = zip(
        leaf_names(structure), map(aval, leaves), owners(unboxed(structure), ""), strict=True
    )
    return {
        i: LeafInfo(path, kind.shape, owner)
        for i, (path, kind, owner) in enumerate(entries)
        if kind and kind.trainable
    }


def align(structure: Any, tree: Any, what: str) -> list[Any]:
    """The entries of `tree` at the gradient's leaves."""
    try:
        return structure.flatten_up_to(tree)
    except (ValueError, TypeError) as error:
        theirs = jax.tree.structure(tree, is_leaf=lambda x: x is None)
        odd = sorted(set(leaf_names(structure)) ^ set(leaf_names(theirs)))
        detail = f"only one of them has {', '.join(odd[:5])}" if odd else error
        raise ValueError(f"The gradient's tree does not match {what}: {detail}.") from None


def is_small(shape: Shape) -> bool:
    """Whether starting a loop over it costs more than running it."""
    size = math.prod(shape)
    return isinstance(size, int) and size < 2**13


def is_large(shape: Shape) -> bool:
    """Whether a loop over it waits for memory, and is shared among cores."""
    size = math.prod(shape)
    return isinstance(size, int) and size >= 2**17
