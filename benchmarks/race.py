"""Steps and seconds to reach tuned AdamW's final validation loss.

Each contender sweeps five rates, a factor of two apart, on one seed; the sweep is extended until
the best rate lies inside it. Every run has its own schedule: a warm-up over a tenth of its
length, then a linear decay to zero. The best rate is then run on three seeds, at ever shorter
lengths, and the crossing of AdamW's loss is interpolated. Seconds exclude compilation.
"""

import argparse
import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from tasks import models
from timing import machine

import adamfn

SEEDS = 3
SHARES = [1 / 4, 1 / 3, 1 / 2, 2 / 3, 1, 3 / 2]


class Course(NamedTuple):
    task: Callable[[int], Any]
    steps: int
    batch_size: int
    rate: float
    decay: float


COURSES = {
    "transformer": Course(models.char_transformer, 1200, 16, 8e-3, 0.1),
    "convnet": Course(models.digits_convnet, 600, 32, 1.6e-2, 0.1),
    # Here a decay of 0.1 raises AdamW's loss by a quarter.
    "autoencoder": Course(models.photo_autoencoder, 2400, 256, 4e-3, 0.0),
}


def schedule(rate: Any, steps: Any) -> Callable[[Any], Any]:
    return lambda t: rate * jnp.minimum((t + 1) / (0.1 * steps), (steps - t) / (0.9 * steps))


def scheduled(factory: Any, **arguments: Any) -> Callable[..., Any]:
    def make(rate: Any, steps: Any, decay: float, task: Any) -> Any:
        routes = {}
        if factory in (adamfn.muon, adamfn.soap):
            hidden_only = factory is adamfn.muon
            routes["routing"] = adamfn.trace_routing(*task[:3], hidden_only=hidden_only)
        return factory(schedule(rate, steps), weight_decay=decay, **routes | arguments)

    return make


def optax_muon(rate: Any, weight_decay: float) -> Any:
    return optax.contrib.muon(rate, weight_decay=weight_decay, adam_weight_decay=weight_decay)


def schedule_free(b1: float) -> Callable[..., Any]:
    return lambda rate, steps, decay, task: adamfn.schedule_free_adamw(
        rate, steps // 10, b1=b1, b2=0.99, weight_decay=decay
    )


# A CPU runs the operations that a GPU would get, so only this contender's losses mean anything.
ACCELERATOR = "muon, bfloat16 products"
CONTENDERS = {
    "optax.adamw": scheduled(optax.adamw, b2=0.99),
    "optax.contrib.muon": scheduled(optax_muon),
    "muon": scheduled(adamfn.muon),
    ACCELERATOR: scheduled(adamfn.muon),
    "soap": scheduled(adamfn.soap),
    "schedule_free_adamw": schedule_free(b1=0.9),
    "the same, b1=0.98": schedule_free(b1=0.98),
    "prodigy": scheduled(adamfn.prodigy, betas=(0.9, 0.99)),
}
# These promise AdamW's loss with less tuning, not sooner.
FULL_LENGTH = ["optax.adamw", "schedule_free_adamw", "the same, b1=0.98", "prodigy"]


def runner(course: Course, make: Any) -> Callable[[float, int, int], tuple[float, float]]:
    """A function from rate, steps and seed to the validation loss and the seconds taken."""
    loss, params, *data = task = course.task(0)
    train_data, held_out = jax.device_put(data)
    size = len(jax.tree.leaves(train_data)[0])

    # The rate and the length are traced, so that a contender is compiled once.
    def train(params: Any, data: Any, rate: Any, steps: Any, seed: Any) -> Any:
        opt = make(rate, steps, course.decay, task)

        def step(t: jax.Array, carry: Any) -> Any:
            key = jax.random.fold_in(jax.random.key(seed), t)
            rows = jax.random.randint(key, (course.batch_size,), 0, size)
            grads = jax.grad(loss)(carry[0], jax.tree.map(lambda x: x[rows], data))
            return adamfn.step(opt, grads, carry[1], carry[0])

        params, state = jax.lax.fori_loop(0, steps, step, (params, opt.init(params)))
        return adamfn.eval_params(state, params)

    compiled = jax.jit(train).lower(params, train_data, 0.1, 1, 0).compile()

    @functools.cache
    def run(rate: float, steps: int, seed: int) -> tuple[float, float]:
        params = jax.block_until_ready(course.task(seed).params)
        start = time.perf_counter()
        params = jax.block_until_ready(compiled(params, train_data, rate, steps, seed))
        seconds = time.perf_counter() - start
        return float(np.nan_to_num(jax.jit(loss)(params, held_out), nan=np.inf)), seconds

    return run


