"""The gradient's global norm, for clipping and for finding inf and NaN."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from adamfn.core.devices import mesh_of
from adamfn.core.leaves import is_small
from adamfn.core.rule import Scalar, floored
from adamfn.core.sums import total
from adamfn.storage.floats import DType, abs_sq, carry_nan, is_half, largest_squarable, widened


class Norm(NamedTuple):
    """`squared` is the squared norm of the gradient times `shrink`, so that it cannot overflow."""

    squared: Array
    shrink: Array

    @property
    def finite(self) -> Array:
        return jnp.isfinite(self.squared)

    def clip_factor(self, clip_norm: Scalar) -> Array:
        """What multiplies the gradient after `shrink`. NaN for a gradient that is not finite."""
        norm = jnp.sqrt(floored(self.squared))
        clip_norm = jnp.asarray(clip_norm, norm.dtype)
        clips = norm > clip_norm * self.shrink
        # The inner where keeps the derivative finite at a zero gradient.
        factor = jnp.where(clips, clip_norm / jnp.where(clips, norm, 1), 1 / self.shrink)
        return carry_nan(factor, norm)


@jax.jit
def _sum_of_squares(g: Array) -> Array:
    if is_half(g.dtype):
        # Otherwise XLA on CPU shares this cast with the update's, as a float32 array.
        g = lax.optimization_barrier(g)
    return total(abs_sq(g.astype(widened(g.dtype))), simple=True)


@jax.jit
def _shrunk_sum_of_squares(g: Array, shrink: Array) -> Array:
    g = g.astype(widened(g.dtype))
    return total(abs_sq(g * shrink.astype(g.dtype)), simple=True)


def _pooled(grads: Sequence[Array]) -> list[Array]:
    """The same elements, with the small leaves of each dtype joined: one sum to compile and run."""
    large: list[Array] = []
    pools: dict[DType, list[Array]] = defaultdict(list)
    for g in map(jnp.asarray, grads):
        (pools[g.dtype] if is_small(g.shape) else large).append(g)
    return large + [lax.concatenate([g.ravel() for g in pool], 0) for pool in pools.values()]


def global_norm(grads: Sequence[Array]) -> Norm:
    grads = grads if mesh_of(grads) else _pooled(grads)
    sums = [_sum_of_squares(g) for g in grads]
    dtypes = [s.dtype for s in sums] or [jnp.dtype("float32")]
    narrowest, widest = (pick(dtypes, key=lambda d: d.itemsize) for pick in (min, max))
    zero = jnp.zeros((), widest)

    def added(parts: Sequence[Array]) -> Array:
        return sum((part.astype(widest) for part in parts), zero)

    plain = added(sums)
    limit = largest_squarable(narrowest)
    overflows = plain > limit**2
    shrink = jnp.asarray(2.0**-24 / limit, widest)

    def shrunk() -> Array:
        return added([_shrunk_sum_of_squares(g, shrink) for g in grads])

    def shrunk_on_cpu() -> Array:
        # Each leaf gets a scalar of its own: XLA on CPU stores a broadcast that leaves share.
        factors = [jnp.where(s >= 0, shrink, jnp.nan) for s in sums]
        return added(list(map(_shrunk_sum_of_squares, grads, factors)))

    # One CPU pays for each sum, so it takes the second only when needed. On an accelerator a
    # branch would wait for the host, and on a mesh it would need an all-reduce of its own.
    if_needed = functools.partial(lax.cond, overflows, shrunk_on_cpu, lambda: zero)
    safe = shrunk() if mesh_of(grads) else lax.platform_dependent(cpu=if_needed, default=shrunk)
    return Norm(jnp.where(overflows, safe, plain), jnp.where(overflows, shrink, 1))
