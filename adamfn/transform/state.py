"""Optimizer state: a NamedTuple with just the fields that the optimizer uses."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax

State = Any


@functools.cache
def _state_type(fields: tuple[str, ...]) -> Any:
    namedtuple: Any = collections.namedtuple
    cls = namedtuple("State", fields)
    # pickle cannot find a generated class by name.
    cls.__reduce__ = lambda state: (make_state, (state._asdict(),))
    return cls


def make_state(fields: Mapping[str, Any]) -> State:
    return _state_type(tuple(fields))(**fields)


def has_fields(state: Any, fields: tuple[str, ...]) -> bool:
    return getattr(state, "_fields", None) == fields


def nodes_with(state: Any, field: str) -> list[State]:
    """The NamedTuples that have `field`, inside a chain's or wrapper's state."""

    def has_field(node: Any) -> bool:
        return field in getattr(node, "_fields", ())

    return list(filter(has_field, jax.tree.leaves(state, is_leaf=has_field)))


def find_state(state: Any, fields: tuple[str, ...]) -> State:
    """The one state with these fields, inside a chain's or wrapper's state."""
    nodes = jax.tree.leaves(state, is_leaf=lambda node: has_fields(node, fields))
    found = [node for node in nodes if has_fields(node, fields)]
    if len(found) != 1:
        raise ValueError(f"Expected one state with the fields {fields}, found {len(found)}.")
    return found[0]
