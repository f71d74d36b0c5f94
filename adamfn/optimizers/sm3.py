"""SM3 (Anil et al., arXiv 1901.11150)."""

import functools
import itertools
from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from jax import Array, lax

from adamfn.extend import (
    Beta,
    Context,
    NonNegative,
    Optimizer,
    Options,
    Rule,
    Scalar,
    Scheduled,
    Slot,
    Values,
    abs_sq,
    build,
    ema,
    factory,
    floored,
    saturate,
)


class SM3(Rule):
    """SM3-II: AdaGrad that keeps only the largest sum of each row and of each column.

    `mu` holds these maxima for all axes, end to end. `nu` is the momentum. The names are optax's.
    """

    momentum: Scalar
    eps: Scalar

    elementwise = False
    squares = True
    needs_whole_leaf = True

    def slots(self) -> Sequence[Slot]:
        return Slot("mu", signed=False, shape=lambda s: (sum(s),) if s else ()), Slot("nu")

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        if g.ndim < 2:
            maxima = sums = saturate(old["mu"] + abs_sq(g))
        else:
            others = [[j for j in range(g.ndim) if j != i] for i in range(g.ndim)]
            by_axis = jnp.split(old["mu"], list(itertools.accumulate(g.shape[:-1])))
            bound = functools.reduce(jnp.minimum, map(jnp.expand_dims, by_axis, others))
            sums = saturate(bound + abs_sq(g))
            maxima = jnp.concatenate([jnp.max(sums, axes, initial=0) for axes in others])
        step = g * lax.rsqrt(floored(sums) + self.eps)
        return {"mu": maxima, "nu": ema(old["nu"], step, self.momentum)}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return new["nu"]


@factory
def sm3(
    learning_rate: Scheduled | None,
    momentum: Beta = 0.9,
    eps: NonNegative = 1e-8,
    **options: Unpack[Options],
) -> Optimizer:
    """`adagrad` with momentum, whose sums of squares take next to no memory.

    Args:
        momentum: Decay of the running mean of the steps.
        eps: Added to the sum, inside the root.

    Example:
        >>> import adamfn, jax.numpy as jnp
        >>> state = adamfn.sm3(0.1).init(jnp.ones((256, 512)))
        >>> state.mu.shape  # one sum for each row and each column
        (768,)
    """
    return build([SM3(momentum, eps)], learning_rate, **options)
