"""Muon (Jordan et al., 2024), scaled to AdamW's step as in Liu et al., arXiv 2502.16982.

The steps of a matrix's neurons are then levelled, after NorMuon (Li et al., arXiv 2510.05491).
"""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import jax.numpy as jnp
from jax import Array

from adamfn.optimizers.matrix.polar import orthogonalized
from adamfn.optimizers.matrix.routing import checked_routing, from_matrices, to_matrices
from adamfn.optimizers.matrix.rule import MatrixRule
from adamfn.rules.arithmetic import abs_sq, ema
from adamfn.rules.rule import Context, Scalar, Values
from adamfn.rules.slot import Slot
from adamfn.transform.arguments import Beta, NonNegative, Scheduled, Size
from adamfn.transform.optimizer import Optimizer, build
from adamfn.transform.options import BaseOptions, factory
from adamfn.trees.leaves import Shape


class Muon(MatrixRule):
    """Orthogonalized momentum."""

    beta: Scalar
    nesterov: bool
    ns_steps: int
    rms: Scalar
    neuron_beta: Scalar | None

    def slots(self) -> Sequence[Slot]:
        slots = [Slot("mu")]
        if self.neuron_beta is not None:
            slots.append(Slot("neuron_nu", signed=False, shape=self.neurons))
        return slots

    def neurons(self, shape: Shape) -> Shape:
        return tuple(1 if kind == "i" else n for n, kind in zip(shape, self.layout, strict=True))

    def mean(self, x: Array, kinds: str) -> Array:
        return x.mean([i for i, kind in enumerate(self.layout) if kind in kinds], keepdims=True)

    def advance(self, g: Array, old: Values, ctx: Context) -> Values:
        mu = ema(old["mu"], g, self.beta)
        matrices = to_matrices(ema(mu, g, self.beta) if self.nesterov else mu, self.layout)
        # An orthogonal matrix's RMS is one over the root of its longer side.
        step = orthogonalized(matrices, self.ns_steps) * (self.rms * max(matrices.shape[1:]) ** 0.5)
        step = from_matrices(step, g.shape, self.layout)
        if self.neuron_beta is None:
            return {"mu": mu, "step": step}
        power = self.mean(abs_sq(step), "i")
        nu = ema(old["neuron_nu"], power, self.neuron_beta)
        # The floor keeps a dead neuron's rounding errors small. The matrix's norm is kept.
        gain = 1 / (nu + 1e-4 * self.mean(nu, "o") + 1e-12)
        kept = (self.mean(power, "o") + 1e-12) / self.mean((power + 1e-12) * gain, "o")
        return {"mu": mu, "neuron_nu": nu, "step": step * jnp.sqrt(gain * kept)}

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return new["step"]


@factory
def muon(
    learning_rate: Scheduled | None,
    *,
    beta: Beta = 0.95,
    nesterov: bool = True,
    ns_steps: Size = 4,
    consistent_rms: NonNegative = 0.2,
    neuron_beta: Beta | None = 0.95,
    adam_b1: Beta = 0.9,
    adam_b2: Beta = 0.999,
    eps: NonNegative = 1e-8,
    weight_decay: Scheduled | None = 1e-4,
    mask: Any = None,
    routing: Mapping[str, str] | None = None,
    **options: Unpack[BaseOptions],
) -> Optimizer:
    """Orthogonalized momentum for hidden matrices, and `adamw` for every other leaf.

    Args:
        learning_rate: A number or a schedule, for both parts. Start from `adamw`'s.
        beta: Decay of the momentum.
        nesterov: Look one step ahead with the momentum.
        ns_steps: Newton-Schulz iterations.
        consistent_rms: The RMS of a matrix's step, before the rate.
        neuron_beta: Decay of each neuron's mean squared step, which levels them. None keeps the
            step orthogonal.
        adam_b1: `adamw`'s `b1`, as are `adam_b2` and `eps`.
        routing: Overrides which leaves are hidden matrices. It maps a regular expression for
            paths to "adamw", "matrix", or a letter for each axis: "s" for a stack, "i" for an
            input, "o" for an output. `describe` shows the result.
    """
    if not ns_steps:
        raise ValueError("ns_steps must be at least 1, got 0.")
    adam = adam_b1, adam_b2, eps, checked_routing(routing), "io"
    rule = Muon(*adam, beta, nesterov, ns_steps, consistent_rms, neuron_beta)
    return build([rule], learning_rate, weight_decay=weight_decay, mask=mask, **options)
