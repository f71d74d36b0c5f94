"""signSGD and Signum (Bernstein et al., arXiv 1802.04434)."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array

from adamfn.extend import (
    Beta,
    Context,
    Dtype,
    Optimizer,
    Options,
    Rule,
    Scalar,
    Scheduled,
    Slot,
    Values,
    build,
    ema,
    factory,
    saturate,
)


class SignSGD(Rule):
    """Algorithm 1: the gradient's sign."""

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return jnp.sign(g)


class Signum(Rule):
    """Algorithm 2: the sign of the gradient's running mean."""

    beta: Scalar
    dtype: Any

    def slots(self) -> Sequence[Slot]:
        # In 8 bits, rounding noise would decide the signs of a row's small means.
        return [Slot("ema", min_bits=16, dtype=self.dtype)]

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        return {"ema": saturate(ema(old["ema"], g, self.beta))}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return jnp.sign(new["ema"])


@factory
def sign_sgd(learning_rate: Scheduled | None, **options: Unpack[Options]) -> Optimizer:
    """Every weight moves by the rate, against its gradient's sign. It keeps no moments.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.sign_sgd(0.1), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # only the gradient's sign counts
        0.900
    """
    return build([SignSGD()], learning_rate, **options)


@factory
def signum(
    learning_rate: Scheduled | None,
    beta: Beta = 0.9,
    accumulator_dtype: Dtype | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """`sign_sgd` on the gradient's running mean.

    Args:
        beta: Decay of the mean.
        accumulator_dtype: The dtype that the mean is rounded to between steps.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.signum(0.1), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # only the sign counts
        0.900
    """
    return build([Signum(beta, accumulator_dtype)], learning_rate, **options)
