"""GPT-2's architecture in plain JAX, for the examples that train on text."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

DENSE = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}


def init(key: Array, vocabulary: int, context: int, width: int = 96, layers: int = 2) -> Any:
    keys = iter(jax.random.split(key, 3 + len(DENSE) * layers))

    def matrix(rows: int, columns: int) -> Array:
        return 0.02 * jax.random.normal(next(keys), (rows, columns))

    def gains() -> dict[str, Array]:
        return {"scale": jnp.ones(width), "bias": jnp.zeros(width)}

    def block() -> dict[str, Any]:
        return {"norm1": gains(), "norm2": gains()} | {
            name: {"kernel": matrix(i * width, o * width), "bias": jnp.zeros(o * width)}
            for name, (i, o) in DENSE.items()
        }

    return {
        "embedding": matrix(vocabulary, width),
        "position": matrix(context, width),
        "blocks": [block() for _ in range(layers)],
        "norm": gains(),
        "head": matrix(width, vocabulary),
    }


def norm(layer: Any, x: Array) -> Array:
    return jax.nn.standardize(x, epsilon=1e-5) * layer["scale"] + layer["bias"]


def _dense(layer: Any, x: Array) -> Array:
    return x @ layer["kernel"] + layer["bias"]


def first(params: Any, tokens: Array) -> Array:
    inputs = tokens[:, :-1]
    return params["embedding"][inputs].astype(jnp.float32) + params["position"][: inputs.shape[1]]


def layer(block: Any, x: Array, heads: int = 4) -> Array:
    shape, x = x.shape, x.reshape(-1, x.shape[-1])
    qkv = _dense(block["qkv"], norm(block["norm1"], x)).reshape(*shape[:2], 3, heads, -1)
    mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=True)
    x += _dense(block["out"], mixed.reshape(x.shape))
    x += _dense(block["down"], jax.nn.gelu(_dense(block["up"], norm(block["norm2"], x))))
    return x.reshape(shape)


def last(params: Any, x: Array, tokens: Array) -> Array:
    x = norm(params["norm"], x.reshape(-1, x.shape[-1]))
    logits = x @ params.get("head", params["embedding"].T)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:].ravel()).mean()


def loss(params: Any, tokens: Array, heads: int = 4) -> Array:
    """Mean cross-entropy of each next token. Arithmetic is float32, whatever the weights are."""
    params = optax.tree.cast(params, jnp.float32)
    x = first(params, tokens)
    for block in params["blocks"]:
        x = layer(block, x, heads)
    return last(params, x, tokens)
