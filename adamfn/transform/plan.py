"""An optimizer's description: its rules and options, as an immutable value."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from adamfn.rules.pipeline import Pipeline
from adamfn.rules.rule import Rule, Scalar
from adamfn.storage.floats import is_half
from adamfn.storage.moments import Store
from adamfn.storage.weights import Rounding
from adamfn.trees.leaves import Aval, identity
from adamfn.trees.masks import Mask
from adamfn.trees.paths import trainable_leaves, unboxed
from adamfn.update import accumulate


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A pipeline for the leaves, and the options that act on the whole tree.

    Attributes:
        rounding: As the user chose it. A bare direction rounds nothing itself, but keeps the
            residuals with which `step` rounds at the end of its chain.
        count_each_leaf: Whether a leaf counts only the steps in which it had a gradient.
    """

    pipeline: Pipeline
    mask: Mask | None
    clip_norm: Scalar | None
    accumulate: int | jax.Array | None
    skip_nonfinite: bool
    shard_state: str | None
    rounding: Rounding
    count_each_leaf: bool

    def __post_init__(self) -> None:
        # Choosing the formats refuses a clash of options now, not at `init`.
        _ = self.trees

    def assign(self, params: Any, count: Any = None) -> tuple[list[Pipeline], list[int]]:
        """The pipelines that a model uses, and which of them each of its leaves takes.

        With a `count`, their schedules are evaluated for the step after it.
        """
        base = self.pipeline if count is None else self.pipeline.at(count)
        n = len(jax.tree.leaves(params))
        changes: list[dict[str, Any]] = [{} for _ in range(n)]
        if self.mask and n:
            for change, decays in zip(
                changes, jax.tree.leaves(self.mask.tree(params)), strict=True
            ):
                change |= {} if decays else {"weight_decay": None, "l2": None}
        routes = any(type(rule).assign is not Rule.assign for rule in base.rules)
        if routes and (leaves := trainable_leaves(params)):
            columns = [rule.assign(list(leaves.values())) for rule in base.rules]
            for i, rules in zip(leaves, zip(*columns, strict=True), strict=True):
                changes[i]["rules"] = rules
        pipelines, numbers, choices = [base], {identity({}): 0}, [0] * n
        for i, change in ((i, change) for i, change in enumerate(changes) if change):
            choices[i] = numbers.setdefault(identity(change), len(numbers))
            if choices[i] == len(pipelines):
                pipelines.append(dataclasses.replace(base, **change))
        return pipelines, choices

    @functools.cached_property
    def counters(self) -> tuple[str, ...]:
        """The state's int32 scalars."""
        skips = ("total_notfinite",) * self.skip_nonfinite
        return ("count", *skips, *("mini_step",) * (self.accumulate is not None))

    @functools.cached_property
    def shared(self) -> dict[str, Scalar]:
        """The state's floating-point scalars, with their first values."""
        return {name: x for rule in self.pipeline.rules for name, x in rule.shared().items()}

    @functools.cached_property
    def trees(self) -> tuple[str, ...]:
        """The state's fields that mirror the parameters."""
        names = list(dict.fromkeys(field for store in self._stores for field in store.fields))
        names += ["steps"] * self.count_each_leaf
        names += ["residual"] * (self.rounding == "compensated")
        if self.accumulate is not None:
            names.append(accumulate.store_for(self.pipeline.moments).field)
        return tuple(names)

    @property
    def fields(self) -> tuple[str, ...]:
        return (*self.counters, *self.shared, *self.trees)

    def structure(self, field: str, params: Any) -> Any:
        """A field's tree structure. A weight's annotations would not fit another shape."""
        return unboxed(params) if field in self._reshaped else params

    def layout(self, pipeline: Pipeline, param: Aval) -> dict[str, Aval]:
        """The arrays that the state holds for one trainable leaf that takes `pipeline`."""
        arrays = pipeline.layout(param)
        if self.count_each_leaf:
            arrays["steps"] = Aval((), np.dtype("int32"))
        if self.rounding == "compensated" and is_half(param.dtype):
            arrays["residual"] = Aval(param.shape, np.dtype("int16"))
        if self.accumulate is not None:
            arrays |= accumulate.store_for(pipeline.moments).layout(param)
        return arrays

    @property
    def _stores(self) -> list[Store]:
        variants = [variant for rule in self.pipeline.rules for variant in rule.variants()]
        return dataclasses.replace(self.pipeline, rules=tuple(variants)).stores

    @functools.cached_property
    def _reshaped(self) -> set[str]:
        return {"steps", *(field for store in self._stores for field in store.reshaped)}

    @property
    def _key(self) -> Any:
        return identity([getattr(self, field.name) for field in dataclasses.fields(self)])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Plan) and self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)
