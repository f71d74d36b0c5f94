"""The names of leaves, as patterns and errors spell them."""

import functools
from typing import Any, NamedTuple

import jax

from adamfn.trees.leaves import Shape, aval, flatten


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
