"""Weight rounding on its own, for the end of a chain."""

from jax import Array

from adamfn.rules.rule import Context, Rate, Values
from adamfn.storage.weights import Rounding
from adamfn.transform.arguments import checked
from adamfn.transform.optimizer import Optimizer, build


class Compensate(Rate):
    """The incoming updates are already steps."""

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return g


def compensate(rounding: Rounding = "compensated") -> Optimizer:
    """The last link of a chain over bfloat16 or float16 weights: keeps updates too small for them.

    Args:
        rounding: "compensated" (2 more bytes a weight) or "stochastic" (none).
    """
    return build([Compensate()], 1.0, rounding=checked("rounding", rounding, Rounding))
