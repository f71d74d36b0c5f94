"""Fine-tune distilgpt2 with 4-bit moments, beside optax in float32.

Downloads 350 MB from Hugging Face.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from finetune_gpt2 import RATE, finetune
from gpt2 import pretrained, windows

import adamfn

RUNS = {
    "optax, float32": (optax.adamw, {}, jnp.float32),
    "4-bit moments": (adamfn.adamw, {"moments": "4bit"}, jnp.float32),
    "bfloat16, 4-bit, stochastic": (
        adamfn.adamw,
        {"moments": "4bit", "rounding": "stochastic"},
        jnp.bfloat16,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()

    train, held_out = windows(args.text)
    rng = np.random.default_rng(0)
    batches, held_out = rng.choice(train, (args.steps, 2)), rng.permutation(held_out)[:12]
    start = pretrained()
    for name in args.runs:
        factory, options, dtype = RUNS[name]
        params = jax.tree.map(functools.partial(jnp.array, dtype=dtype), start)
        losses, nbytes = finetune(factory(RATE, **options), params, batches, held_out)
        print(
            f"{name:28}{nbytes / 1e6:4.0f} MB, loss {losses[0]:.3f} to {losses[-1]:.3f}", flush=True
        )


if __name__ == "__main__":
    main()
