"""How a leaf's axes make up matrices."""

import dataclasses
import itertools
import math
import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from adamfn.trees.leaves import Shape

SYNTAX = re.compile(r"(?=.*i)(?=.*o)[sio]+(:[1-9]\d*(,[1-9]\d*)+)?")


@dataclasses.dataclass(frozen=True)
class Layout:
    """A Flax convolution is "iiio", a stack of Equinox layers "soi", and a fused QKV "io:1,1,1".

    Attributes:
        letters: For each axis, "s" if it stacks matrices, "i" for an input, "o" for an output.
        parts: The proportions of the matrices that lie side by side on the first output axis.
    """

    letters: str
    parts: tuple[int, ...] = (1,)

    @classmethod
    def read(cls, text: str) -> "Layout":
        letters, _, parts = text.partition(":")
        return cls(letters, tuple(map(int, (parts or "1").split(","))))

    def __str__(self) -> str:
        return self.letters + f":{','.join(map(str, self.parts))}" * (len(self.parts) > 1)

    def fits(self, shape: Shape) -> bool:
        if len(shape) != len(self.letters):
            return False
        return shape[self.letters.index("o")] % sum(self._smallest_parts) == 0

    @property
    def _smallest_parts(self) -> list[int]:
        return [n // math.gcd(*self.parts) for n in self.parts]

    def size(self, shape: Shape, letter: str) -> int:
        """The number of a leaf's matrices, inputs or outputs."""
        return math.prod(n for n, x in zip(shape, self.letters, strict=True) if x == letter)

    @property
    def order(self) -> str:
        """The axes of `matrices`: "sio" or "soi", whichever moves less."""
        return "soi" if self.letters.index("o") < self.letters.index("i") else "sio"

    @property
    def _axes(self) -> list[int]:
        return sorted(range(len(self.letters)), key=lambda i: self.order.index(self.letters[i]))

    def matrices(self, x: Array) -> list[Array]:
        """Each part of a leaf, as an array of shape (stack, rows, columns)."""
        x = x.transpose(self._axes).reshape([self.size(x.shape, letter) for letter in self.order])
        axis = self.order.index("o")
        ends = [x.shape[axis] * n // sum(self.parts) for n in itertools.accumulate(self.parts)]
        return jnp.split(x, ends[:-1], axis)

    def leaf(self, matrices: Sequence[Array], shape: Shape) -> Array:
        """The inverse of `matrices`."""
        x = jnp.concatenate(matrices, self.order.index("o"))
        return x.reshape([shape[i] for i in self._axes]).transpose(np.argsort(self._axes).tolist())
