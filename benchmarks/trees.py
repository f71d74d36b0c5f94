"""Parameter trees with the shapes of real models."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shapes = dict[str, tuple[int, ...]]


def mlp() -> Shapes:
    sizes = [64, 128, 128, 10]
    weights = {f"{i}/kernel": (sizes[i], sizes[i + 1]) for i in range(3)}
    return weights | {f"{i}/bias": (sizes[i + 1],) for i in range(3)}


def transformer(width: int = 512, layers: int = 8, vocabulary: int = 8192) -> Shapes:
    shapes: Shapes = {"embedding": (vocabulary, width), "position": (1024, width)}
    dense = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    for i in range(layers):
        for name, (rows, columns) in dense.items():
            shapes[f"{i}/{name}/kernel"] = (rows * width, columns * width)
            shapes[f"{i}/{name}/bias"] = (columns * width,)
        shapes |= {f"{i}/norm{j}/scale": (width,) for j in range(2)}
    return shapes


def llama(width: int = 2048, hidden: int = 5376, layers: int = 4, words: int = 26_624) -> Shapes:
    shapes: Shapes = {"embedding": (words, width), "norm": (width,), "head": (width, words)}
    dense = dict.fromkeys(["query", "key", "value", "out"], (width, width))
    dense |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    for i in range(layers):
        shapes |= {f"{i}/{name}/kernel": shape for name, shape in dense.items()}
        shapes |= {f"{i}/norm{j}/scale": (width,) for j in range(2)}
    return shapes


def resnet() -> Shapes:
    """ResNet-50."""
    kernels: Shapes = {"stem": (7, 7, 3, 64)}
    channels = 64
    for stage, blocks in enumerate([3, 4, 6, 3]):
        width = 64 << stage
        kernels[f"{stage}/shortcut"] = (1, 1, channels, 4 * width)
        for block in range(blocks):
            kernels[f"{stage}/{block}/a"] = (1, 1, channels, width)
            kernels[f"{stage}/{block}/b"] = (3, 3, width, width)
            kernels[f"{stage}/{block}/c"] = (1, 1, width, 4 * width)
            channels = 4 * width
    norms = {f"{k}/{part}": v[-1:] for k, v in kernels.items() for part in ("scale", "bias")}
    return kernels | norms | {"head/kernel": (channels, 1000), "head/bias": (1000,)}


def odd() -> Shapes:
    """Prime sizes, a long vector, a convolution and stacked layers."""
    shapes: Shapes = {"table": (50_021, 193), "vector": (3_000_017,), "conv": (5, 5, 251, 509)}
    return shapes | {"stack": (11, 383, 1531), "narrow": (700_001, 3), "biases": (11, 1531)}


def leaves(count: int) -> Shapes:
    return {f"{i}": [(32, 32), (32,), (16, 64), (64,)][i % 4] for i in range(count)}


TREES: dict[str, Callable[[], Shapes]] = {
    "mlp": mlp,
    "transformer": transformer,
    "resnet": resnet,
    "matrix": lambda: {"kernel": (8192, 4096)},
    "odd": odd,
    "leaves": lambda: leaves(1000),
}
# These take long, so they run only when they are named.
LARGE_TREES: dict[str, Callable[[], Shapes]] = {
    "leaves-5000": lambda: leaves(5000),
    "transformer-300m": lambda: transformer(1024, 22, 24_576),
}


def size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


@functools.lru_cache(maxsize=32)
def _normal(shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def random_tree(shapes: Shapes, scale: float, dtype: Any = jnp.float32) -> dict[str, jax.Array]:
    return {name: (_normal(shape) * scale).astype(dtype) for name, shape in shapes.items()}
