"""Rectified Adam (Liu et al., arXiv 1908.03265)."""

import math
from typing import Annotated, Unpack

import jax.numpy as jnp
from jax import Array

from adamfn.extend import (
    Beta,
    Context,
    NonNegative,
    Optimizer,
    Options,
    Range,
    Scalar,
    Scheduled,
    Values,
    build,
    factory,
    weight_of,
)
from adamfn.optimizers.adam import Adam


class RAdam(Adam):
    """Algorithm 2: momentum alone until the second moment can be trusted, then a damped Adam."""

    threshold: Scalar = 5.0

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        limit, decayed = 2 / (1 - self.b2) - 1, self.b2**ctx.t
        rho = limit - 2 * ctx.t * decayed / weight_of(self.b2, ctx.t)
        trusted = rho >= self.threshold
        variance = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
        r = jnp.sqrt(jnp.where(trusted, variance, 1))
        denominator = jnp.where(trusted, self.denominator(new["nu"], ctx.t), 1)
        return r * self.mu_hat(g, new["mu"], ctx.t) / denominator


@factory
def radam(
    learning_rate: Scheduled | None,
    b1: Beta = 0.9,
    b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    eps_root: NonNegative = 0.0,
    threshold: Annotated[Scalar, Range("[", 4, math.inf, ")")] = 5.0,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """`adam` with a built-in warm-up.

    Args:
        threshold: The effective number of gradients seen from which steps are adaptive.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.radam(0.1), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # the first steps are plain momentum's
        0.600
    """
    rule = RAdam(b1, b2, eps, eps_root, None, nesterov, threshold)
    return build([rule], learning_rate, **options)
