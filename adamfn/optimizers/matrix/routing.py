"""Reading a model's leaves as matrices, by the conventions of Flax and Equinox.

A layout has one letter for each axis of a leaf: "s" if it stacks independent matrices, "i" for
an input and "o" for an output. A Flax convolution is "iiio"; a stack of Equinox layers, "soi".
"""

import collections
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from adamfn.trees.leaves import Shape
from adamfn.trees.paths import LeafInfo

Routing = tuple[tuple[re.Pattern[str], str], ...]

_VECTOR = re.compile(r"bias|^b$|scale|gain|gamma|beta|norm|(^|_)ln(_|\d|$)")
_EMBEDDING = re.compile(r"emb|(^|_)(wte|wpe|pos|positions?|positional|cls|tokens?|table)(_|\d|$)")
_HEAD = re.compile(r"(^|_)(head|logits|classifier|readout)(_|\d|$)")
_PROJECTION = re.compile(r"(^|_)(query|key|value|[qkv])(_|$)")
_ATTENTION = re.compile(r"att(ention|n)|mha")
_GENERIC = ("kernel", "weight", "w")


def checked_routing(routing: Any) -> Routing:
    if not isinstance(routing, Mapping | None):
        raise TypeError(f"routing must be a dict from patterns to routes, got {routing!r}.")
    for route in (routing or {}).values():
        is_layout = isinstance(route, str) and {"i", "o"} <= set(route) <= {"s", "i", "o"}
        if not is_layout and route not in ("adamw", "matrix"):
            raise ValueError(
                f"A route must be 'adamw', 'matrix', or a letter for each axis as in 'sio' "
                f"(stack, input, output), got {route!r}."
            )
    return tuple((re.compile(pattern), route) for pattern, route in (routing or {}).items())


def layouts(leaves: Sequence[LeafInfo], routing: Routing, hidden_only: bool) -> list[str | None]:
    """The layout of each matrix, and None for every other leaf.

    `hidden_only` leaves out embeddings and the output head.
    """
    for pattern, _ in routing:
        if not any(pattern.search(leaf.path) for leaf in leaves):
            raise ValueError(f"The routing pattern {pattern.pattern!r} matches no leaf's path.")
    shapes = {leaf.path: leaf.shape for leaf in leaves}
    found = {leaf: _layout(leaf, shapes) for leaf in leaves}
    matrices = {x: y for x, y in found.items() if y and not _named(_VECTOR, x)}
    if hidden_only:
        matrices = {x: y for x, y in matrices.items() if not _named(_EMBEDDING, x)}
        for head in [leaf for leaf in matrices if _named(_HEAD, leaf)] or _unnamed_head(matrices):
            del matrices[head]

    def route(leaf: LeafInfo) -> str | None:
        chosen = next((route for pattern, route in routing if pattern.search(leaf.path)), None)
        if chosen is None:
            return matrices.get(leaf)
        if chosen in ("adamw", "matrix") or len(leaf.shape) < 2:
            return found[leaf] if chosen == "matrix" else None
        if len(chosen) != len(leaf.shape):
            raise ValueError(f"At {leaf.path}: the route {chosen!r} does not fit {leaf.shape}.")
        return chosen

    return [route(leaf) for leaf in leaves]


def _parts(leaf: LeafInfo) -> list[str]:
    return leaf.path.lower().split("/")


def _name(leaf: LeafInfo) -> str:
    """The most specific name: the layer's, if the leaf is just its kernel."""
    parts = _parts(leaf)
    return parts[-2] if parts[-1] in _GENERIC and len(parts) > 1 else parts[-1]


def _named(pattern: re.Pattern[str], leaf: LeafInfo) -> bool:
    # A Module's class says what its `weight` is. A whole model's class says nothing.
    owner = leaf.owner.lower() if _parts(leaf)[-1] in _GENERIC else ""
    return bool(pattern.search(_name(leaf)) or pattern.search(owner))


