"""Noise for stochastic rounding: a function of the step, an element's index and its gradient.

There is no key to keep, so a resumed or resharded run draws the same noise. Rounding is unbiased
because the step's hash is added to every word, which makes each one uniform whatever the rest is.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adamfn.storage.floats import to_bits
from adamfn.trees.leaves import Shape

# Multiples of the golden ratio spread as evenly as any can. Each half of this word is that ratio,
# since the bits of a bfloat16 salt meet only the low half.
_GOLDEN = np.uint32(0x9E379E37)
# Any odd factor keeps words uniform. With this one, successive streams are uniform together.
_NEXT_STREAM = np.uint32(0x915F77F5)


def _scramble(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
    return x ^ (x >> 15)


class Seed(NamedTuple):
    """Two random words that all leaves share in one step."""

    offset: Array
    slope: Array

    @classmethod
    def at(cls, count: Array | int, part: Array | int = 0) -> "Seed":
        """`part` tells apart the calls within one step."""
        count, part = (jnp.asarray(x).astype(jnp.uint32) for x in (count, part))
        offset = _scramble(count + (part + 1) * _GOLDEN)
        # The slope's low half is 1, so that it leaves a bfloat16 salt evenly spread.
        return cls(offset, _scramble(offset) << 16 | 1)

    @property
    def coin(self) -> Array:
        """0 or 1."""
        return (self.offset & 1).astype(jnp.int32)


class Noise(NamedTuple):
    """A random word for each element of an array."""

    words: Array
    seed: Seed

    @classmethod
    def draw(cls, seed: Seed, salt: Array, rows: Array | None = None) -> "Noise":
        """Noise of the shape of `salt`. `rows` says which of a table's rows its first axis holds.

        The salt is the gradient. It tells leaves apart, and runs that start their count again.
        """
        shape = salt.shape
        # Each index joins the salt before it is multiplied. A product of indices alone would be
        # shared by leaves of one shape, and XLA would then update them all in one late kernel.
        words = to_bits(salt.real.astype(jnp.float32)).astype(jnp.uint32)
        # A random slope makes any two rows independent, with no flat index to overflow.
        # A vector's elements count as rows.
        for axis in range(len(shape) - (len(shape) > 1)):
            words = (words + _indices(shape, axis, rows)) * seed.slope
        if len(shape) > 1:
            words += _indices(shape, len(shape) - 1, rows)
        return cls(words * _GOLDEN + seed.offset, seed)

    def streams(self) -> Iterator["Noise"]:
        """More noise, for each further value that is rounded at the same element."""
        words = self.words
        while True:
            words = words * _NEXT_STREAM
            yield Noise(words, self.seed)

    def redrawn(self, salt: Array) -> "Noise":
        """Independent noise for a later pass, which then need not read the gradient again."""
        return Noise.draw(Seed.at(self.seed.offset), salt)

    def bits(self, count: int) -> Array:
        """int32 values, uniform in [0, 2**count)."""
        return (self.words >> (32 - count)).astype(jnp.int32)


def _indices(shape: Shape, axis: int, rows: Array | None) -> Array:
    """Each element's index along `axis`."""
    if axis == 0 and rows is not None:
        return lax.broadcast_in_dim(rows.astype(jnp.uint32), shape, (0,))
    return lax.broadcasted_iota(jnp.uint32, shape, axis)
