"""AdaGrad (Duchi, Hazan and Singer, JMLR 2011)."""

from collections.abc import Sequence
from typing import Unpack

from jax import Array

from adamfn.extend import (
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
    factory,
    floored,
    saturate,
)
from adamfn.optimizers.rmsprop import over_root


class AdaGrad(Rule):
    """The diagonal variant."""

    initial: Scalar
    eps: Scalar
    eps_in_sqrt: bool = True

    squares = True

    def slots(self) -> Sequence[Slot]:
        return [Slot("sum_of_squares", signed=False, initial=self.initial)]

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        return {"sum_of_squares": saturate(old["sum_of_squares"] + abs_sq(g))}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return over_root(g, floored(new["sum_of_squares"]), self.eps, self.eps_in_sqrt)


@factory
def adagrad(
    learning_rate: Scheduled | None,
    initial_accumulator_value: NonNegative = 0.1,
    eps: NonNegative = 1e-7,
    **options: Unpack[Options],
) -> Optimizer:
    """AdaGrad: the gradient over the root of the sum of all its squares so far.

    Args:
        learning_rate: A number, or a schedule of the step count.
        initial_accumulator_value: Where the sum starts.
        eps: Added to the sum, inside the root.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.adagrad(0.1, initial_accumulator_value=0), 1.0, 4.0
        >>> state = opt.init(weight)
        >>> for _ in range(2):
        ...     weight, state = adamfn.step(opt, grad, state, weight)
        >>> print(f"{weight:.3f}")  # steps of 0.1 and 0.1 / sqrt(2)
        0.829
    """
    return build([AdaGrad(initial_accumulator_value, eps)], learning_rate, **options)


@factory
def scale_by_rss(
    initial_accumulator_value: NonNegative = 0.1,
    eps: NonNegative = 1e-7,
    **options: Unpack[Options],
) -> Optimizer:
    """`adagrad`'s direction, with no learning rate or sign, for a chain of your own.

    Example:
        >>> import adamfn, optax
        >>> opt = adamfn.chain(adamfn.scale_by_rss(9.0), optax.scale_by_learning_rate(0.1))
        >>> update, state = opt.update(4.0, opt.init(1.0), 1.0)
        >>> print(f"{update:.3f}")
        -0.080
    """
    return adagrad(None, initial_accumulator_value, eps, **options)
