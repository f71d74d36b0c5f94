"""The mean of the weights after each step, weighted by `ema ** age`.

A step adds the weights that it starts from, and `eval_params` adds the current ones. So the mean
is of the weights as they really were, whatever a chain did to the updates.
"""

import jax.numpy as jnp
from jax import Array

from adamfn.rules.rule import Scalar


def with_newest(average: Array, weight: Array, total: Array) -> Array:
    """The mean once `weight` has joined it. `total` is the sum of `ema ** age`, with that one."""
    return average + (weight - average) * (1 / jnp.maximum(total, 1)).astype(average.dtype)


def next_total(total: Array, ema: Scalar) -> Array:
    # In float32, 1 - ema has more digits than ema.
    return total + (1 - jnp.asarray(1 - ema, total.dtype) * total)
