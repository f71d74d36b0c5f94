"""The figures that `metrics=True` keeps of the last step."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from adamfn.rules.arithmetic import saturate
from adamfn.update.norm import Norm

FIGURES = "last_rate", "grad_norm", "update_norm"


def figures(rate: Any, norm: Norm, squares: Sequence[Array]) -> dict[str, Array]:
    """`squares` has each leaf's squared norm of its update. A bare direction's rate is 1."""
    values = jnp.max(1.0 if rate is None else rate), norm.value, jnp.sqrt(sum(squares, 0.0))
    return dict(zip(FIGURES, map(saturate, values), strict=True))
