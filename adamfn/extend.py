"""The names that a new optimizer is written with."""

from adamfn.rules.arithmetic import (
    abs_sq,
    debias,
    ema,
    floored,
    norm,
    saturate,
    squarable,
    total,
    weight_of,
)
from adamfn.rules.pipeline import value_at
from adamfn.rules.rule import Context, Rate, Rule, Scalar, Values, WeightDecay
from adamfn.rules.slot import Slot
from adamfn.transform.arguments import (
    Beta,
    Betas,
    Count,
    Dtype,
    Momentum,
    NonNegative,
    Positive,
    Range,
    Scheduled,
    ScheduledBeta,
    Size,
)
from adamfn.transform.optimizer import Optimizer, build
from adamfn.transform.options import (
    BaseOptions,
    MaskOptions,
    Options,
    factory,
    own_option,
    with_defaults,
)
from adamfn.trees.leaves import Shape
from adamfn.trees.masks import Mask
from adamfn.trees.paths import LeafInfo

__all__ = [
    "BaseOptions",
    "Beta",
    "Betas",
    "Context",
    "Count",
    "Dtype",
    "LeafInfo",
    "Mask",
    "MaskOptions",
    "Momentum",
    "NonNegative",
    "Optimizer",
    "Options",
    "Positive",
    "Range",
    "Rate",
    "Rule",
    "Scalar",
    "Scheduled",
    "ScheduledBeta",
    "Shape",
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
    "own_option",
    "saturate",
    "squarable",
    "total",
    "value_at",
    "weight_of",
    "with_defaults",
]
