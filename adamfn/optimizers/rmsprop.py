"""RMSProp (Tieleman and Hinton, 2012) and its centered form (Graves, arXiv 1308.0850)."""

from collections.abc import Sequence
from typing import Unpack

import jax.numpy as jnp
from jax import Array

from adamfn.extend import (
    Beta,
    Context,
    Momentum,
    NonNegative,
    Optimizer,
    Options,
    Rate,
    Rule,
    Scalar,
    Scheduled,
    Slot,
    Values,
    WeightDecay,
    abs_sq,
    build,
    debias,
    ema,
    factory,
    floored,
    saturate,
    weight_of,
)
from adamfn.optimizers.sgd import Trace


def over_root(g: Array, v: Array, eps: Scalar, eps_in_sqrt: bool) -> Array:
    return g / (jnp.sqrt(v + eps) if eps_in_sqrt else jnp.sqrt(v) + eps)


class RMSProp(Rule):
    """Divide by the root of the running mean square."""

    decay: Scalar
    eps: Scalar
    initial_scale: Scalar = 0.0
    eps_in_sqrt: bool = True
    bias_correction: bool = False

    squares = True

    def slots(self) -> Sequence[Slot]:
        return [Slot("nu", signed=False, initial=self.initial_scale)]

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        return {"nu": ema(old["nu"], abs_sq(g), self.decay)}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return self.normalized(g, new["nu"], ctx.t)

    def normalized(self, g: Array, v: Array, t: Array) -> Array:
        v = debias(floored(v), self.decay, t) if self.bias_correction else floored(v)
        return over_root(g, v, self.eps, self.eps_in_sqrt)


class CenteredRMSProp(RMSProp):
    """Divide by the running standard deviation.

    The variance is kept itself, by Welford's recurrence. As the difference nu - mu**2 it would
    cancel to noise, or below zero, when gradients are steady.
    """

    def slots(self) -> Sequence[Slot]:
        # Rounding noise in the mean would count as variance.
        return Slot("mu", min_bits=16), Slot("variance", signed=False, initial=self.initial_scale)

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        d = self.decay
        mu = saturate(ema(old["mu"], g, d))
        # The total weight of the values seen, before and after this one.
        before, after = (weight_of(d, t) if self.bias_correction else 1 for t in (ctx.t - 1, ctx.t))
        past = jnp.asarray(d * before / after, ctx.t.dtype)
        spread = abs_sq(g - mu * (1 / after)) * ((past > 0) / jnp.where(past > 0, past, 1))
        return {"mu": mu, "variance": saturate(ema(old["variance"], spread, d))}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return self.normalized(g, new["variance"], ctx.t)


@factory
def rmsprop(
    learning_rate: Scheduled | None,
    decay: Beta = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Momentum | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """RMSProp: the gradient over the root of its running mean square.

    Args:
        learning_rate: A number, or a schedule of the step count.
        decay: Decay of the running averages.
        eps: Added to the denominator.
        initial_scale: Where the mean square starts.
        eps_in_sqrt: Add `eps` inside the root rather than outside.
        centered: Divide by the standard deviation instead.
        momentum: Decay of a running sum of the steps, or None to keep none.
        nesterov: Look one step ahead with the momentum.
        bias_correction: Correct the averages for their start at zero, as Adam does.

    Example:
        >>> import adamfn
        >>> opt, weight, grad = adamfn.rmsprop(0.1, decay=0.75), 1.0, 4.0
        >>> weight, state = adamfn.step(opt, grad, opt.init(weight), weight)
        >>> print(f"{weight:.3f}")  # 0.1 * 4 / sqrt(0.25 * 16)
        0.800
    """
    kind = CenteredRMSProp if centered else RMSProp
    rules: list[Rule] = [kind(decay, eps, initial_scale, eps_in_sqrt, bias_correction)]
    if momentum is not None:
        rules += [Rate(), Trace(momentum, nesterov), WeightDecay(after_rate=True)]
    return build(rules, learning_rate, **options)


@factory
def scale_by_rms(
    decay: Beta = 0.9,
    eps: NonNegative = 1e-8,
    initial_scale: NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    **options: Unpack[Options],
) -> Optimizer:
    """`rmsprop`'s direction, with no learning rate or sign, for a chain of your own.

    Example:
        >>> import adamfn, optax
        >>> opt = adamfn.chain(adamfn.scale_by_rms(0.75), optax.scale_by_learning_rate(0.1))
        >>> update, state = opt.update(4.0, opt.init(1.0), 1.0)
        >>> print(f"{update:.3f}")
        -0.200
    """
    rule = RMSProp(decay, eps, initial_scale, eps_in_sqrt, bias_correction)
    return build([rule], None, **options)
