"""The weights to evaluate, for optimizers that train at one point and average toward another."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from adamfn.transform.masters import master_weights
from adamfn.transform.state import is_state, nodes_with
from adamfn.trees.paths import by_name, map_named, without_boxes

Params = TypeVar("Params")

# A field that only the state of a schedule-free optimizer has, adamfn's or optax's.
_MARK = "weight_sum"


def eval_params(state: Any, params: Params) -> Params:
    """The weights to evaluate: a schedule-free optimizer's average, and otherwise `params`.

    `state` may be that of any chain or wrapper around the optimizer, adamfn's or optax's, as long
    as no later link changes its updates.
    """
    if not nodes_with(state, _MARK):
        return params
    state = without_boxes(state)
    _require_last_link(state)
    masters, averages = by_name(master_weights(state, params)), {}
    for node in nodes_with(state, _MARK):
        kept = by_name(node.eval_offset if is_state(node) else node.z)
        for path in kept.keys() - masters.keys():
            raise ValueError(f"The state holds an average for {path}, which params lacks.")
        for path, x in kept.items():
            y = masters[path]
            averages[path] = y + (x if is_state(node) else (1 - node.b1) / node.b1 * (y - x))
    return map_named(
        lambda path, x: averages[path].astype(jnp.result_type(x)) if path in averages else x, params
    )


def _require_last_link(state: Any) -> None:
    """The average is kept as if each update were applied as it left the optimizer."""
    if type(state) is tuple:
        first = next((i for i, link in enumerate(state) if nodes_with(link, _MARK)), len(state))
        for link in state[first + 1 :]:
            if not (is_state(link) and set(link._fields) <= {"count", "residual"}):
                raise ValueError(
                    "A link after the optimizer changes its updates, so its average is not that "
                    "of the weights. Put the optimizer last. To freeze leaves, keep them from it "
                    "with optax.partition."
                )
    if not is_state(state):
        for child in jax.tree.leaves(state, is_leaf=lambda x: x is not state):
            if child is not state:
                _require_last_link(child)