def _layout(leaf: LeafInfo, shapes: Mapping[str, Shape]) -> str | None:
    shape, rank = leaf.shape, len(leaf.shape)
    if rank < 2 or 0 in shape:
        return None
    *parents, last = leaf.path.split("/")
    bias = shapes.get("/".join([*parents, "bias"])) if last in _GENERIC else None
    is_conv = "conv" in f"{_name(leaf)} {leaf.owner}".lower()
    outputs_first = last == "weight"
    stack, outputs = rank - 2, 1
    if bias is not None and outputs_first:
        # A convolution's bias has an axis of 1 for each of its window's.
        stack = len(bias) - 1 - len(list(itertools.takewhile(lambda n: n == 1, bias[:0:-1])))
    elif bias is not None and (fits := _stack_depths(shape, bias)):
        stack = fits[0] if _ATTENTION.search(leaf.path.lower()) else fits[-1]
        outputs = len(bias) - stack
    elif is_conv or (rank == 4 and shape[0] == shape[1] <= 11):
        stack = max(0, rank - 4)
    elif rank > 2 and not outputs_first and _ATTENTION.search(leaf.path.lower()):
        prefix = "".join(f"{parent}/" for parent in parents[:-1])
        peers = [x for path, x in shapes.items() if path.startswith(prefix)]
        stack = int(all(x[:1] == shape[:1] for x in peers))
        outputs = rank - stack - 1 if _named(_PROJECTION, leaf) else 1
    inputs = rank - stack - outputs
    if inputs < 1 or stack < 0:
        return None
    return "s" * stack + ("o" + "i" * inputs if outputs_first else "i" * inputs + "o" * outputs)


def _stack_depths(kernel: Shape, bias: Shape) -> list[int]:
    """A Flax kernel's axes are stack, inputs, outputs; its bias's are stack, outputs."""
    return [n for n in range(len(bias)) if kernel[:n] + kernel[n - len(bias) :] == bias]


def _unnamed_head(matrices: Mapping[LeafInfo, str]) -> list[LeafInfo]:
    """Among the outermost layers that do not repeat, the last, or one that feeds no other."""
    repeats = collections.Counter((_name(leaf), leaf.shape) for leaf in matrices)
    depth = min((len(_parts(leaf)) for leaf in matrices), default=0)
    widths = collections.Counter(matrix_shape(x.shape, layout)[2] for x, layout in matrices.items())

    def rank(leaf: LeafInfo) -> Any:
        _, outputs, inputs = matrix_shape(leaf.shape, matrices[leaf])
        feeds = widths[outputs] > (inputs == outputs)
        numbers = [int(x) for x in re.findall(r"\d+", leaf.path)]
        return len(leaf.shape) == 2, not feeds, numbers

    candidates = [
        leaf
        for leaf, layout in matrices.items()
        if len(_parts(leaf)) == depth and "s" not in layout
        if repeats[_name(leaf), leaf.shape] == 1 and not _ATTENTION.search(leaf.path.lower())
    ]
    return sorted(candidates, key=rank)[-1:] if len(matrices) > 1 else []


def matrix_shape(shape: Shape, layout: str) -> tuple[int, int, int]:
    """How many matrices a leaf holds, and their outputs and inputs."""
    stack, outputs, inputs = (
        math.prod(n for n, letter in zip(shape, layout, strict=True) if letter == kind)
        for kind in "soi"
    )
    return stack, outputs, inputs


def _order(layout: str) -> tuple[list[int], bool]:
    """The axes, grouped with the least movement, and whether outputs then come first."""
    outputs_first = layout.index("o") < layout.index("i")
    kinds = "soi" if outputs_first else "sio"
    return sorted(range(len(layout)), key=lambda axis: kinds.index(layout[axis])), outputs_first


def stacked_shape(shape: Shape, layout: str) -> tuple[int, int, int]:
    stack, outputs, inputs = matrix_shape(shape, layout)
    return (stack, outputs, inputs) if _order(layout)[1] else (stack, inputs, outputs)


def to_matrices(x: Array, layout: str) -> Array:
    """A leaf as an array of shape (stack, rows, columns)."""
    return x.transpose(_order(layout)[0]).reshape(stacked_shape(x.shape, layout))


def from_matrices(matrices: Array, shape: Shape, layout: str) -> Array:
    axes = _order(layout)[0]
    return jnp.transpose(matrices.reshape([shape[i] for i in axes]), np.argsort(axes).tolist())
