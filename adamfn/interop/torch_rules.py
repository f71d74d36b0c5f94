"""Where torch.optim's equations differ from optax's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from adamfn.optimizers.adam import Adam
from adamfn.optimizers.amsgrad import AMSGrad
from adamfn.optimizers.radam import RAdam
from adamfn.optimizers.sgd import Trace
from adamfn.rules.arithmetic import floored
from adamfn.rules.pipeline import value_at
from adamfn.rules.rule import Context, Scalar, Values


class DampedTrace(Trace):
    """Every gradient but the first is damped."""

    dampening: Scalar = 0.0

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        return super().advance(jnp.where(ctx.t > 1, 1 - self.dampening, 1) * g, old, ctx)


class TorchAMSGrad(AMSGrad):
    """The bias correction comes after the maximum."""

    def denominator(self, nu: Array, t: Array) -> Array:
        return Adam.denominator(self, nu, t)


class TorchRAdam(RAdam):
    """eps is added before the bias correction."""

    def denominator(self, nu: Array, t: Array) -> Array:
        return (jnp.sqrt(floored(nu)) + self.eps) / jnp.sqrt(1 - self.b2**t)


class ScheduledNAdam(Adam):
    """Dozat's NAdam, whose momentum rises from half of b1 toward b1."""

    momentum_decay: Scalar = 0.004

    def momentum(self, t: Array) -> Array:
        return self.b1 * (1 - 0.5 * 0.96 ** (t * self.momentum_decay))

    def shared(self) -> Mapping[str, Scalar]:
        return {"mu_product": 1.0}

    def conclude(self, sums: Values, ctx: Context) -> Values:
        return {"mu_product": ctx.shared["mu_product"] * self.momentum(ctx.t)}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        now, then = self.momentum(ctx.t), self.momentum(ctx.t + 1)
        product = ctx.shared["mu_product"] * now
        blend = then / (1 - product * then) * new["mu"] + (1 - now) / (1 - product) * g
        return blend / self.denominator(new["nu"], ctx.t)


@dataclasses.dataclass(frozen=True)
class InverseTime:
    """Adagrad's `lr_decay`, as a schedule that compares by value."""

    rate: Any
    decay: Scalar

    def __call__(self, count: Array) -> Array:
        return value_at(self.rate, count) / (1 + count.astype(float) * self.decay)
