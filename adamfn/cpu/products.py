"""Matrix products: an accelerator's are fastest in bfloat16, and a CPU's in float32."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from adamfn.cpu.only import on_cpu


def in_bfloat16(fn: Callable[[list[Array]], list[Array]], arrays: list[Array]) -> list[Array]:
    """`fn(arrays)`. On any device but a CPU, those of float32 pass through it as bfloat16."""

    def narrowed(arrays: list[Array]) -> list[Array]:
        results = fn([x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x for x in arrays])
        return [y.astype(x.dtype) for x, y in zip(arrays, results, strict=True)]

    return on_cpu(fn, narrowed, arrays)
