"""Adam (Kingma and Ba, arXiv 1412.6980) and AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

from collections.abc import Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array

from adamfn.extend import (
    BaseOptions,
    Beta,
    Context,
    Dtype,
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
    debias,
    ema,
    factory,
    floored,
    with_defaults,
)


class Adam(Rule):
    """Algorithm 1 of Kingma and Ba, with Dozat's Nesterov variant."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    eps_root: Scalar = 0.0
    mu_dtype: Any = None
    nesterov: bool = False

    squares = True

    def slots(self) -> Sequence[Slot]:
        return Slot("mu", over="nu", dtype=self.mu_dtype), Slot("nu", signed=False)

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        return {"mu": ema(old["mu"], g, self.b1), "nu": ema(old["nu"], abs_sq(g), self.b2)}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return self.mu_hat(g, new["mu"], ctx.t) / self.denominator(new["nu"], ctx.t)

    def mu_hat(self, g: Array, mu: Array, t: Array) -> Array:
        if self.nesterov:
            return ema(debias(mu, self.b1, t + 1), debias(g, self.b1, t), self.b1)
        return debias(mu, self.b1, t)

    def denominator(self, nu: Array, t: Array) -> Array:
        return jnp.sqrt(debias(floored(nu), self.b2, t) + self.eps_root) + self.eps


@factory
def adam(
    learning_rate: Scheduled | None,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Dtype | None = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """Adam: the gradient's running mean over the root of its running mean square.

    Args:
        learning_rate: A number, or a schedule of the step count.
        b1: Decay of the first moment.
        b2: Decay of the second moment.
        eps: Added to the denominator, outside the root.
        eps_root: Added inside the root.
        mu_dtype: The dtype that the first moment is rounded to between steps.
        nesterov: Look one step ahead with the first moment (NAdam).

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.adam(0.1), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # the first step is as long as the rate
        0.900
    """
    return build([Adam(b1, b2, eps, eps_root, mu_dtype, nesterov)], learning_rate, **options)


@factory
def adamw(
    learning_rate: Scheduled | None,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Dtype | None = None,
    weight_decay: Scheduled | None = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    **options: Unpack[BaseOptions],
) -> Optimizer:
    """`adam` with decoupled weight decay, which the learning rate scales.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.adamw(0.1, weight_decay=0.5), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # Adam's 0.1, and 0.05 of decay
        0.850
    """
    rule = Adam(b1, b2, eps, eps_root, mu_dtype, nesterov)
    return build([rule], learning_rate, weight_decay=weight_decay, mask=mask, **options)


_NADAM = """`adam` with Nesterov momentum (Dozat, 2016).

Example:
    >>> import adamfn
    >>> opt, weight, grad = adamfn.nadam(0.1), 1.0, 4.0
    >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
    >>> print(f"{weight:.3f}")
    0.853
"""
_NADAMW = """`adamw` with Nesterov momentum.

Example:
    >>> import adamfn
    >>> opt, weight, grad = adamfn.nadamw(0.1, weight_decay=0.5), 1.0, 4.0
    >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
    >>> print(f"{weight:.3f}")
    0.803
"""
nadam = with_defaults(adam, "nadam", _NADAM, nesterov=True)
nadamw = with_defaults(adamw, "nadamw", _NADAMW, nesterov=True)


@factory
def scale_by_adam(
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Dtype | None = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """`adam`'s direction, with no learning rate or sign, for a chain of your own.

    Example:
        >>> import adamfn, optax
        >>> opt = adamfn.chain(adamfn.scale_by_adam(), optax.scale_by_learning_rate(0.1))
        >>> update, state = opt.update(4.0, opt.init(1.0), 1.0)
        >>> print(f"{update:.3f}")
        -0.100
    """
    return adam(None, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, **options)
