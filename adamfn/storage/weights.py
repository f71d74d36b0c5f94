"""Rounding an update so that a bfloat16 or float16 weight keeps it.

Both methods work on a weight's *position*: an int32 that counts 2**16 for each spacing of
the weight's dtype. Its high half names a representable weight, its low half a fraction.
Integer operations are used because XLA may drop a cast down and up again.
"""

import functools
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from adamfn.storage.floats import DType, clamp, from_bits, largest, through_bits, to_bits
from adamfn.storage.noise import Noise

Rounding = Literal["compensated", "stochastic"]

_SPACING = 1 << 16
_FLOAT16_NORMAL = 2.0**-14
_REBIAS = (127 - 15) << 23


def _position(x: Array, dtype: DType) -> Array:
    if dtype == jnp.bfloat16:
        return to_bits(x)
    size = jnp.abs(x)
    subnormal = jnp.round(size * 2.0**40).astype(jnp.int32)
    steps = jnp.where(size < _FLOAT16_NORMAL, subnormal, to_bits(size) - _REBIAS << 3)
    return jnp.where(x < 0, -steps, steps)


def _value(position: Array, dtype: DType) -> Array:
    if dtype == jnp.bfloat16:
        return from_bits(position)
    steps = jnp.abs(position)
    subnormal = steps.astype(jnp.float32) * 2.0**-40
    size = jnp.where(subnormal < _FLOAT16_NORMAL, subnormal, from_bits((steps >> 3) + _REBIAS))
    return jnp.where(position < 0, -size, size)


def _moved(x: Array, offset: Array, dtype: DType) -> Array:
    """The position `offset` beyond x's."""
    if dtype == jnp.bfloat16:
        # Here positions are sign and magnitude, and would wrap to NaN below zero.
        offset = jnp.where(jnp.abs(x) < 2.0**-126, 0, offset)
    return _position(x, dtype) + offset


def _round(position: Array, dtype: DType, dither: Array | int = _SPACING // 2) -> Array:
    return _value(position + dither & -_SPACING, dtype)


def _add(weight: Array, update: Array, dtype: DType) -> Array:
    return clamp(weight + update, largest(dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _update_to(target: Array, weight: Array, exact: Array, dtype: DType) -> Array:
    """The update, of `dtype`, that takes `weight` to `target`. It stands for `exact`."""
    update = _round(_position(_add(target, -weight, dtype), dtype), dtype)
    update = jnp.where(exact == exact, update, jnp.nan)
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type((to_bits(update) >> 16).astype(jnp.uint16), dtype)
    return through_bits(update.astype(dtype))


@_update_to.defjvp
def _straight_through(
    dtype: DType, primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    return _update_to(*primals, dtype), tangents[2].astype(dtype)


def stochastic_update(weight: Array, update: Array, dtype: DType, noise: Noise) -> Array:
    """An update to one of the two weights around `weight + update`, right on average."""
    position = _position(_add(weight, update, dtype), dtype)
    return _update_to(_round(position, dtype, noise.upper(16)), weight, update, dtype)


def compensated_update(
    weight: Array, residual: Array, update: Array, dtype: DType, seed: Array
) -> tuple[Array, Array]:
    """Add `update` to the master weight: the update to the weight nearest it, and the residual.

    The residual holds bits 1 to 16 of the master's position. Bit 16 is never read.
    """
    fraction = residual.astype(jnp.int32) << 17 >> 16
    master = _value(_moved(weight, fraction, dtype), dtype)
    # Dropping bit 0 always the same way would make weights drift.
    coin = (seed >> 31).astype(jnp.int32)
    position = _position(_add(master, update, dtype), dtype) + coin
    nearest = _round(position, dtype)
    return _update_to(nearest, weight, update, dtype), (position >> 1).astype(jnp.int16)
