"""Ending a window of gradients before it is full."""

from typing import Any

import jax
import jax.numpy as jnp

from adamfn.transform import unpack
from adamfn.transform.chain import ChainUpdate, plans_of
from adamfn.transform.optimizer import Optimizer, Params, S, require_rate, step
from adamfn.trees.paths import without_boxes


def flush(opt: Any, state: S, params: Params) -> tuple[Params, S]:
    """Step on the gradients that `accumulate` has gathered so far: returns `(params, state)`.

    Call it when the data ends. If the window is empty, nothing changes.

    Example:
        >>> import adamfn
        >>> opt = adamfn.sgd(0.25, accumulate=8)
        >>> weight, state = adamfn.step(opt, 4.0, opt.init(3.0), 3.0)
        >>> print(weight, adamfn.flush(opt, state, weight)[0])
        3.0 2.0
    """
    plans = [plan for plan in plans_of(opt, "flush") if plan.accumulate is not None]
    if not plans:
        return params, state
    bare_params, bare_state = without_boxes((params, state))
    nothing = jax.tree.map(lambda _: None, bare_params)
    if not isinstance(opt.update, ChainUpdate):
        require_rate(plans[0])
        new = unpack.run(plans[0], nothing, bare_state, bare_params, True, flush=True)
    elif len(plans) == 1 and getattr(opt.update.links[0].update, "plan", None) is plans[0]:
        first, *others = opt.update.links

        def update(grads: Any, state: Any, params: Any, **_: Any) -> Any:
            return unpack.run(plans[0], grads, state, params, False, flush=True)

        flushing = Optimizer(opt.init, ChainUpdate((Optimizer(first.init, update), *others)))
        new = step(flushing, nothing, bare_state, bare_params)
        # Later links would step on an empty window too.
        is_empty = bare_state[0].mini_step == 0
        new = jax.tree.map(
            lambda old, x: x if x is old else jnp.where(is_empty, old, x),
            (bare_params, bare_state),
            new,
        )
    else:
        raise ValueError("flush needs accumulate in a chain's first link, and in no other.")
    return jax.tree.unflatten(jax.tree.structure((params, state)), jax.tree.leaves(new))
