"""Which leaves decay."""

import dataclasses
import re
from typing import Any

import jax
import numpy as np

from adamfn.trees.leaves import flatten
from adamfn.trees.paths import leaf_names, map_named, require_match


@dataclasses.dataclass(frozen=True)
class Mask:
    """A hashable form of the `mask` option: a pattern, a function, or a flattened tree."""

    source: Any
    structure: Any = None

    @classmethod
    def of(cls, mask: Any) -> "Mask":
        if isinstance(mask, Mask):
            return mask
        if isinstance(mask, str | re.Pattern):
            try:
                return cls(re.compile(mask))
            except re.error as error:
                raise ValueError(f"mask {mask!r} is no regular expression: {error}.") from None
        leaves, structure = jax.tree.flatten(mask)
        # An Equinox module of bools is callable, yet it is a tree.
        if callable(mask) and not (leaves and all(map(_is_flag, leaves))):
            return cls(mask)
        return cls(tuple(map(_flag, leaves)), structure)

    def tree(self, params: Any) -> Any:
        """A bool for each leaf of `params`."""
        if isinstance(self.source, re.Pattern):
            require_match(self.source, params, "mask")
            return map_named(lambda path, _: bool(self.source.search(path)), params)
        if self.structure is None:
            flags = self.source(params)
        else:
            flags = self.structure.unflatten(self.source)
            if _is_flag(flags) and not jax.tree_util.all_leaves([params]):
                raise ValueError(
                    f"mask is the single value {flags} for a whole tree. If it was a function, "
                    "optax.inject_hyperparams took it for a schedule: pass static_args='mask'. "
                    "Otherwise leave mask out, or set weight_decay=0."
                )
        try:
            return jax.tree.map(
                lambda flag, subtree: jax.tree.map(lambda _: _flag(flag), subtree),
                flags,
                params,
                is_leaf=lambda flag: flag is None,
            )
        except ValueError as error:
            # Flax NNX boxes the leaves of a mask, but not those that `update` sees.
            (leaves, own), (_, structure) = flatten(flags), flatten(params)
            if leaf_names(own) == leaf_names(structure):
                return structure.unflatten(map(_flag, leaves))
            raise ValueError(f"mask does not match the parameters' tree: {error}") from None


def _is_flag(x: Any) -> bool:
    return isinstance(x, int | np.bool_ | np.ndarray | jax.Array) and np.ndim(x) == 0


def _flag(x: Any) -> bool:
    if x is not None and not _is_flag(x):
        raise TypeError(f"mask must hold one bool for each leaf, got {x!r}.")
    return bool(x)
