"""The one gate between a CPU's program and every other device's."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

T = TypeVar("T")

# Operations from this folder carry this name in a lowered program and in a profile.
SCOPE = "adamfn_cpu_only"


def on_cpu(special: Callable[..., T], plain: Callable[..., T], *arguments: Any) -> T:
    """`special(*arguments)` in a program for a CPU, and `plain(*arguments)` in any other."""
    return lax.platform_dependent(*arguments, cpu=jax.named_scope(SCOPE)(special), default=plain)
