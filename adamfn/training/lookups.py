"""Gradients of tables as `Rows`, without ever building the dense gradient."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from adamfn.trees.leaves import flatten
from adamfn.trees.paths import leaf_names
from adamfn.trees.rows import Rows, row_numbers

Lookups = Callable[..., Mapping[str, Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """What a loss sees in place of a table: the declared rows in order, to be looked up."""

    indices: Array
    values: Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: Any) -> Array:
        if isinstance(indices, tuple | slice) or indices is None:
            self.__array__()
        wanted = row_numbers(indices, len(self))
        place = jnp.searchsorted(self.indices, wanted)
        # A row that was not declared reads as NaN, so that the mistake shows.
        place = jnp.where(self.indices[place] == wanted, place, self.indices.size)
        return self.values.at[place].get(mode="fill")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A table named in lookups can only be read as table[indices].")

    __iter__ = __array__


def value_and_sparse_grad(
    loss: Callable[..., Any], lookups: Lookups, has_aux: bool = False
) -> Callable[..., Any]:
    """Like `jax.value_and_grad(loss)`, but the gradient of each table comes as `Rows`.

    Args:
        loss: A function of `(params, *args)` that reads each table only as `table[indices]`.
        lookups: Maps `*args` to a dict from a table's path, such as "encoder/embedding", to the
            indices that `loss` looks up in it: an array, or a list of arrays. A row that is
            left out reads as NaN.
        has_aux: Whether `loss` returns `(value, aux)`.
    """

    def value_and_grad(params: Any, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flatten(params)
        names = leaf_names(structure)
        wanted = {}
        for name, indices in lookups(*args, **kwargs).items():
            if name not in names:
                raise ValueError(f"lookups names {name!r}, but the leaves are {', '.join(names)}.")
            i = names.index(name)
            parts = [row_numbers(x, len(leaves[i])).ravel() for x in jax.tree.leaves(indices)]
            wanted[i] = lax.sort(jnp.concatenate(parts), is_stable=False)

        def on_rows(xs: list[Any]) -> Any:
            tables = {i: Table(ids, xs[i], jnp.shape(leaves[i])) for i, ids in wanted.items()}
            stand_ins = [tables.get(i, x) for i, x in enumerate(xs)]
            return loss(structure.unflatten(stand_ins), *args, **kwargs)

        inputs = [jnp.asarray(x)[wanted[i]] if i in wanted else x for i, x in enumerate(leaves)]
        value, grads = jax.value_and_grad(on_rows, has_aux=has_aux)(inputs)
        grads = [Rows(wanted[i], g) if i in wanted else g for i, g in enumerate(grads)]
        return value, structure.unflatten(grads)

    return value_and_grad
