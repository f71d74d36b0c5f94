"""The arithmetic that rules share."""

import math

import jax.numpy as jnp
from jax import Array

from adamfn import cpu
from adamfn.rules.rule import Scalar
from adamfn.storage.floats import abs_sq, by_parts, clamp, largest, largest_squarable
from adamfn.trees.placement import across_devices

__all__ = [
    "abs_sq",
    "debias",
    "ema",
    "floored",
    "norm",
    "saturate",
    "squarable",
    "total",
    "weight_of",
]


def ema(average: Array, x: Array, decay: Scalar) -> Array:
    """One step of an exponential moving average.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import ema
        >>> print(ema(jnp.array(8.0), jnp.array(0.0), 0.75))
        6.0
    """
    if isinstance(decay, float) and decay > 0.999:
        # In float32 such a decay and its complement would no longer add up to 1.
        return average + (1 - decay) * (x - average)
    return decay * average + (1 - decay) * x


def weight_of(decay: Scalar, t: Array) -> Array:
    """1 - decay**t, the weight of `t` values in an average, with all its digits near decay = 1.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import weight_of
        >>> print(weight_of(0.5, jnp.array(2.0)))
        0.75
    """
    if isinstance(decay, Array):
        is_near = decay > 0.5
        near = -jnp.expm1(t * jnp.log(jnp.where(is_near, decay, 1)))
        return jnp.where(is_near, near, 1 - decay**t)
    return -jnp.expm1(t * math.log(decay)) if decay > 0.5 else 1 - decay**t


def debias(average: Array, decay: Scalar, t: Array) -> Array:
    """Undo the pull toward zero of an average that has seen `t` values.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import debias
        >>> print(debias(jnp.array(3.0), 0.5, jnp.array(2.0)))
        4.0
    """
    return average * (1 / weight_of(decay, t))


def saturate(x: Array, limit: Scalar | None = None) -> Array:
    """Hold `x` within +-limit, by default its dtype's largest number. NaN stays NaN.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import saturate
        >>> print(saturate(jnp.array([-5.0, 1.0, jnp.nan]), 2.0))
        [-2.  1. nan]
    """
    top = largest(x.dtype) if limit is None else limit
    return by_parts(lambda x: jnp.where(x > top, top, jnp.where(x < -top, -top, x)), x)


def squarable(x: Array) -> Array:
    """`x`, held where its square and sums of a few such squares are finite.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import squarable
        >>> print(squarable(jnp.array(1e30)) == 2.0**62)
        True
    """
    return clamp(x, largest_squarable(x.dtype))


def floored(v: Array) -> Array:
    """`v`, but at least the smallest normal number: its root has a derivative and an inverse.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import floored
        >>> print(floored(jnp.array(0.0)) == 2.0**-126)
        True
    """
    return jnp.maximum(v, jnp.finfo(v.dtype).tiny)


def total(x: Array, axis: int | None = None) -> Array:
    """`jnp.sum` of a leaf. Inside shard_map it is the sum over all devices' parts.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import total
        >>> print(total(jnp.ones((2, 3))))
        6.0
    """
    return across_devices(cpu.summed(x, axis))


def norm(x: Array) -> Array:
    """The Euclidean norm of a leaf, with a finite value and derivative for any finite `x`.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import norm
        >>> print(norm(jnp.array([3.0, 4.0])))
        5.0
    """
    squares = saturate(total(abs_sq(x)))
    return jnp.where(squares == 0, 0, jnp.sqrt(floored(squares)))
