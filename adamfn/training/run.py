"""A run in progress: launches chunks, keeps their records, and steps back after a failure."""

import bisect
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from adamfn.training.batches import Chunk
from adamfn.training.loop import CONVERGED, NONFINITE, Carry, Inputs, Outcome, Task, compiled
from adamfn.training.result import Reason, Result
from adamfn.transform.averages import eval_params


class Launch(NamedTuple):
    """One call of the loop. The loop is deterministic, so any part of it can be run again.

    Attributes:
        first: The run's step that is the chunk's step 0.
        start: The run's step that `carry` comes before.
    """

    chunk: Chunk
    first: int
    start: int
    carry: Carry


class Point(NamedTuple):
    """Where a run stands. It is replaced as a whole, so Ctrl-C never finds it half changed."""

    step: int
    carry: Carry
    position: tuple[int, int]


class Run:
    """The steps taken since `start`. `failed_at` is the step at which a failure showed."""

    def __init__(self, task: Task, inputs: Inputs, start: Result[Any], carry: Carry) -> None:
        self.task, self.inputs, self.start = task, inputs, start
        self.point = Point(start.steps, carry, start.position)
        self.launches: list[Launch] = []
        self.records: list[dict[str, Any]] = []
        self.validations: list[tuple[int, float]] = []
        self.best, self.since_best = math.inf, 0
        for step, score in zip(start.validation_steps, start.validation_losses, strict=True):
            self._note(step, score)
        self.best_params = start.best_params
        self.failed_at = 0

    def advance(self, chunk: Chunk) -> Reason | None:
        """Take the chunk's steps, unless one of them ends the run."""
        first = self.point.step
        while self.point.step < first + chunk.steps:
            launch = Launch(chunk, first, self.point.step, self.point.carry)
            self.launches = [*self.launches[-1:], launch]
            outcome = self._call(launch, first + chunk.steps)
            end, status, records, has_nan = jax.device_get(outcome[1:])
            step = first + int(end)
            taken = slice(step - launch.start)
            self.records.append(jax.tree.map(lambda x, taken=taken: x[taken].copy(), records))
            if status == CONVERGED:
                self.point = self._point(step)
                return "tolerance"
            if status == NONFINITE or has_nan:
                self.failed_at = step
                self.point = self._point(self._last_good(step))
                return "nonfinite"
            self.point = self._point(step, outcome.carry)
        return None

    def _call(self, launch: Launch, end: int) -> Outcome:
        chunk, first, start, carry = launch
        bounds = map(np.int32, (first, start - first, end - first))
        return compiled(self.task).run(self.inputs, carry, chunk[1:4], *bounds)

    def _launch_of(self, step: int) -> Launch:
        return self.launches[-1 if step >= self.launches[-1].start else 0]

    def _replay(self, step: int) -> Outcome:
        return self._call(self._launch_of(step), step)

    def _point(self, step: int, carry: Carry | None = None) -> Point:
        launch = self._launch_of(step)
        positions = launch.chunk.positions
        position = positions[step - launch.first] if positions else (0, 0)
        return Point(step, carry or self._replay(step).carry, position)

    def _last_good(self, step: int) -> int:
        """The last step whose weights hold no NaN and are not to blame for the failure."""
        earliest = self.launches[0].start
        if step > earliest:
            # If these weights do well on the batch before, the fault is in the data.
            before = self._launch_of(step - 1)._replace(
                start=step - 1, carry=self._replay(step).carry
            )
            step -= int(self._call(before, step).status == NONFINITE)
        later = range(earliest + 1, step + 1)
        return earliest + bisect.bisect(later, False, key=lambda k: bool(self._replay(k).has_nan))

    def weights(self) -> Any:
        return eval_params(self.point.carry.state, self.point.carry.weights)

    def validate(self, score: Callable[[Any], Any]) -> int:
        """Score the current weights. Returns how many validations ago the best one was."""
        weights = self.weights()
        self._note(self.point.step, float(score(weights)))
        if not self.since_best:
            self.best_params = self.inputs.rest.join(weights)
        return self.since_best

    def _note(self, step: int, score: float) -> None:
        self.validations.append((step, score))
        signed = -score if self.task.maximize else score
        self.since_best = 0 if signed < self.best else self.since_best + 1
        self.best = min(self.best, signed)

    def result(self, stopped: Reason) -> Result[Any]:
        step, carry, position = self.point

        def history(name: str, length: int) -> Any:
            earlier = getattr(self.start, name)
            parts = [earlier, *(record[name] for record in self.records)]
            parts = [x for x in parts if x is not None] or [None]
            return jax.tree.map(lambda *xs: np.concatenate(xs)[:length], *parts)

        validations = [x for x in self.validations if x[0] <= step]
        return dataclasses.replace(
            self.start,
            params=self.inputs.rest.join(self.weights()),
            training_params=self.inputs.rest.join(carry.weights),
            state=carry.state,
            stopped=stopped,
            losses=history("losses", step),
            aux=history("aux", step),
            trajectory=history("trajectory", step + 1),
            validation_steps=np.array([at for at, _ in validations], int),
            validation_losses=np.array([x for _, x in validations], float),
            best_params=self.best_params,
            position=position,
        )
