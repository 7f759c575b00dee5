"""Running steps back to back, with their input prepared on other threads."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax

from recpod.errors import TrainingDivergedError
from recpod.training.feed import CallInput
from recpod.training.step import Stepper, StepReport, TrainState

_CALLS_AHEAD = 3


def run_steps(
    stepper: Stepper,
    state: TrainState,
    until: int,
    on_step: Callable[[int, float, int], None],
    pause: Callable[[], bool] = lambda: False,
) -> TrainState:
    """Advance to step `until`, calling `on_step(step, loss, targets)` for each step that ended.

    Once `pause()` is true on any host, all return at one step. A call's report is read one call
    late, so the device never waits for the host. Every loss has been found finite on return.
    """
    running: deque[tuple[range, StepReport]] = deque()

    def finish_oldest() -> bool:
        """Wait for the oldest running call, and return whether any host asked for a pause."""
        steps, report = running.popleft()
        losses, targets, paused = (array.ravel().tolist() for array in jax.device_get(report))
        for step, loss, count in zip(steps, losses, targets, strict=False):
            if not math.isfinite(loss):
                raise TrainingDivergedError(
                    f"The loss became {loss} at step {step + 1}, and nothing after the last "
                    "checkpoint was saved. Train a new run with a lower train.learning_rate and "
                    "train.table_learning_rate."
                )
            on_step(step + 1, loss, int(count))
        return any(paused)

    all_steps, size = range(int(state["step"]), until), stepper.feeder.steps_per_call
    calls = [all_steps[first : first + size] for first in range(0, len(all_steps), size)]
    hosts = stepper.devices.hosts
    for steps, batches in zip(calls, _prefetched(stepper, calls), strict=True):
        hosts.step = steps.start
        state, report = stepper.step(state, batches, pause())
        running.append((steps, report))
        if len(running) > 1 and finish_oldest():
            break
    while running:
        finish_oldest()
    hosts.step = None
    return state


def _prefetched(stepper: Stepper, calls: Sequence[range]) -> Iterator[CallInput]:
    with ThreadPoolExecutor(stepper.feeder.threads, "recpod-input") as pool:
        ahead = deque(stepper.feeder.feed(steps, pool) for steps in calls[:_CALLS_AHEAD])
        for steps in calls[_CALLS_AHEAD:]:
            ahead.append(stepper.feeder.feed(steps, pool))
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
