"""The running mean of a window of gradients."""

import jax
import jax.numpy as jnp
from jax import Array

from adamfn.rules.arithmetic import saturate
from adamfn.storage.floats import carry_nan


@jax.jit
def added(mean: Array, grad: Array, seen: Array, finite: Array | None) -> Array:
    """The mean of `seen` gradients, with one more. One that is not `finite` is left out."""
    g = jnp.asarray(grad).astype(mean.dtype)
    share = 1 / (seen + 1).astype(mean.dtype)
    # A window's first gradient replaces the mean: no pass is spent on clearing it.
    new = carry_nan(saturate(jnp.where(seen == 0, 0, mean) * (1 - share) + g * share), g)
    return new if finite is None else jnp.where(finite, new, mean)
