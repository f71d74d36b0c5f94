"""The two sums behind the global norm, of which a CPU takes the second only when it must."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from adamfn.cpu.only import on_cpu
from adamfn.trees.placement import mesh_of

Sums = tuple[Array, Array]


def sums_of_squares(
    plain: Callable[[list[Array]], Sums], arrays: list[Array], shrink: float, limit: float
) -> Sums:
    """`plain(arrays)`: their squared norm, and that of `shrink` times them.

    The second is zero unless the first exceeds `limit`. An accelerator gets both from one read,
    and its branch would wait for the host. On a mesh a branch needs an all-reduce of its own.
    """

    def second_if_needed(arrays: list[Array]) -> Sums:
        sums = [_sum_of_squares(g, 1) for g in arrays]

        def shrunk() -> Array:
            # Each leaf gets a scalar of its own, since XLA stores a broadcast that leaves share.
            factors = [jnp.where(x >= 0, shrink, jnp.nan) for x in sums]
            return _added(list(map(_sum_of_squares, arrays, factors)))

        first = _added(sums)
        return first, lax.cond(first > limit, shrunk, lambda: jnp.zeros_like(first))

    if not arrays or mesh_of(arrays):
        return plain(arrays)
    return on_cpu(second_if_needed, plain, arrays)


@jax.jit
def _sum_of_squares(g: Array, factor: Array) -> Array:
    if g.dtype.itemsize < 4:
        # Otherwise XLA shares this cast with the update's, as a float32 array.
        g = lax.optimization_barrier(g).astype(jnp.float32)
    g = g * factor.astype(g.dtype)
    return jnp.sum((g * jnp.conj(g)).real)


def _added(terms: list[Array]) -> Array:
    widest = max((x.dtype for x in terms), key=lambda dtype: dtype.itemsize)
    return sum((x.astype(widest) for x in terms[1:]), terms[0].astype(widest))
