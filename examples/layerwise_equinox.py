"""`layerwise` on a scanned Equinox model with dropout: bfloat16 weights and 8-bit Muon."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import optax

import adamfn


class Block(eqx.Module):
    dense: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key: jax.Array) -> None:
        self.dense = eqx.nn.Linear(64, 64, dtype=jnp.bfloat16, key=key)
        self.dropout = eqx.nn.Dropout(0.1)

    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        h = jax.nn.relu(jax.vmap(self.dense)(x))
        return x + self.dropout(h, key=key, inference=key is None)


class Model(eqx.Module):
    layers: Block
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        keys = jax.random.split(key, 5)
        self.layers = eqx.filter_vmap(Block)(keys[1:])
        self.head = eqx.nn.Linear(64, 10, dtype=jnp.bfloat16, key=keys[0])

    def __call__(self, x: jax.Array) -> jax.Array:
        arrays, others = eqx.partition(self.layers, eqx.is_array)
        x, _ = jax.lax.scan(lambda x, own: (eqx.combine(own, others)(x), None), x, arrays)
        return jax.vmap(self.head)(x)


def first(model: Model, batch: Any) -> Any:
    images, _, key = batch
    return images, key


def layer(block: Block, x: Any) -> Any:
    key, own = jax.random.split(x[1])
    return block(x[0], own), key


def last(model: Model, x: Any, batch: Any) -> jax.Array:
    logits = jax.vmap(model.head)(x[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


(x, y), (x_test, y_test) = models.digits()
model = Model(jax.random.key(0))
routing = adamfn.trace_routing(lambda model, x: model(x).sum(), model, x)
opt = adamfn.muon(1e-2, routing=routing, moments="8bit", rounding="stochastic")
train = eqx.filter_jit(adamfn.layerwise(opt, first, layer, last), donate="all")
state = opt.init(model)
for step in range(100):
    model, state, loss = train(model, state, (x, y, jax.random.key(step)))
accuracy = (model(x_test).argmax(-1) == y_test).mean()
print(f"Held-out accuracy {accuracy:.1%}")
