"""A whole fine-tune of distilgpt2 in bfloat16, with the optimizer in one call.

Embeddings are frozen, deeper layers learn faster, micro-batches count by their tokens, and the
average of the weights is evaluated. Stop it and run it again: it resumes from its last checkpoint.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp

import adamfn

WINDOW, EVERY = 4, 10


def optimizer(layers: int, steps: int) -> Any:
    rates = {f"^blocks/{i}/": {"lr_scale": 0.8 ** (layers - 1 - i)} for i in range(layers)}
    return adamfn.adamw(
        optax.warmup_cosine_decay_schedule(0.0, 2e-4, steps // 10, steps, 2e-5),
        weight_decay=0.1,
        mask="kernel",
        groups={"embedding|position": "frozen", **rates},
        clip_norm=1.0,
        accumulate=WINDOW,
        weighted=True,
        ema=0.9,
        metrics=True,
    )


def averaged(params: Any, state: Any) -> Any:
    return adamfn.eval_params(state, params)


def fine_tune(
    loss: Callable[..., Any], params: Any, data: Any, folder: Path, steps: int, stop: int
) -> Any:
    """Train up to step `stop` of `steps`, and return the averaged weights."""
    opt, (windows, held_out) = optimizer(len(params["blocks"]), steps), data

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any]:
        grads = jax.grad(loss)(params, tokens)
        return adamfn.step(opt, grads, state, params, weight=tokens[:, 1:].size)

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(folder.absolute(), options=options) as checkpoints:
        params = jax.tree.map(jax.numpy.array, params)
        run = params, opt.init(params)
        if (saved := checkpoints.latest_step()) is not None:
            run = checkpoints.restore(saved, args=ocp.args.StandardRestore(run))
        print(f"step {saved or 0}: validation {loss(averaged(*run), held_out):.3f}")
        for step in range((saved or 0) + 1, stop + 1):
            rng = np.random.default_rng(step)
            for length in rng.choice([17, 33, 65], WINDOW):
                run = train(*run, rng.choice(windows, 1)[:, :length])
            if step % EVERY == 0 or step == stop:
                figures, average = adamfn.metrics(run[1]), averaged(*run)
                print(
                    f"step {step}: validation {loss(average, held_out):.3f}, "
                    f"gradient norm {figures['grad_norm']:.2f}, rate {figures['learning_rate']:.1e}"
                )
                checkpoints.save(step, args=ocp.args.StandardSave(run))
    return averaged(*run)


def main() -> None:
    # Here, so that `fine_tune` needs no download.
    import gpt2

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--stop", type=int, help="stop at this step, to resume later")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints"))
    args = parser.parse_args()
    windows, held_out = gpt2.windows(args.text)
    data = windows, np.random.default_rng(0).permutation(held_out)[:12]
    fine_tune(gpt2.loss, gpt2.pretrained(), data, args.folder, args.steps, args.stop or args.steps)


if __name__ == "__main__":
    main()
