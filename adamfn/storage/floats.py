"""Float dtypes, limits and bit patterns."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adamfn.trees.leaves import DType

# The bits of a float32 below its exponent.
MANTISSA = 23


def is_half(dtype: DType) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def is_complex(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.complexfloating)


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` runs in: float32 or wider."""
    return np.dtype(np.float32) if dtype.itemsize < 4 else dtype


def real_dtype(dtype: DType) -> DType:
    return jnp.finfo(dtype).dtype


def largest(dtype: DType) -> float:
    return float(jnp.finfo(dtype).max)


def largest_squarable(dtype: DType) -> float:
    """2**62 in float32: a sum of a few such squares is still finite."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 2)


def by_parts(fn: Callable[[Array], Array], x: Array) -> Array:
    """Apply a real function to `x`, or to each part of a complex `x`."""
    return lax.complex(fn(x.real), fn(x.imag)) if is_complex(x.dtype) else fn(x)


def abs_sq(x: Array) -> Array:
    """|x|**2, real also for complex `x`.

    Example:
        >>> import jax.numpy as jnp
        >>> from adamfn.extend import abs_sq
        >>> print(abs_sq(jnp.array(3 + 4j)))
        25.0
    """
    return x.real * x.real + x.imag * x.imag if is_complex(x.dtype) else x * x


def clamp(x: Array, limit: float | None = None) -> Array:
    """Hold `x` within +-limit, by default its dtype's largest number. NaN stays NaN."""
    top = real_dtype(x.dtype).type(largest(x.dtype) if limit is None else limit)
    return by_parts(lambda part: lax.clamp(-top, part, top), x)


def carry_nan(x: Array, source: Array) -> Array:
    """`x`, but NaN wherever `source` is infinite or NaN."""
    return x + source * 0


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def magnitude(x: Array) -> Array:
    """The bits of |x|."""
    return to_bits(x) & 0x7FFFFFFF


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)
