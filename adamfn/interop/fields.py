"""A state's fields as plain values, whatever format stores them."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from adamfn.storage.moments import Values, store_named
from adamfn.storage.noise import Noise, Seed


def slot_names(field: str) -> tuple[str, ...]:
    return store_named(field).slots


def decoded(field: str, arrays: dict[str, Any]) -> Values:
    """The slots that one leaf of a field holds. `arrays` has that leaf of each field."""
    store = store_named(field)
    if not store.packed:
        return {field: arrays[field]}
    if field != store.field:
        return {}
    return store.decode({name: jnp.asarray(arrays[name]) for name in store.fields})


def all_decoded(arrays: dict[str, Any]) -> dict[str, Array]:
    """The slots that one leaf's arrays hold."""
    return {name: x for field in arrays for name, x in decoded(field, arrays).items()}


def encoded(field: str, values: Values, like: Array) -> Array:
    """One leaf of a field, with the dtype of `like`."""
    store = store_named(field)
    if not store.packed:
        return jnp.array(values[field], like.dtype)
    arrays = {name: jnp.asarray(x) for name, x in values.items()}
    return store.encode(arrays, Noise.draw(Seed.at(0), arrays[store.slots[0]]).streams())[field]
