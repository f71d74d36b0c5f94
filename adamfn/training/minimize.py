"""`minimize`: check the arguments, then feed chunks to a run until something ends it."""

import math
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from adamfn.training import batches, model
from adamfn.training.lookups import Lookups
from adamfn.training.loop import Carry, Inputs, Task, compiled
from adamfn.training.result import Reason, Result, StoppedEarly
from adamfn.training.run import Run
from adamfn.transform.arguments import Count, NonNegative, checked
from adamfn.transform.averages import eval_params
from adamfn.transform.optimizer import Params, without_rate

# Ctrl-C and the progress bar wait for the chunk to end.
_CHUNK_SECONDS = 0.5


def minimize(
    loss: Callable[..., Any],
    params: Result[Params] | Params,
    opt: Any,
    data: Any = None,
    *,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    key: Any = None,
    with_key: bool = False,
    has_aux: bool = False,
    maximize: bool = False,
    validation: Any = None,
    validate_every: int | None = None,
    patience: int | None = None,
    tolerance: float | None = None,
    trajectory: bool = False,
    lookups: Lookups | None = None,
    progress: bool = True,
) -> Result[Params]:
    """Train `params` in a compiled loop.

    Ctrl-C or a loss that is not finite ends the run with a `StoppedEarly` warning. The result
    then holds the last good weights and state.

    Args:
        loss: `loss(params)`, or with data `loss(params, batch)`. It returns a scalar.
        params: Any tree; its floating-point leaves are trained. Or a `Result`, to continue it.
        opt: Any optax transform.
        data: A tree of arrays with one example a row, or an iterable of batches.
        steps: How many steps to take.
        epochs: Instead of `steps`, how many times to go through the data.
        batch_size: None for full-batch descent, 1 for stochastic, more for mini-batches.
        key: A JAX key or an integer seed, for shuffling and for `with_key`.
        with_key: Pass `loss` a new random key at each step, as its last argument.
        has_aux: `loss` returns `(value, aux)`, and the result keeps each step's `aux`.
        maximize: Ascend instead. Higher validation results are then the better ones.
        validation: Held-out data for `loss`, or a function from the weights to a score.
        validate_every: Steps between validations: by default an epoch of mini-batches, else 100.
        patience: Stop after this many validations in a row that do not beat the best.
        tolerance: Stop when the gradient's global norm is at most this.
        trajectory: Keep the weights of every step.
        lookups: Maps a batch to the rows that it reads, as for `value_and_sparse_grad`.
        progress: Show a progress bar, on a terminal or in a notebook.
    """
    if (steps is None) == (epochs is None):
        raise ValueError("Pass either steps or epochs, but not both.")
    counts = {"steps": steps, "epochs": epochs, "batch_size": batch_size}
    counts |= {"validate_every": validate_every, "patience": patience}
    steps, epochs, batch_size, validate_every, patience = (
        None if x is None else int(checked(name, x, Count)) for name, x in counts.items()
    )
    tolerance = checked("tolerance", tolerance, NonNegative | None)
    _require("data", data, epochs=epochs, batch_size=batch_size, lookups=lookups)
    _require("validation", validation, validate_every=validate_every, patience=patience)
    if not (hasattr(opt, "init") and hasattr(opt, "update")):
        raise TypeError(f"opt must be an optimizer, such as adamfn.adam(1e-3), got {opt!r}.")

    start = params if isinstance(params, Result) else _beginning(params, opt, key, trajectory)
    kept = {"trajectory": start.trajectory is not None, "has_aux": start.aux is not None}
    if start.steps and kept != {"trajectory": trajectory, "has_aux": has_aux}:
        raise ValueError(f"To continue this result, pass what it was made with: {kept}.")
    if key is not None and not np.array_equal(_key_data(key), start.key):
        raise ValueError("A continued run keeps its key. Pass the same one, or none.")
    source = _source(data, batch_size, epochs, start)
    if epochs and source.steps_an_epoch:
        steps = epochs * source.steps_an_epoch

    weights, rest = model.split(start.training_params)
    # If the state's average cannot be read, say so now rather than after the run.
    eval_params(start.state, weights)
    opt, rate = without_rate(opt)
    task = Task(loss, opt, lookups, maximize, has_aux, with_key, trajectory, source.last_batch)
    key = jax.random.wrap_key_data(jnp.asarray(start.key), impl="threefry2x32")
    inputs = Inputs(rest, rate, key, tolerance)
    run = Run(task, inputs, start, Carry(weights, jax.tree.map(model.strong, start.state)))
    score = None if validation is None else _scorer(validation, task, inputs)
    every = (
        validate_every or (isinstance(source, batches.Shuffled) and source.steps_an_epoch) or 100
    )

    try:
        with tqdm(total=steps, unit="step", disable=None if progress else True) as bar:
            stopped = _train(run, source, steps, score, every, patience, bar)
    except KeyboardInterrupt:
        stopped = "interrupted"
    result = run.result(stopped)
    causes = {
        "nonfinite": f"The loss or the weights are not finite at step {run.failed_at}",
        "interrupted": f"Interrupted at step {result.steps}",
        "exhausted": f"The data ran out at step {result.steps}",
    }
    if stopped in causes:
        warning = StoppedEarly(
            f"{causes[stopped]}. The result holds the weights and state after {result.steps} steps."
        )
        warning.result = result
        warnings.warn(warning, stacklevel=2)
    return result


