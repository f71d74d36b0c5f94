"""Time tracing and compiling with one group for each of 48 layers, beside none."""

import statistics

import jax.numpy as jnp
from interfaces import Contender
from recipes import RATE, SCHEDULE
from timing import machine
from trees import transformer

import adamfn

LAYERS = 48


def main() -> None:
    shapes = transformer(128, LAYERS, 1024)
    groups = {f"^{i}/": {"lr_scale": 0.95**i} for i in range(LAYERS)}
    print(f"{machine()}; {len(shapes)} leaves")
    for name, rate in [("constant", RATE), ("schedule", SCHEDULE)]:
        opts = [adamfn.adamw(rate, clip_norm=1.0, groups=x) for x in (groups, None)]
        rounds = [[Contender(opt, "step", shapes, jnp.float32) for opt in opts] for _ in range(3)]
        grouped, plain = (
            statistics.median(x.trace + x.compile for x in side)
            for side in zip(*rounds, strict=True)
        )
        print(f"{name}: {grouped:.1f} s against {plain:.1f} s, {grouped / plain:.2f} times as long")


if __name__ == "__main__":
    main()
