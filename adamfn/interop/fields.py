"""A state's fields as plain values, whatever format stores them."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from adamfn.storage.moments import Values, store_named
from adamfn.storage.noise import Noise, Seed


def slot_names(field: str) -> tuple[str, ...]:
    return store_named(field).slots


def decoded(field: str, array: Any) -> Values:
    """The slots that one leaf of a field holds."""
    store = store_named(field)
    return store.decode({field: jnp.asarray(array)}) if store.packed else {field: array}


def encoded(field: str, values: Values, like: Array, index: int) -> Array:
    """One leaf of a field, with the dtype of `like`. `index` picks the rounding noise."""
    store = store_named(field)
    if not store.packed:
        return jnp.array(values[field], like.dtype)
    arrays = {name: jnp.asarray(x) for name, x in values.items()}
    noise = Noise.draw(Seed.at(-index), jnp.zeros(like.shape))
    return store.encode(arrays, noise.streams())[field]
