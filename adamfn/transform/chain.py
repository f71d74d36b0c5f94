"""Chains over half-precision weights: `chain`, and `compensate` for the end of optax's."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import optax
from jax import Array

from adamfn.rules.rule import Context, Rate
from adamfn.storage.moments import Values
from adamfn.storage.weights import Rounding
from adamfn.transform.masters import needs_masters, on_masters, widened
from adamfn.transform.optimizer import Optimizer, Update, build, require_rows_first
from adamfn.transform.plan import Plan
from adamfn.update.validate import check_weight


class Compensate(Rate):
    """The incoming updates are already steps."""

    def direction(self, g: Array, old: Values, new: Values, ctx: Context) -> Array:
        return g


def compensate(rounding: Rounding = "compensated") -> Optimizer:
    """The last link of a chain over bfloat16 or float16 weights: keeps updates too small for them.

    `chain` ends with it by itself.

    Args:
        rounding: "compensated" (2 more bytes a weight) or "stochastic" (none).

    Example:
        >>> import adamfn, jax.numpy as jnp, optax
        >>> opt, weight = optax.chain(optax.sgd(1.0), adamfn.compensate()), jnp.bfloat16(300)
        >>> state = opt.init(weight)
        >>> for _ in range(4):  # bfloat16 has nothing between 298 and 300
        ...     update, state = opt.update(jnp.bfloat16(0.5), state, weight)
        ...     weight = optax.apply_updates(weight, update)
        >>> float(weight)
        298.0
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

    def __call__(
        self, updates: Any, state: Any, params: Any = None, *, weight: Any = None, **extra_args: Any
    ) -> tuple[Any, Any]:
        def given_weight(link: Any) -> Any:
            takes_it = link.update.plan.weighted if isinstance(link.update, Update) else False
            return link._replace(update=partial(link.update, weight=weight)) if takes_it else link

        if weight is not None:
            check_weight(weight, any(plan.weighted for plan in _plans(self.links)))
        require_rows_first(updates, state)
        opt = optax.chain(*map(given_weight, self.links))
        if params is not None and needs_masters(state, params):
            return on_masters(opt, updates, state, params, False, **extra_args)
        return opt.update(updates, state, params, **extra_args)


def _plans(links: Sequence[Any]) -> list[Plan]:
    return [link.update.plan for link in links if isinstance(link.update, Update)]


def plans_of(opt: Any, caller: str) -> list[Plan]:
    """An optimizer's plan, or those of a chain's adamfn links, less the rounding at its end."""
    update = getattr(opt, "update", None)
    if not isinstance(update, Update | ChainUpdate):
        raise TypeError(
            f"{caller} takes an optimizer made by adamfn, or an adamfn.chain, but no other wrapper."
        )
    return _plans([opt] if isinstance(update, Update) else update.links[:-1])


def chain(*links: Any) -> Optimizer:
    """`optax.chain`, but bfloat16 and float16 weights are rounded once, after the last link.

    Every link, optax's too, works in float32. The state is a tuple of the links' states and, last,
    that of `compensate`. Rounding is stochastic if one of the adamfn links asks for that.

    Example:
        >>> import adamfn, optax
        >>> opt = adamfn.chain(optax.clip(1.0), adamfn.sgd(0.25))
        >>> update, state = opt.update(4.0, opt.init(1.0), 1.0)
        >>> print(update)
        -0.25
    """
    for link in links:
        if not (hasattr(link, "init") and hasattr(link, "update")):
            raise TypeError(f"chain takes transforms, such as adamfn.adam(1e-3), got {link!r}.")
    plans = _plans(links)
    is_stochastic = any(plan.pipeline.rounding == "stochastic" for plan in plans)
    # A leaf that a link freezes needs no residual.
    groups = next((plan.groups for plan in plans if any(x.frozen for x in plan.groups)), ())
    last = build(
        [Compensate()],
        1.0,
        rounding="stochastic" if is_stochastic else "compensated",
        groups={group.pattern: "frozen" if group.frozen else {} for group in groups},
    )
    links = (*links, last)
    return Optimizer(ChainInit(links), ChainUpdate(links))
