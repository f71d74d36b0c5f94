"""Llama's architecture with stacked layers, in the three pieces that `layerwise` takes."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

HEAD = 128
ROUTING = {"layers/.*/kernel": "sio", "": "adamw"}


def shapes(
    dtype: Any, width: int = 4096, hidden: int = 11_008, depth: int = 32, words: int = 32_000
) -> Any:
    """By default Llama 2's 6.74B parameters."""

    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype)

    dense = dict.fromkeys(["query", "key", "value", "out"], (width, width))
    dense |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    layers: Any = {name: {"kernel": array(depth, *shape)} for name, shape in dense.items()}
    layers |= {name: array(depth, width) for name in ("norm1", "norm2")}
    ends = {"embedding": array(words, width), "norm": array(width), "head": array(width, words)}
    return ends | {"layers": layers}


def _normed(x: Array, gain: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(
        x.dtype
    ) * gain


def first(params: Any, tokens: Array) -> Array:
    return params["embedding"][tokens[:, :-1]]


def layer(weights: Any, x: Array) -> Array:
    def dense(name: str, x: Array) -> Array:
        return x @ weights[name]["kernel"]

    h = _normed(x, weights["norm1"])
    qkv = (dense(name, h).reshape(*x.shape[:2], -1, HEAD) for name in ("query", "key", "value"))
    x += dense("out", jax.nn.dot_product_attention(*qkv, is_causal=True).reshape(x.shape))
    h = _normed(x, weights["norm2"])
    return x + dense("down", jax.nn.silu(dense("gate", h)) * dense("up", h))


def last(params: Any, x: Array, tokens: Array) -> Array:
    logits = (_normed(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def loss(params: Any, tokens: Array) -> Array:
    """The whole model. As in `layerwise`, each layer runs again in the backward pass."""
    turn = jax.checkpoint(lambda x, weights: (layer(weights, x), None), prevent_cse=False)
    return last(params, jax.lax.scan(turn, first(params, tokens), params["layers"])[0], tokens)
