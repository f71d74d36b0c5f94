"""Questions about an optimizer: its current rate, and what it does to each leaf."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from adamfn.rules.pipeline import Pipeline, value_at
from adamfn.rules.rule import Rate, WeightDecay
from adamfn.storage.floats import is_half
from adamfn.transform.optimizer import Update
from adamfn.transform.plan import Plan
from adamfn.transform.state import own_states
from adamfn.trees.leaves import aval
from adamfn.trees.paths import leaf_names, without_boxes


def _plan_of(opt: Any, caller: str) -> Plan:
    if not isinstance(getattr(opt, "update", None), Update):
        raise TypeError(
            f"{caller} takes an optimizer made by adamfn, not a chain or wrapper around one."
        )
    return opt.update.plan


def learning_rate(opt: Any, state: Any) -> jax.Array:
    """The rate that `opt`'s next step will use. `state` may be that of a chain around `opt`."""
    plan = _plan_of(opt, "learning_rate")
    if plan.pipeline.rate is None:
        raise ValueError("This transform has no learning rate.")
    found = [node for node in own_states(state) if node._fields == plan.fields]
    if len(found) != 1:
        raise ValueError(f"Expected one state with the fields {plan.fields}, found {len(found)}.")
    return jnp.asarray(value_at(plan.pipeline.rate, without_boxes(found[0].count)))


class Row(NamedTuple):
    """One leaf in `describe`'s table. `bytes` counts its state."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    rule: str
    decay: str
    state: str
    bytes: int


class Table(str):
    """A table as text, with its data in `rows`."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def describe(opt: Any, params: Any) -> Table:
    """A table of each leaf's rule, decay, state format and bytes.

    It allocates nothing, and `params` may be the result of `jax.eval_shape`.
    """
    plan = _plan_of(opt, "describe")
    leaves, structure = jax.tree.flatten(params)
    pipelines, choices = plan.assign(params)
    entries = zip((pipelines[i] for i in choices), leaf_names(structure), leaves, strict=True)
    rows = [row for entry in entries if (row := _row(plan, *entry))]
    cells = [Row._fields, *([*map(str, row[:-1]), f"{row.bytes:,}"] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join([*map(str.ljust, x[:-1], widths), x[-1].rjust(widths[-1])]) for x in cells]
    size = sum(math.prod(row.shape) for row in rows if row.rule != "frozen")
    total = sum(row.bytes for row in rows)
    lines.append(f"{size:,} parameters, {total:,} bytes of state ({total / max(size, 1):.2f} each)")
    table = Table("\n".join(lines))
    table.rows = rows
    return table


def _row(plan: Plan, pipeline: Pipeline, path: str, leaf: Any) -> Row | None:
    param = aval(leaf)
    if param is None:
        return None
    if not param.trainable:
        return Row(path, param.shape, str(param.dtype), "frozen", "-", "-", 0)
    rules = [r for r in pipeline.rules if not isinstance(r, Rate | WeightDecay)]
    rule = "+".join(r.label() for r in rules) or "SGD"
    decay = [
        f"{name}={'schedule' if callable(x) else x}"
        for name in ("weight_decay", "l2")
        if (x := getattr(pipeline, name)) is not None
    ]
    layout = plan.layout(pipeline, param)
    state = [f"{name}:{array.dtype}" for name, array in layout.items()]
    state += ["stochastic"] * (plan.pipeline.rounding == "stochastic" and is_half(param.dtype))
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in layout.values())
    listed = (" ".join(words) or "-" for words in (decay, state))
    return Row(path, param.shape, str(param.dtype), rule, next(listed), next(listed), size)
