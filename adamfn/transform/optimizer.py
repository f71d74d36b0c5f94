"""Optimizers as values, and the functions that build and run them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import optax

from adamfn.rules.pipeline import Pipeline
from adamfn.rules.rule import Rate, Rule, Scalar, Schedule, WeightDecay
from adamfn.transform import unpack
from adamfn.transform.init import init
from adamfn.transform.options import DEFAULTS, is_zero
from adamfn.transform.plan import Plan
from adamfn.transform.state import State
from adamfn.trees.masks import Mask

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs
Params = TypeVar("Params")
S = TypeVar("S")


# Closures would make equal optimizers unequal and unpicklable.
@dataclasses.dataclass(frozen=True)
class Init:
    plan: Plan

    def __call__(self, params: Any) -> State:
        return init(self.plan, params)


@dataclasses.dataclass(frozen=True)
class Update:
    plan: Plan

    def __call__(
        self, updates: Any, state: State, params: Any = None, **extra_args: Any
    ) -> tuple[Any, State]:
        return unpack.run(self.plan, updates, state, params, apply=False)


def build(
    rules: Sequence[Rule],
    learning_rate: Scalar | Schedule | None,
    maximize: bool = False,
    **options: Any,
) -> Optimizer:
    """An optimizer that passes each leaf's gradient through `rules`.

    `WeightDecay` and `Rate` are appended, unless `rules` places a `Rate` itself. Without a
    learning rate the result is a bare direction: nothing is negated, or rounded into weights.
    """
    options = DEFAULTS | options
    if learning_rate is None and options["rounding"] != DEFAULTS["rounding"]:
        raise ValueError(
            "Without a learning rate there is no weight to round. End the chain with "
            f"adamfn.compensate(rounding={options['rounding']!r}) instead."
        )
    if not any(isinstance(rule, Rate) for rule in rules):
        rules = (*rules, WeightDecay(), Rate())
    rounding = None if learning_rate is None else options["rounding"]
    decay, l2 = (None if is_zero(options[k]) else options[k] for k in ("weight_decay", "l2"))
    pipeline = Pipeline(
        tuple(rules), learning_rate, decay, l2, options["moments"], rounding, maximize
    )
    mask = None if options["mask"] is None else Mask.of(options["mask"])
    whole_tree = ("clip_norm", "accumulate", "skip_nonfinite", "shard_state")
    return _optimizer(Plan(pipeline, mask, **{name: options[name] for name in whole_tree}))


def _optimizer(plan: Plan) -> Optimizer:
    return Optimizer(Init(plan), Update(plan))


def without_rate(opt: Any) -> tuple[Any, float | None]:
    """An optimizer that is the same at every constant rate, and the rate. Saves compilations."""
    if isinstance(opt.update, Update) and isinstance(opt.update.plan.pipeline.rate, float):
        return with_rate(opt, 0.0), opt.update.plan.pipeline.rate
    return opt, None


def with_rate(opt: Any, rate: Scalar | None) -> Any:
    if rate is None:
        return opt
    plan = opt.update.plan
    return _optimizer(
        dataclasses.replace(plan, pipeline=dataclasses.replace(plan.pipeline, rate=rate))
    )


def plan_of(opt: Any, caller: str) -> Plan:
    if not isinstance(getattr(opt, "update", None), Update):
        raise TypeError(
            f"{caller} takes an optimizer made by adamfn, not a chain or wrapper around one."
        )
    return opt.update.plan


def step(opt: Any, grads: Any, state: S, params: Params, **extra_args: Any) -> tuple[Params, S]:
    """Update and apply in one call: returns `(params, state)`.

    The result is that of `opt.update` followed by `optax.apply_updates`, for any optax transform.
    For adamfn's own optimizers this is the fastest path.
    """
    if params is None:
        raise ValueError("step needs params: call step(opt, grads, state, params).")
    if isinstance(opt.update, Update):
        return unpack.run(opt.update.plan, grads, state, params, apply=True)
    if isinstance(opt, optax.GradientTransformation):
        opt = optax.with_extra_args_support(opt)
    updates, state = opt.update(grads, state, params, **extra_args)
    return optax.apply_updates(params, updates), state
