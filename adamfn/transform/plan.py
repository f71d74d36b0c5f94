"""An optimizer's description: its rules and options, as an immutable value."""

import dataclasses
import functools
import re
from typing import Any

import jax
import numpy as np

from adamfn.rules.pipeline import Pipeline
from adamfn.rules.rule import Rule, Scalar
from adamfn.storage.floats import is_half, widened
from adamfn.storage.moments import Store
from adamfn.trees.leaves import Aval, identity
from adamfn.trees.masks import Mask
from adamfn.trees.paths import unboxed
from adamfn.update import accumulate
from adamfn.update.metrics import FIGURES


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Group:
    """The leaves whose paths have `pattern`.

    Attributes:
        own: The plan whose pipeline and mask they take, if not the optimizer's.
        scale: What multiplies their rate: a number, or a tuple of one for each layer.
    """

    pattern: re.Pattern[str]
    frozen: bool = False
    own: "Plan | None" = None
    scale: Any = None


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A pipeline for the leaves, and the options that act on the whole tree."""

    pipeline: Pipeline
    mask: Mask | None
    groups: tuple[Group, ...]
    clip_norm: Scalar | None
    skip_nonfinite: bool
    accumulate: int | jax.Array | None
    weighted: bool
    ema: Scalar | None
    metrics: bool
    shard_state: str | None

    def __post_init__(self) -> None:
        is_bare = self.pipeline.rate is None
        if self.weighted and self.accumulate is None:
            raise ValueError("weighted=True weighs the gradients of a window: pass accumulate too.")
        if self.ema is not None and "eval_offset" in self.trees:
            raise ValueError("A schedule-free optimizer keeps its own average, so leave ema out.")
        for group in self.groups:
            if (group.own and (group.own.pipeline.rate is None) != is_bare) or (
                is_bare and group.scale is not None
            ):
                raise ValueError(
                    f"The group {group.pattern.pattern!r} and its optimizer must both have a "
                    "learning rate, or neither."
                )
        # These refuse what clashes now, and not at `init`.
        _ = self.trees, self.shared

    def group_of(self, path: str) -> Group | None:
        return next((group for group in self.groups if group.pattern.search(path)), None)

    def plan_of(self, path: str) -> "Plan | None":
        """The plan whose pipeline a leaf takes, or None if it is frozen."""
        group = self.group_of(path)
        return self if group is None else None if group.frozen else group.own or self

    @property
    def pipelines(self) -> list[Pipeline]:
        """Its own and its groups', before masks, routing and scales."""
        return [self.pipeline, *(group.own.pipeline for group in self.groups if group.own)]

    @functools.cached_property
    def counters(self) -> tuple[str, ...]:
        """The state's int32 scalars."""
        skips = ("total_notfinite",) * self.skip_nonfinite
        return ("count", *skips, *("mini_step",) * (self.accumulate is not None))

    @functools.cached_property
    def shared(self) -> dict[str, Scalar]:
        """The scalars that rules keep for the whole tree, with their first values."""
        owners: dict[str, Rule] = {}
        for rule in (rule for pipeline in self.pipelines for rule in pipeline.rules):
            for name in rule.shared():
                if identity(owners.setdefault(name, rule)) != identity(rule):
                    raise ValueError(
                        f"{rule.label()} keeps one {name} for all weights, so groups cannot "
                        "differ in its hyperparameters. They can set lr_scale and weight_decay."
                    )
        return {name: rule.shared()[name] for name, rule in owners.items()}

    @functools.cached_property
    def figures(self) -> tuple[str, ...]:
        """The floating-point scalars that options keep. All start at zero."""
        names = ("window_weight",) * self.weighted + ("average_weight",) * (self.ema is not None)
        return names + FIGURES * self.metrics

    @functools.cached_property
    def trees(self) -> tuple[str, ...]:
        """The state's fields that mirror the parameters."""
        names = [field for store in self._stores for field in store.fields]
        names += ["steps" for x in self.pipelines if x.count_each_leaf]
        names += ["residual" for x in self.pipelines if x.rounding == "compensated"]
        if self.accumulate is not None:
            names += [accumulate.store_for(x.moments).field for x in self.pipelines]
        return tuple(dict.fromkeys(names + ["average"] * (self.ema is not None)))

    @functools.cached_property
    def fields(self) -> tuple[str, ...]:
        return (*self.counters, *self.shared, *self.figures, *self.trees)

    def owns(self, state: Any) -> bool:
        """Whether `state` has this plan's fields. `carry_over` may have added step counts."""
        return getattr(state, "_fields", None) in (self.fields, (*self.fields, "steps"))

    def structure(self, field: str, params: Any) -> Any:
        """A field's tree structure. A weight's annotations would not fit another shape."""
        return unboxed(params) if field in self._reshaped else params

    def layout(self, pipeline: Pipeline, param: Aval) -> dict[str, Aval]:
        """The arrays that the state holds for one trainable leaf that takes `pipeline`."""
        arrays = pipeline.layout(param)
        if pipeline.count_each_leaf:
            arrays["steps"] = Aval((), np.dtype("int32"))
        if pipeline.rounding == "compensated" and is_half(param.dtype):
            arrays["residual"] = Aval(param.shape, np.dtype("int16"))
        if self.accumulate is not None:
            arrays |= accumulate.store_for(pipeline.moments).layout(param)
        if self.ema is not None:
            arrays["average"] = Aval(param.shape, widened(param.dtype))
        return arrays

    @property
    def _stores(self) -> list[Store]:
        def every_store(pipeline: Pipeline) -> list[Store]:
            variants = [variant for rule in pipeline.rules for variant in rule.variants()]
            return dataclasses.replace(pipeline, rules=tuple(variants)).stores

        return [store for pipeline in self.pipelines for store in every_store(pipeline)]

    @functools.cached_property
    def _reshaped(self) -> set[str]:
        return {"steps", *(field for store in self._stores for field in store.reshaped)}

    def __getstate__(self) -> dict[str, Any]:
        # What is cached may not pickle, or hold in another process.
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _key(self) -> Any:
        return identity(self.__getstate__())

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Plan) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)
