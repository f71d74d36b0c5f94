"""The names that a new optimizer is written with."""

from adamfn.rules.arithmetic import abs_sq, debias, ema, floored, norm, saturate, total, weight_of
from adamfn.rules.rule import Context, Rate, Rule, Scalar, Values, WeightDecay
from adamfn.rules.slot import Slot
from adamfn.transform.arguments import Beta, Dtype, Momentum, NonNegative, Positive, Scheduled, Size
from adamfn.transform.optimizer import Optimizer, build
from adamfn.transform.options import Options, factory
from adamfn.trees.paths import LeafInfo

__all__ = [
    "Beta",
    "Context",
    "Dtype",
    "LeafInfo",
    "Momentum",
    "NonNegative",
    "Optimizer",
    "Options",
    "Positive",
    "Rate",
    "Rule",
    "Scalar",
    "Scheduled",
    "Size",
    "Slot",
    "Values",
    "WeightDecay",
    "abs_sq",
    "build",
    "debias",
    "ema",
    "factory",
    "floored",
    "norm",
    "saturate",
    "total",
    "weight_of",
]
