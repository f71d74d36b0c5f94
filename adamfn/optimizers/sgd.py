"""Gradient descent, with heavy-ball or Nesterov momentum (Sutskever et al., 2013)."""

from collections.abc import Sequence
from typing import Any, Unpack

from jax import Array

from adamfn.extend import (
    Context,
    Dtype,
    Momentum,
    Optimizer,
    Options,
    Rate,
    Rule,
    Scalar,
    Scheduled,
    Slot,
    Values,
    build,
    factory,
    saturate,
)


class Trace(Rule):
    """A decaying sum of gradients."""

    decay: Scalar
    nesterov: bool = False
    dtype: Any = None

    def slots(self) -> Sequence[Slot]:
        return [Slot("trace", dtype=self.dtype)]

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        return {"trace": saturate(g + self.decay * old["trace"])}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return saturate(g + self.decay * new["trace"]) if self.nesterov else new["trace"]


class Descend(Rate):
    """Takes the place of `Rate` where the rate is already in the step."""

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return -g


@factory
def sgd(
    learning_rate: Scheduled | None,
    momentum: Momentum | None = None,
    nesterov: bool = False,
    accumulator_dtype: Dtype | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """Gradient descent. Whether it is full-batch or stochastic depends on the gradients given.

    Args:
        learning_rate: A number, or a schedule of the step count.
        momentum: Decay of the running sum of gradients, or None to keep none.
        nesterov: Look one step ahead with the momentum.
        accumulator_dtype: The dtype that the momentum is rounded to between steps.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.sgd(0.01, momentum=0.5), 1.0, 4.0
        >>> state = opt.init(weight)
        >>> for _ in range(2):
        ...     weight, state = adamfn.step(opt, grad, state, weight)
        >>> print(f"{weight:.3f}")  # steps of 0.04 and 0.06
        0.900
    """
    rules = [] if momentum is None else [Trace(momentum, nesterov, accumulator_dtype)]
    return build(rules, learning_rate, **options)


@factory
def trace(
    decay: Momentum,
    nesterov: bool = False,
    accumulator_dtype: Dtype | None = None,
    **options: Unpack[Options],
) -> Optimizer:
    """`sgd`'s momentum, with no learning rate or sign, for a chain of your own.

    Example:
        >>> import adamfn, optax
        >>> opt = adamfn.chain(adamfn.trace(0.9), optax.scale_by_learning_rate(0.1))
        >>> update, state = opt.update(4.0, opt.init(1.0), 1.0)
        >>> print(f"{update:.3f}")
        -0.400
    """
    return sgd(None, decay, nesterov, accumulator_dtype, **options)
