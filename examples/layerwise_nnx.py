"""`layerwise` on a scanned Flax NNX model with dropout: bfloat16 weights and 8-bit moments."""

from typing import Any

import jax
import jax.numpy as jnp
import models
import optax
from flax import nnx

import adamfn


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(64, param_dtype=jnp.bfloat16, rngs=rngs)
        self.dense = nnx.Linear(64, 64, param_dtype=jnp.bfloat16, rngs=rngs)
        self.dropout = nnx.Dropout(0.1)

    def __call__(self, x: jax.Array, key: jax.Array | None = None) -> jax.Array:
        h = nnx.relu(self.dense(self.norm(x)))
        return x + (h if key is None else self.dropout(h, rngs=nnx.Rngs(dropout=key)))


class Model(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Linear(64, 64, param_dtype=jnp.bfloat16, rngs=rngs)
        self.layers = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 4))
        self.head = nnx.Linear(64, 10, param_dtype=jnp.bfloat16, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        through = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.head(through(self.stem(x), self.layers))


def first(model: Model, batch: Any) -> Any:
    images, _, key = batch
    return model.stem(images), key


def layer(block: Block, x: Any) -> Any:
    key, own = jax.random.split(x[1])
    return block(x[0], own), key


def last(model: Model, x: Any, batch: Any) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(model.head(x[0]), batch[1]).mean()


(x, y), (x_test, y_test) = models.digits()
model = Model(nnx.Rngs(0))
opt = adamfn.adamw(3e-3, mask="kernel", clip_norm=1.0, moments="8bit", rounding="stochastic")
train = jax.jit(adamfn.layerwise(opt, first, layer, last), donate_argnums=(0, 1))
state = opt.init(model)
for step in range(100):
    model, state, loss = train(model, state, (x, y, jax.random.key(step)))
accuracy = (model(x_test).argmax(-1) == y_test).mean()
print(f"Held-out accuracy {accuracy:.1%}")
