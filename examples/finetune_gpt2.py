"""Fine-tune distilgpt2 in bfloat16 at a small rate, beside optax in float32 and bfloat16.

Downloads 350 MB from Hugging Face.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from gpt2 import loss, pretrained, windows
from tqdm.auto import trange

import adamfn

RATE = 1e-5
EVERY = 10
RUNS = {
    "optax, float32": (optax.adamw(RATE), jnp.float32),
    "optax, bfloat16": (optax.adamw(RATE), jnp.bfloat16),
    "adamfn, bfloat16": (adamfn.adamw(RATE), jnp.bfloat16),
    **{
        f"adamfn, bfloat16, {bits}-bit, stochastic": (
            adamfn.adamw(RATE, moments=f"{bits}bit", rounding="stochastic"),
            jnp.bfloat16,
        )
        for bits in (8, 4)
    },
}


def finetune(opt: Any, params: Any, batches: np.ndarray, held_out: np.ndarray) -> tuple[Any, int]:
    """The validation losses, and the bytes of weights and state."""

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
        return adamfn.step(opt, jax.grad(loss)(params, batch), state, params)

    state, losses = opt.init(params), [float(loss(params, held_out))]
    for i in trange(len(batches), disable=None):
        params, state = train(params, state, batches[i])
        if (i + 1) % EVERY == 0:
            losses.append(float(loss(params, held_out)))
    return losses, sum(x.nbytes for x in jax.tree.leaves((params, state)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--figure", default="finetune.png")
    args = parser.parse_args()

    train, held_out = windows(args.text)
    rng = np.random.default_rng(0)
    batches, held_out = rng.choice(train, (args.steps, 2)), rng.permutation(held_out)[:12]
    start = pretrained()
    figure, ax = plt.subplots(figsize=(7, 5), layout="constrained")
    for name, (opt, dtype) in RUNS.items():
        params = jax.tree.map(functools.partial(jnp.array, dtype=dtype), start)
        size = sum(x.size for x in jax.tree.leaves(params))
        losses, nbytes = finetune(opt, params, batches, held_out)
        label = f"{name}: {nbytes / size:.0f} bytes a parameter"
        print(f"{label}, {nbytes / 1e6:.0f} MB, loss {losses[0]:.3f} to {losses[-1]:.3f}")
        ax.plot(
            EVERY * np.arange(len(losses)), losses, "--" if "optax" in name else "-", label=label
        )
    ax.set(xlabel="step", ylabel="validation loss", title=f"distilgpt2, AdamW at rate {RATE}")
    figure.legend(loc="outside lower center")
    plt.savefig(args.figure)


if __name__ == "__main__":
    main()