def _train(
    run: Run,
    source: batches.Whole,
    steps: int | None,
    score: Callable[[Any], Any] | None,
    every: int,
    patience: int | None,
    bar: Any,
) -> Reason:
    end = math.inf if steps is None else run.point.step + steps
    pace = 1
    while (step := run.point.step) < end:
        began = time.perf_counter()
        until_validation = every - step % every if score else pace
        chunk = source.take(step, int(min(pace, end - step, until_validation)))
        if chunk is None:
            return "finished" if steps is None else "exhausted"
        if stopped := run.advance(chunk):
            return stopped
        pace = math.ceil(chunk.steps * _CHUNK_SECONDS / (time.perf_counter() - began))
        bar.set_postfix(loss=run.records[-1]["losses"].mean(dtype=float), refresh=False)
        bar.update(chunk.steps)
        if score and run.point.step % every == 0 and run.validate(score) >= (patience or math.inf):
            return "patience"
    return "finished"


def _require(name: str, value: Any, **dependents: Any) -> None:
    for dependent, x in dependents.items():
        if value is None and x is not None:
            raise ValueError(f"{dependent} needs {name}.")


def _key_data(key: Any) -> np.ndarray:
    """The two words of a Threefry key, whichever generator `key` is of."""
    key = jax.random.key(key) if isinstance(key, int | np.integer) else key
    words = jax.random.key_data(key)
    return np.asarray(words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32))


def _beginning(params: Any, opt: Any, key: Any, trajectory: bool) -> Result[Any]:
    weights, _ = model.split(params)
    return Result(
        params=params,
        state=opt.init(weights),
        losses=np.zeros(0, np.float32),
        stopped="finished",
        aux=None,
        trajectory=jax.tree.map(lambda x: np.asarray(x)[None], weights) if trajectory else None,
        validation_steps=np.zeros(0, int),
        validation_losses=np.zeros(0),
        best_params=None,
        training_params=params,
        key=_key_data(0 if key is None else key),
        position=(0, 0),
    )


def _source(
    data: Any, batch_size: int | None, epochs: int | None, start: Result[Any]
) -> batches.Whole:
    if data is None:
        return batches.Whole(None)
    if batches.is_stream(data, batch_size):
        if batch_size:
            raise ValueError("data already yields batches, so leave batch_size out.")
        return batches.Stream(data, epochs, start.position)
    data = batches.examples(data, "data")
    if batch_size is None or batch_size >= len(jax.tree.leaves(data)[0]):
        return batches.Whole(data)
    return batches.Shuffled(data, batch_size, start.key.tolist())


def _scorer(validation: Any, task: Task, inputs: Inputs) -> Callable[[Any], Any]:
    if callable(validation):
        return lambda weights: validation(inputs.rest.join(weights))
    held_out = batches.examples(validation, "validation")
    return lambda weights: compiled(task).evaluate(inputs.rest, weights, held_out, inputs.key)[0]
