"""Time whole training steps, where XLA fuses the optimizer with a real backward pass.

The batch is small, so that the optimizer's share is large. Both sides have the recipe's dtype,
because it changes the cost of the model itself. In half precision optax loses small updates, so it
is also timed with float32 master weights in its state.
"""

import argparse
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import charts
import jax
import jax.numpy as jnp
import numpy as np
import optax
from interfaces import update_and_apply
from recipes import RECIPES
from tasks import models
from timing import machine, race

import adamfn

transformer = models.transformer
DEFAULT = ["adamw", "clip", "clip-skip", "accumulate", "16bit-clip", "8bit-clip"]
DEFAULT += ["bfloat16", "bfloat16-clip"]


def with_master_weights(opt: Any) -> Any:
    """An optimizer whose state holds float32 weights, for `step_master`."""

    def init(params: Any) -> Any:
        master = optax.tree.cast(params, jnp.float32)
        return master, opt.init(master)

    return optax.GradientTransformation(init, opt.update)


def step_master(opt: Any, grads: Any, state: Any, params: Any) -> Any:
    master, state = update_and_apply(opt, optax.tree.cast(grads, jnp.float32), state[1], state[0])
    return optax.tree.cast_like(master, params), (master, state)


def training_step(opt: Any, step: Any, dtype: Any, tokens: jax.Array) -> Callable[[], Any]:
    params = transformer.init(jax.random.key(0), 4096, 64, width=512, layers=4)
    params = jax.tree.map(operator.methodcaller("astype", dtype), params)
    carry = [params, jax.tree.map(jnp.copy, opt.init(params))]
    train = jax.jit(
        lambda p, s, x: step(opt, jax.grad(transformer.loss)(p, x), s, p),
        donate_argnums=(0, 1),
    )

    def run() -> Any:
        carry[:] = train(*carry, tokens)
        return carry[0]

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=DEFAULT)
    parser.add_argument("--figure", type=Path, help="draw the ratios through step here")
    args, ratios = parser.parse_args(), {}
    tokens = jnp.asarray(np.random.default_rng(0).integers(0, 4096, (1, 65)))
    print(f"{machine()}; a transformer of 17M parameters, 64 tokens a step")
    for name in args.recipes:
        recipe = RECIPES[name]
        sides = [(recipe.ours, adamfn.step), (recipe.ours, update_and_apply)]
        sides.append((recipe.theirs, update_and_apply))
        if recipe.dtype != jnp.float32:
            sides.append((with_master_weights(recipe.theirs), step_master))
        steps = [training_step(*side, recipe.dtype, tokens) for side in sides]
        step, update, *peers = race(steps, 21, recipe.period)
        ratios[name] = peers[-1] / step
        for peer, theirs in zip(["optax", "with master weights"], peers, strict=False):
            print(
                f"{name:30}{peer:20}{theirs * 1e3:6.1f} ms; ratio {theirs / step:.2f} through "
                f"step, {theirs / update:.2f} through update",
                flush=True,
            )
    if args.figure:
        title, label = "A whole training step, measured on a CPU", "speed against optax"
        charts.bars(ratios, 1, title, label, "%.2f", args.figure)


if __name__ == "__main__":
    main()
