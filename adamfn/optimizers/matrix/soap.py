"""SOAP (Vyas et al., arXiv 2409.11321)."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array, lax

from adamfn.optimizers.matrix.polar import adjoint
from adamfn.optimizers.matrix.routing import (
    checked_routing,
    from_matrices,
    stacked_shape,
    to_matrices,
)
from adamfn.optimizers.matrix.rule import MatrixRule
from adamfn.rules.arithmetic import abs_sq, ema, floored, squarable
from adamfn.rules.rule import Context, Scalar, Values
from adamfn.rules.slot import Slot
from adamfn.transform.arguments import Beta, Count, NonNegative, Scheduled, Size
from adamfn.transform.optimizer import Optimizer, build
from adamfn.transform.options import BaseOptions, factory
from adamfn.trees.leaves import Shape

SIDES = {"left": 1, "right": 2}


class SOAP(MatrixRule):
    """Adam in the eigenbases of Shampoo's two factors. Both moments are kept in those bases."""

    shampoo_beta: Scalar
    frequency: Any
    max_side: int

    hidden_only = False

    def slots(self) -> Sequence[Slot]:
        slots = list(self.adam.slots())
        for side, axis in SIDES.items():
            shape = functools.partial(self.square, axis)
            identity = functools.partial(self.identity, axis)
            slots += [Slot(side, shape=shape), Slot(f"{side}_basis", initial=identity, shape=shape)]
        return slots

    def square(self, axis: int, shape: Shape) -> Shape | None:
        stacked = stacked_shape(shape, self.layout)
        return (stacked[0], *[stacked[axis]] * 2) if stacked[axis] <= self.max_side else None

    def identity(self, axis: int, weight: Array) -> Array:
        stacked = stacked_shape(weight.shape, self.layout)
        return jnp.tile(jnp.eye(stacked[axis], dtype=weight.dtype), (stacked[0], 1, 1))

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        shape, g = g.shape, to_matrices(g, self.layout)
        moments = {name: to_matrices(old[name], self.layout) for name in ("mu", "nu")}
        bases = {side: old[f"{side}_basis"] for side in SIDES if side in old}
        # The bases start as identities, so at first they are refreshed at every step.
        due = (ctx.t > 1) & ((ctx.t <= self.frequency) | ((ctx.t - 1) % self.frequency == 0))
        bases, moments = lax.cond(due, _refreshed, lambda *x: x[:2], bases, moments, dict(old))

        rotated = squarable(_rotated(g, bases))
        moments = dict(self.adam.advance(rotated, moments, ctx))
        step = self.adam.direction(rotated, {}, moments, ctx)
        moments["step"] = _rotated(step, {side: adjoint(q) for side, q in bases.items()})

        new = {name: from_matrices(x, shape, self.layout) for name, x in moments.items()}
        # As means over the other side, the products cannot overflow.
        g = g / math.sqrt(max(g.shape[1:]))
        for side, basis in bases.items():
            outer = g @ adjoint(g) if side == "left" else adjoint(g) @ g
            new |= {side: ema(old[side], outer, self.shampoo_beta), f"{side}_basis": basis}
        return new

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return new["step"]


def _rotated(x: Array, bases: Values) -> Array:
    x = adjoint(bases["left"]) @ x if "left" in bases else x
    return x @ bases["right"] if "right" in bases else x


def _refreshed(bases: Values, moments: Values, factors: Values) -> tuple[Values, Values]:
    """One power iteration on each factor, and the moments carried over to the new bases."""
    fresh = {}
    for side, basis in bases.items():
        peak = lax.stop_gradient(jnp.max(jnp.abs(factors[side]), axis=(1, 2), keepdims=True))
        # The ridge leaves a basis as it is where a factor has no rank.
        fresh[side], _ = jnp.linalg.qr(factors[side] / floored(peak) @ basis + 1e-6 * basis)
    turns = {side: adjoint(bases[side]) @ fresh[side] for side in bases}
    # The variance of a sum of uncorrelated terms: each is weighted by its squared share.
    shares = {side: abs_sq(turn) for side, turn in turns.items()}
    mu, nu = _rotated(moments["mu"], turns), _rotated(moments["nu"], shares)
    return fresh, {"mu": squarable(mu), "nu": nu}


@factory
def soap(
    learning_rate: Scheduled | None,
    b1: Beta = 0.95,
    b2: Beta = 0.95,
    eps: NonNegative = 1e-8,
    *,
    shampoo_beta: Beta | None = None,
    precondition_frequency: Count = 10,
    max_precond_dim: Size = 2048,
    weight_decay: Scheduled | None = 1e-4,
    mask: Any = None,
    routing: Mapping[str, str] | None = None,
    **options: Unpack[BaseOptions],
) -> Optimizer:
    """`adamw`, run for each matrix in the basis that decorrelates its gradient.

    Args:
        shampoo_beta: Decay of the factors that give the bases; by default `b2`.
        precondition_frequency: Steps between refreshes of the bases.
        max_precond_dim: A longer side is not rotated. A side of n costs 8 n**2 bytes.
        routing: As for `muon`, but here embeddings and heads are matrices by default.
    """
    beta = b2 if shampoo_beta is None else shampoo_beta
    routes = checked_routing(routing)
    rule = SOAP(b1, b2, eps, routes, "io", beta, precondition_frequency, max_precond_dim)
    return build([rule], learning_rate, weight_decay=weight_decay, mask=mask, **options)
