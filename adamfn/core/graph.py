"""A traced function as a flat list of operations, from which parts can be cut."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core

Var: TypeAlias = Any

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


def variables(atoms: Sequence[Any]) -> list[Var]:
    """`atoms` without the literals."""
    return [x for x in atoms if isinstance(x, core.Var)]


def spreading(fn: Callable[..., Any], static: tuple[int, ...]) -> Callable[..., Any]:
    """Mark a cheap `fn` that makes one leaf-sized array from indices and smaller arrays.

    XLA fuses it into a kernel by itself. It crashes if two such arrays of one kernel are equal.
    """

    def spread(*args: Any) -> Any:
        return fn(*args)

    return jax.jit(spread, static_argnums=static)


def is_spread(eqn: Any) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == "spread"


class Graph:
    """The operations of a closed jaxpr, with its calls inlined but for the `spreading` ones."""

    def __init__(self, jaxpr: Any) -> None:
        self._debug_info = jaxpr.jaxpr.debug_info.with_unknown_names()
        self.eqns: list[Any] = []
        self.constants: dict[Var, Any] = {}
        self.inputs: list[Var] = [core.Var(aval) for aval in jaxpr.in_avals]
        self.outputs = self.inline(jaxpr, self.inputs)

    def inline(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        """Append a call's operations, and return its results."""
        jaxpr = closed.jaxpr
        # One jaxpr may be called twice, so each call gets new variables.
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        names |= {var: core.Var(var.aval) for var in jaxpr.constvars}
        self.constants |= {names[v]: x for v, x in zip(jaxpr.constvars, closed.consts, strict=True)}

        def renamed(atoms: Sequence[Any]) -> list[Any]:
            return [names[x] if isinstance(x, core.Var) else x for x in atoms]

        for eqn in jaxpr.eqns:
            if (body := _CALLS.get(eqn.primitive.name)) and not is_spread(eqn):
                results = self.inline(eqn.params[body], renamed(eqn.invars))
            else:
                results = [core.Var(var.aval) for var in eqn.outvars]
                self.eqns.append(eqn.replace(invars=renamed(eqn.invars), outvars=results))
            names.update(zip(eqn.outvars, results, strict=True))
        return renamed(jaxpr.outvars)

    def cut(self, outputs: Sequence[Any], is_given: Callable[[Var], bool]) -> Any:
        """The jaxpr that computes `outputs`. Its inputs are the given values that it reads."""
        needed = dict.fromkeys(variables(outputs))
        eqns = []
        for eqn in reversed(self.eqns):
            if any(var in needed and not is_given(var) for var in eqn.outvars):
                eqns.append(eqn)
                needed |= dict.fromkeys(variables(eqn.invars))
        inputs = list(filter(is_given, needed))
        return core.Jaxpr([], inputs, outputs, eqns[::-1], debug_info=self._debug_info)
