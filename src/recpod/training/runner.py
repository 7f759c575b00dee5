"""Running steps back to back, with their input prepared on another thread."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from recpod.errors import TrainingDivergedError
from recpod.training.step import DeviceBatch, Stepper, StepReport, TrainState

_BATCHES_AHEAD = 3


def run_steps(
    stepper: Stepper,
    state: TrainState,
    until: int,
    on_step: Callable[[int, float, int], None],
    pause: Callable[[], bool] = lambda: False,
) -> TrainState:
    """Advance to step `until`, calling `on_step(step, loss, targets)` as each step ends.

    Once `pause()` is true on any host, all return at one step. A step's report is read one step
    late, so the device never waits for the host. Every loss has been found finite on return.
    """
    running: deque[tuple[int, StepReport]] = deque()

    def finish_oldest() -> bool:
        """Wait for the oldest running step, and return whether any host asked for a pause."""
        step, report = running.popleft()
        loss = float(report.loss)
        if not math.isfinite(loss):
            raise TrainingDivergedError(
                f"The loss became {loss} at step {step}, and nothing after the last checkpoint was "
                "saved. Train a new run with a lower train.learning_rate and "
                "train.table_learning_rate."
            )
        on_step(step, loss, int(report.targets))
        return bool(report.paused)

    steps = range(int(state["step"]), until)
    hosts = stepper.devices.hosts
    for step, batch in zip(steps, _prefetched(stepper, steps), strict=True):
        hosts.step = step
        state, report = stepper.step(state, batch, pause())
        running.append((step + 1, report))
        if len(running) > 1 and finish_oldest():
            break
    while running:
        finish_oldest()
    hosts.step = None
    return state


def _prefetched(stepper: Stepper, steps: range) -> Iterator[DeviceBatch]:
    with ThreadPoolExecutor(1, "recpod-input") as pool:
        ahead = deque(pool.submit(stepper.batch, step) for step in steps[:_BATCHES_AHEAD])
        for step in steps[_BATCHES_AHEAD:]:
            ahead.append(pool.submit(stepper.batch, step))
            yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
