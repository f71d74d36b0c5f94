"""Chains over half-precision weights: `chain`, and `compensate` for the end of optax's."""

import dataclasses
from typing import Any

import optax
from jax import Array

from adamfn.rules.rule import Context, Rate
from adamfn.storage.moments import Values
from adamfn.storage.weights import Rounding
from adamfn.transform.masters import needs_masters, on_masters, widened
from adamfn.transform.optimizer import Optimizer, Update, build
from adamfn.transform.plan import Plan


class Compensate(Rate):
    """The incoming updates are already steps."""

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return g


def compensate(rounding: Rounding = "compensated") -> Optimizer:
    """The last link of a chain over bfloat16 or float16 weights: keeps updates too small for them.

    `chain` ends with it by itself.

    Args:
        rounding: "compensated" (2 more bytes a weight) or "stochastic" (none).
    """
    return build([Compensate()], 1.0, rounding=rounding)


@dataclasses.dataclass(frozen=True)
class ChainInit:
    links: tuple[Any, ...]

    def __call__(self, params: Any) -> tuple[Any, ...]:
        *others, last = self.links
        masters = widened(params)
        return *(link.init(masters) for link in others), last.init(params)


@dataclasses.dataclass(frozen=True)
class ChainUpdate:
    links: tuple[Any, ...]

    @property
    def plans(self) -> list[Plan]:
        """Those of its adamfn links, less the rounding at its end."""
        return [link.update.plan for link in self.links[:-1] if isinstance(link.update, Update)]

    def __call__(
        self, updates: Any, state: Any, params: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        opt = optax.chain(*self.links)
        if params is not None and needs_masters(state, params):
            return on_masters(opt, updates, state, params, False, **extra_args)
        return opt.update(updates, state, params, **extra_args)


def chain(*links: Any) -> Optimizer:
    """`optax.chain`, but bfloat16 and float16 weights are rounded once, after the last link.

    Every link, optax's too, works in float32. The state is a tuple of the links' states and, last,
    that of `compensate`. Rounding is stochastic if one of the adamfn links asks for that.
    """
    for link in links:
        if not (hasattr(link, "init") and hasattr(link, "update")):
            raise TypeError(f"chain takes transforms, such as adamfn.adam(1e-3), got {link!r}.")
    plans = [link.update.plan for link in links if isinstance(link.update, Update)]
    is_stochastic = any(plan.rounding == "stochastic" for plan in plans)
    last = compensate("stochastic" if is_stochastic else "compensated")
    links = links if links and links[-1] == last else (*links, last)
    return Optimizer(ChainInit(links), ChainUpdate(links))
