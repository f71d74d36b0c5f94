"""The running mean of a window of gradients.

A gradient that is None counts as zero. A leaf that has only had None in this window holds -0.0,
which no sum gives, and takes no step.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adamfn.rules.arithmetic import saturate
from adamfn.rules.slot import Moments
from adamfn.storage.floats import carry_nan
from adamfn.storage.moments import Lone, Plain, Store
from adamfn.storage.noise import Noise, Seed
from adamfn.trees.placement import across_devices

SLOT = "acc_grads"


class Entry(NamedTuple):
    """How one call's gradients enter the window.

    Attributes:
        share: Their share of the new mean.
        counts: False if they are to be left out; None if that cannot happen.
    """

    is_first: Array
    share: Array
    counts: Array | None
    seed: Seed


def store_for(moments: Moments) -> Store:
    """With compact moments, the mean takes 2 bytes."""
    return Plain(SLOT) if moments == "full" else Lone(SLOT, True, 16)


def as_gradient(stored: Array) -> Array:
    """A stored mean as floats. The bits of a compact one are bfloat16's, so nothing is copied."""
    return lax.bitcast_convert_type(stored, jnp.bfloat16) if stored.dtype == jnp.uint16 else stored


@functools.partial(jax.jit, static_argnums=0)
def added(store: Store, stored: Array, grad: Array | None, entry: Entry) -> Array:
    """The stored mean, with one more gradient."""
    mean = store.decode({store.field: stored})[SLOT]
    share = entry.share.astype(mean.dtype)
    # A window's first gradient replaces the mean: no pass is spent on clearing it.
    if grad is None:
        mean = jnp.where(entry.is_first, -0.0, mean * (1 - share))
    else:
        # A batch of no weight adds nothing, though its mean loss is 0 / 0.
        g = jnp.where(share == 0, 0, jnp.asarray(grad).astype(mean.dtype))
        mean = carry_nan(saturate(jnp.where(entry.is_first, 0, mean) * (1 - share) + g * share), g)
    new = store.encode({SLOT: mean}, Noise.draw(entry.seed, mean).streams())[store.field]
    return new if entry.counts is None else jnp.where(entry.counts, new, stored)


def had_gradient(mean: Array) -> Array:
    """Whether any gradient in the window was more than None."""
    return across_devices(jnp.any((mean != 0) | ~jnp.signbit(mean.real)).astype(jnp.int32)) > 0
