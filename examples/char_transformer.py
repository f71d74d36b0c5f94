"""Train a character-level transformer with compact state, beside optax's float32 AdamW."""

import argparse
import functools
import operator
from pathlib import Path

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax

import adamfn

ADAMW = functools.partial(adamfn.adamw, b2=0.99)
SMALL = {"moments": "8bit", "rounding": "stochastic"}
HALF = "Muon, half the steps"
RUNS = {
    "optax, float32": (optax.adamw, {"b2": 0.99}, jnp.float32),
    **{f"{x}-bit moments": (ADAMW, {"moments": f"{x}bit"}, jnp.float32) for x in (16, 8, 4)},
    "bfloat16, 8-bit, stochastic": (ADAMW, SMALL, jnp.bfloat16),
    "bfloat16, 4-bit, stochastic": (ADAMW, SMALL | {"moments": "4bit"}, jnp.bfloat16),
    HALF: (adamfn.muon, SMALL, jnp.bfloat16),
}


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args(argv)

    losses: dict[str, list[float]] = {name: [] for name in args.runs}
    for name in args.runs:
        factory, options, dtype = RUNS[name]
        steps = args.steps // 2 if name == HALF else args.steps
        schedule = optax.warmup_cosine_decay_schedule(0.0, 6e-3, steps // 10, steps)
        opt = factory(schedule, weight_decay=0.1, **options)
        for seed in range(args.seeds):
            loss, params, train, held_out = models.char_transformer(seed, args.text)
            params = jax.tree.map(operator.methodcaller("astype", dtype), params)
            run = adamfn.minimize(loss, params, opt, train, steps=steps, batch_size=16, key=seed)
            losses[name].append(float(jax.jit(loss)(run.params, held_out)))
        nbytes = sum(x.nbytes for x in jax.tree.leaves((run.params, run.state)))
        size = sum(x.size for x in jax.tree.leaves(params))
        gap = np.mean(losses[name]) / np.mean(losses[args.runs[0]]) - 1
        print(
            f"{name:28}{nbytes / size:4.1f} bytes a parameter, validation loss "
            f"{np.mean(losses[name]):.4f} ({gap:+.2%}), by seed {np.round(losses[name], 4)}",
            flush=True,
        )
    return losses


if __name__ == "__main__":
    main()