def best_rate(run: Any, middle: float, steps: int) -> tuple[float, list[float]]:
    rates = [middle * 2.0**i for i in range(-2, 3)]
    while (best := min(rates, key=lambda rate: run(rate, steps, 0)[0])) in (rates[0], rates[-1]):
        rates = sorted([*rates, best / 2 if best == rates[0] else best * 2])
    return best, rates


@contextlib.contextmanager
def as_on_an_accelerator() -> Iterator[None]:
    jax.clear_caches()
    with mock.patch("jax.lax.platform_dependent", lambda *x, cpu, default: default(*x)):
        yield
    jax.clear_caches()


def compete(course: Course, name: str, target: float | None) -> dict[str, Any]:
    with as_on_an_accelerator() if name == ACCELERATOR else contextlib.nullcontext():
        run = runner(course, CONTENDERS[name])
    place = SHARES.index(1 if name in FULL_LENGTH else 1 / 2)
    rate, rates = 1.0, []
    if name != "prodigy":
        rate, rates = best_rate(run, course.rate, round(course.steps * SHARES[place]))
    points = {}
    while place in range(len(SHARES)) and place not in points:
        steps = round(course.steps * SHARES[place])
        losses, seconds = zip(*(run(rate, steps, seed) for seed in range(SEEDS)), strict=True)
        points[place] = steps, float(np.mean(losses)), float(np.median(seconds)), losses
        if target and name not in FULL_LENGTH:
            place += 1 if np.mean(losses) > target else -1
    return {"rate": rate, "rates": rates, "points": sorted(points.values())}


def summary(entry: dict[str, Any], baseline: dict[str, Any]) -> str:
    (base_steps, target, base_seconds, by_seed), points = baseline["points"][0], entry["points"]
    text = f"rate {entry['rate']:<7.3g}" + "".join(f" {x:.4g} at {n};" for n, x, *_ in points)
    if len(points) == 1:
        return f"{text} {points[0][1] / target - 1:+.1%} loss, {points[0][2]:.1f} s"
    steps, losses, seconds, _ = (column[::-1] for column in zip(*points, strict=True))
    if min(losses) > target:
        return f"{text} does not reach it"
    steps, seconds = (np.exp(np.interp(target, losses, np.log(x))) for x in (steps, seconds))
    bound = "at least " * (max(losses) < target)
    text += f" {bound}{base_steps / steps:.2f}x in steps, {base_seconds / seconds:.2f}x in time"
    if min(losses) > min(by_seed):
        return text
    steps = np.exp(np.interp(min(by_seed), losses, np.log([x[0] for x in points[::-1]])))
    return f"{text}; {base_steps / steps:.2f}x in steps to its best seed"


def draw(results: dict[str, dict[str, Any]], path: Path) -> None:
    figure, axes = plt.subplots(
        1, len(results), figsize=(11, 4), squeeze=False, layout="constrained"
    )
    for ax, (course, entries) in zip(axes[0], results.items(), strict=True):
        for name, entry in entries.items():
            ax.plot(*zip(*(point[:2] for point in entry["points"]), strict=True), "o-", label=name)
        ax.axhline(entries["optax.adamw"]["points"][0][1], color="gray", linestyle="--")
        ax.set(title=course, xlabel="steps of the run", xlim=0, ylabel="final validation loss")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--courses", nargs="+", choices=COURSES, default=list(COURSES))
    parser.add_argument("--figure", type=Path, default="race.png")
    parser.add_argument("--json", type=Path, help="also save every point here")
    args = parser.parse_args()
    print(machine())
    results: dict[str, dict[str, Any]] = {}
    for course in args.courses:
        entries = results[course] = {}
        for name in CONTENDERS:
            target = entries["optax.adamw"]["points"][0][1] if entries else None
            entries[name] = compete(COURSES[course], name, target)
            print(
                f"{course:12}{name:24}{summary(entries[name], entries['optax.adamw'])}", flush=True
            )
        if args.json:
            args.json.write_text(json.dumps(results))
    draw(results, args.figure)


if __name__ == "__main__":
    main()
