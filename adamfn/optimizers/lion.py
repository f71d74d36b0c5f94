"""Lion (Chen et al., arXiv 2302.06675)."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array

from adamfn.extend import (
    BaseOptions,
    Beta,
    Context,
    Dtype,
    Optimizer,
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


class Lion(Rule):
    """The sign of a blend of the gradient and its running mean."""

    b1: Scalar
    b2: Scalar
    mu_dtype: Any = None

    def slots(self) -> Sequence[Slot]:
        # In 8 bits, rounding noise would decide the signs of a row's small means.
        return [Slot("mu", min_bits=16, dtype=self.mu_dtype)]

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        return {"mu": saturate(ema(old["mu"], g, self.b2))}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return jnp.sign(ema(old["mu"], g, self.b1))


@factory
def lion(
    learning_rate: Scheduled | None,
    b1: Beta = 0.9,
    b2: Beta = 0.99,
    mu_dtype: Dtype | None = None,
    weight_decay: Scheduled | None = 1e-3,
    mask: Any = None,
    **options: Unpack[BaseOptions],
) -> Optimizer:
    """Lion: every weight moves by the rate. Start at a tenth to a third of `adamw`'s.

    Args:
        b1: The mean's share of the blend.
        b2: Decay of the mean.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.lion(0.1, weight_decay=0), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # only the gradient's sign counts
        0.900
    """
    rule = Lion(b1, b2, mu_dtype)
    return build([rule], learning_rate, weight_decay=weight_decay, mask=mask, **options)
