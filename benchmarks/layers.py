"""Time `layerwise` beside `step` with rematerialized layers, on a Llama of 30M parameters."""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import llama
import numpy as np
from large import SMALL, Way
from timing import machine, race

import adamfn

RECIPES = {
    "AdamW": (adamfn.adamw, {}, "float32"),
    "bfloat16, 8-bit AdamW": (adamfn.adamw, SMALL, "bfloat16"),
    "Muon": (adamfn.muon, {"routing": llama.ROUTING}, "float32"),
}


def training_step(way: Way, tokens: jax.Array) -> Callable[[], Any]:
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: jnp.array(0.02 * rng.standard_normal(x.shape), x.dtype),
        llama.shapes(way.dtype, width=512, hidden=1408, depth=8, words=4096),
    )
    train, carry = jax.jit(way.train, donate_argnums=(0, 1)), [params, way.opt.init(params)]

    def run() -> Any:
        *carry[:], loss = train(*carry, tokens)
        return loss

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    tokens = jnp.arange(parser.parse_args().tokens + 1)[None]
    print(f"{machine()}; step's time over layerwise's")
    for name, (factory, options, dtype) in RECIPES.items():
        opts = [factory(1e-4, clip_norm=x, **options) for x in (None, 1.0)]
        ways = [Way(opt, by_layer, dtype) for opt in opts for by_layer in (False, True)]
        times = race([training_step(way, tokens) for way in ways], 7)
        print(
            f"{name:24}{times[0] * 1e3:6.0f} ms, ratio {times[0] / times[1]:.2f}; "
            f"with clipping {times[2] / times[3]:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
