"""The running mean of a window of gradients.

A gradient that is None counts as zero. A leaf that has only had None in this window holds -0.0,
which no sum gives, and takes no step.
"""

import jax
import jax.numpy as jnp
from jax import Array

from adamfn.rules.arithmetic import saturate
from adamfn.rules.slot import Moments
from adamfn.storage.floats import carry_nan
from adamfn.storage.moments import Lone, Plain, Store
from adamfn.storage.noise import Noise, Seed
from adamfn.trees.placement import across_devices

SLOT = "acc_grads"


def store_for(moments: Moments) -> Store:
    """With compact moments, the mean takes 2 bytes."""
    return Plain(SLOT) if moments == "full" else Lone(SLOT, True, 16)


@jax.jit(static_argnums=0)
def added(
    store: Store, old: Array, grad: Array | None, seen: Array, finite: Array | None, seed: Seed
) -> tuple[Array, Array]:
    """The mean of `seen` gradients and one more, as stored and as a value.

    A gradient that is not `finite` is left out.
    """
    mean = store.decode({store.field: old})[SLOT]
    share = 1 / (seen + 1).astype(mean.real.dtype)
    # A window's first gradient replaces the mean: no pass is spent on clearing it.
    if grad is None:
        mean = jnp.where(seen == 0, -0.0, mean * (1 - share).astype(mean.dtype))
    else:
        g, share = jnp.asarray(grad).astype(mean.dtype), share.astype(mean.dtype)
        mean = carry_nan(saturate(jnp.where(seen == 0, 0, mean) * (1 - share) + g * share), g)
    new = store.encode({SLOT: mean}, Noise.draw(seed, mean).streams())[store.field]
    new = new if finite is None else jnp.where(finite, new, old)
    return new, store.decode({store.field: new})[SLOT]


def had_gradient(mean: Array) -> Array:
    """Whether any gradient in the window was more than None."""
    return across_devices(jnp.any((mean != 0) | ~jnp.signbit(mean.real)).astype(jnp.int32)) > 0
