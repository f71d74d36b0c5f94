"""A model's tree, split into the weights that are trained and everything else."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adamfn.trees.leaves import aval, flatten


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rest:
    """The leaves that are not trained: integer arrays and keys, and settings that jit fixes."""

    arrays: list[Any]
    settings: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    def join(self, weights: Any) -> Any:
        columns = self.structure.flatten_up_to(weights), self.arrays, self.settings
        leaves = [next(x for x in xs if x is not None) for xs in zip(*columns, strict=True)]
        return self.structure.unflatten(leaves)


def strong(x: Any) -> jax.Array:
    """An array that is not weakly typed, which would change type in the loop and recompile it."""
    x = jnp.asarray(x)
    return x.astype(x.dtype) if x.weak_type else x


def split(params: Any) -> tuple[Any, Rest]:
    """The trainable leaves, with None for the others, and those others."""
    leaves, structure = flatten(params)
    # In a callable model, such as an Equinox module, a Python float is a setting: a dropout rate.
    parts = jax.tree.leaves(params, is_leaf=callable)
    in_model = [callable(part) for part in parts for _ in jax.tree.leaves(part)]
    columns: list[list[Any]] = [[None] * len(leaves) for _ in range(3)]
    weights, arrays, settings = columns
    for i, leaf in enumerate(leaves):
        kind, is_array = aval(leaf), isinstance(leaf, jax.Array | np.ndarray | np.generic)
        if kind and kind.trainable and (is_array or not in_model[i]):
            weights[i] = strong(leaf)
        else:
            (arrays if is_array else settings)[i] = leaf
    if all(x is None for x in weights):
        raise ValueError("params holds no floating-point leaf to train. Write 0.0 rather than 0.")
    return structure.unflatten(weights), Rest(arrays, tuple(settings), structure)
