"""Time optimizer steps beside optax's, on whichever device JAX finds.

Ratios are optax's time over adamfn's. Bytes are per parameter. "floor" is the time that one
pass over gradients, weights and state would take at the measured copy bandwidth, as a share of
adamfn's time.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from interfaces import INTERFACES, contenders
from recipes import FINE_TUNING, RATE, RECIPES
from timing import machine, race
from trees import LARGE_TREES, TREES, Shapes, random_tree, size


def nbytes(tree: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def copy_bandwidth(rounds: int) -> float:
    """Bytes a second, read plus written, of an in-place pass over 256 MB."""
    box = [jnp.ones((8192, 8192))]
    negate = jax.jit(jnp.negative, donate_argnums=0)

    def copy() -> jax.Array:
        box[0] = negate(box[0])
        return box[0]

    return 2 * box[0].nbytes / race([copy], rounds)[0]


def fused_torch_adamw(shapes: Shapes) -> Callable[[], None]:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    params = [torch.tensor(np.array(x), device=device) for x in random_tree(shapes, 0.02).values()]
    for param in params:
        param.grad = param / 2
    opt = torch.optim.AdamW(params, RATE, weight_decay=1e-4, fused=True)

    def step() -> None:
        opt.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step


def measure(name: str, interface: str, shapes: Shapes, bandwidth: float, rounds: int) -> str:
    recipe = (RECIPES | FINE_TUNING)[name]
    # On a small tree, whichever side was built first passes its arrays up to a fifth faster.
    orders = [False, True] if size(shapes) < 10**6 else [False]
    pairs = [contenders(recipe, interface, shapes, ours_first) for ours_first in orders]
    ours, theirs = pairs[0]
    field: list[Callable[[], Any]] = [side for pair in pairs for side in pair]
    if (name, interface) == ("adamw", "step") and importlib.util.find_spec("torch"):
        field.append(fused_torch_adamw(shapes))
    times = np.array(race(field, rounds, recipe.period)) / ours.steps
    (mine, peer), fused = times[: 2 * len(pairs)].reshape(-1, 2).mean(0), times[2 * len(pairs) :]
    n = size(shapes)
    moved = nbytes(ours.grads) + 2 * nbytes((ours.params, ours.state))
    if recipe.period > 1:
        between = 3 * nbytes(ours.grads)
        moved = (moved + (recipe.period - 1) * between) / recipe.period
    return (
        f"{name:30} {mine * 1e3:8.3f} {peer * 1e3:8.3f} {peer / mine:6.2f} "
        f"{moved / bandwidth / mine:6.0%} {nbytes(ours.params) / n:7.1f} "
        f"{nbytes(ours.state) / n:5.1f}/{nbytes(theirs.state) / n:<5.1f}"
        f"{ours.temporaries / n:5.2f}/{theirs.temporaries / n:<6.2f}"
        f"{ours.trace:5.2f}/{theirs.trace:<6.2f}{ours.compile:5.2f}/{theirs.compile:<6.2f}"
        + "".join(f" torch fused: {t * 1e3:.3f} ms, ratio {peer / t:.2f}" for t in fused)
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES | LARGE_TREES, default=list(TREES))
    parser.add_argument(
        "--recipes", nargs="+", choices=RECIPES | FINE_TUNING, default=list(RECIPES)
    )
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=["step"])
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args(argv)
    bandwidth = copy_bandwidth(args.rounds)
    print(f"{machine()}; copy bandwidth {bandwidth / 1e9:.1f} GB/s. Pairs are adamfn/optax.")
    for tree, interface in itertools.product(args.trees, args.interfaces):
        shapes = (TREES | LARGE_TREES)[tree]()
        print(f"\n{tree}, {interface}: {size(shapes):,} parameters in {len(shapes)} leaves")
        print(
            f"{'recipe':30} {'ms':>8} {'optax ms':>8}  ratio  floor weights    state   "
            "temporaries   trace s    compile s"
        )
        for name in args.recipes:
            print(measure(name, interface, shapes, bandwidth, args.rounds), flush=True)


if __name__ == "__main__":
    main()
