"""A bounded store of compiled programs."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def jit_for_pipelines(fn: Callable[..., Any], *static: int) -> Callable[[Any], Callable[..., Any]]:
    """A function from pipelines to `jax.jit(fn, static_argnums=static)`.

    A rule's Python numbers are constants of the program, so each value compiles anew. One jit
    would keep thousands of programs during a sweep. This keeps those of the last 64 optimizers.
    """

    @functools.lru_cache(maxsize=64)
    def jitted(constants: Any) -> Callable[..., Any]:
        return jax.jit(functools.wraps(fn)(lambda *args: fn(*args)), static_argnums=static)

    return lambda pipelines: jitted(jax.tree.structure(pipelines))
