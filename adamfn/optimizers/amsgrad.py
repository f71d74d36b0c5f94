"""AMSGrad (Reddi, Kale and Kumar, arXiv 1904.09237)."""

import dataclasses
from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from jax import Array

from adamfn.extend import (
    Beta,
    Context,
    Dtype,
    NonNegative,
    Optimizer,
    Options,
    Scheduled,
    Slot,
    Values,
    build,
    debias,
    factory,
    floored,
)
from adamfn.optimizers.adam import Adam


class AMSGrad(Adam):
    """Adam over the largest second moment so far."""

    bias_correction_mu: bool = True
    bias_correction_nu: bool = True

    def slots(self) -> Sequence[Slot]:
        # The maximum would pick out the peaks of 8-bit rounding noise.
        slots = *super().slots(), Slot("nu_max", signed=False)
        return [dataclasses.replace(slot, min_bits=16) for slot in slots]

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        new = dict(super().advance(g, old, ctx))
        nu = debias(new["nu"], self.b2, ctx.t) if self.bias_correction_nu else new["nu"]
        return new | {"nu_max": jnp.maximum(old["nu_max"], nu)}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        mu = self.mu_hat(g, new["mu"], ctx.t) if self.bias_correction_mu else new["mu"]
        return mu / self.denominator(new["nu_max"], ctx.t)

    def denominator(self, nu: Array, t: Array) -> Array:
        return jnp.sqrt(floored(nu) + self.eps_root) + self.eps


@factory
def amsgrad(
    learning_rate: Scheduled | None,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    mu_dtype: Dtype | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    **options: Unpack[Options],
) -> Optimizer:
    """`adam` whose denominator never shrinks. With both corrections off it is the paper's.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.amsgrad(0.1), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # the first step is as long as the rate
        0.900
    """
    rule = AMSGrad(b1, b2, eps, eps_root, mu_dtype, False, bias_correction_mu, bias_correction_nu)
    return build([rule], learning_rate, **options)
