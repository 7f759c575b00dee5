"""The training loop: steps, validation, early stopping and checkpoints."""

import contextlib
import functools
import logging
import operator
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field

from recpod.errors import TrainingStoppedError
from recpod.training.checkpoint.restoring import find_checkpoints, restore
from recpod.training.checkpoint.saving import Saver
from recpod.training.progress import Progress, show_progress
from recpod.training.run_folder import RunFolder
from recpod.training.runner import run_steps
from recpod.training.settings import TrainConfig
from recpod.training.step import Stepper, TrainedModel, TrainState
from recpod.training.stopping import StopRequest

log = logging.getLogger(__name__)

_LOSS_POINTS = 100

Validate = Callable[[TrainedModel], dict[str, float]]
"""Validation metrics. The first one is watched, and higher is better."""


@dataclass
class LoopRecord:
    """What the loop knows beyond the state. It is saved with each checkpoint."""

    step: int = 0
    best_step: int = 0
    best_score: float = -1.0
    stale: int = 0  # validations since the best one
    seconds: float = 0.0
    step_seconds: float = 0.0  # without compiling, validating and saving
    examples: int = 0  # in those seconds
    losses: list[list[float]] = field(default_factory=list)  # [last step, sum, number of steps]
    scores: list[list[float]] = field(default_factory=list)  # [step, validation score]


Review = Callable[[LoopRecord, int], None]
"""It is given the record and the last step after each validation, and may raise to end the run."""


def fit(
    stepper: Stepper,
    validate: Validate | int,
    config: TrainConfig,
    run: RunFolder,
    stop: StopRequest,
    review: Review | None = None,
) -> tuple[TrainState, LoopRecord, int]:
    """The state that validated best, the record, and the step that this job began from.

    With a number in place of `validate`, it takes so many steps and keeps the last state.
    The hosts' clocks and signals differ, so each choice that rests on one is first shared.
    """
    assert config.validate_every and config.patience
    hosts = run.hosts
    last = stepper.total_steps if callable(validate) else validate
    with contextlib.ExitStack() as stack:
        saver = stack.enter_context(contextlib.closing(Saver(run, stepper)))
        state, record = _start_or_resume(stepper, run, saver)
        first = record.step
        began = time.monotonic() - record.seconds
        stack.enter_context(stop.deferred())
        events = run.files if hosts.rank == 0 else None
        progress = stack.enter_context(
            show_progress(events, range(first, last), stepper.steps_per_epoch)
        )
        save_at = time.monotonic() + config.checkpoint_seconds

        def pause() -> bool:
            return stop.requested or saver.failed or time.monotonic() >= save_at

        while record.step < last and record.stale < config.patience:
            until = min((record.step // config.validate_every + 1) * config.validate_every, last)
            on_step = _step_recorder(record, progress, last, stepper.feeder.steps_per_call)
            state = run_steps(stepper, state, until, on_step, pause)
            if record.step == until and callable(validate):
                metrics = hosts.gather("validation", validate(stepper.trained(state)))[0]
                _record_validation(metrics, record, progress)
                if review:
                    review(record, last)
            elif record.step == last:
                record.best_step = last
            record.seconds = time.monotonic() - began
            by_host = hosts.gather("a pause", (pause(), stop.requested))
            due, stopped = zip(*by_host, strict=True)
            ended = record.step == last or record.stale >= config.patience
            if ended or record.step == record.best_step or any(due) or any(stopped):
                saver.save(
                    state, asdict(record), keep=functools.partial(operator.eq, record.best_step)
                )
                progress.publish()
                save_at = time.monotonic() + config.checkpoint_seconds
            if any(stopped):
                saver.wait()
                where = f" to {hosts.name(stopped.index(True))}" if hosts.count > 1 else ""
                raise TrainingStoppedError(
                    f"Saved step {record.step} and stopped, on SIGTERM{where}. Repeat the command "
                    "to resume."
                )
        saver.wait()
    if record.step < last:
        log.info(f"Stopped early: {config.patience} validations in a row brought no gain.")
    if record.best_step != record.step:
        state = restore(run, stepper, find_checkpoints(run)[record.best_step], state)
    return state, record, first


def _start_or_resume(
    stepper: Stepper, run: RunFolder, saver: Saver
) -> tuple[TrainState, LoopRecord]:
    """Resume from the newest checkpoint. One that lost a copy with a host is written again."""
    checkpoints = find_checkpoints(run)
    if not checkpoints:
        return stepper.init(), LoopRecord()
    record = LoopRecord(**checkpoints[max(checkpoints)].record)
    log.info(f"Resuming from step {record.step}.")
    needed = sorted(checkpoints.keys() & {record.best_step, record.step})
    state = None
    for step in needed:
        checkpoint = checkpoints[step]
        lost_a_copy = checkpoint.copies() < min(len(set(run.keepers)), 2)
        if lost_a_copy or step == record.step:
            state = restore(run, stepper, checkpoint, state)
            if lost_a_copy:
                saver.save(state, checkpoint.record, keep=lambda other: other in needed)
    assert state
    return state, record


def _step_recorder(
    record: LoopRecord, progress: Progress, last: int, steps_per_call: int
) -> Callable[[int, float, int], None]:
    """The clock starts when the first call's losses arrive, so the time is the device's."""
    previous, first_call_end = 0.0, record.step + steps_per_call

    def on_step(step: int, loss: float, targets: int) -> None:
        nonlocal previous
        now = time.monotonic()
        if step > first_call_end:
            record.step_seconds += now - previous
            record.examples += targets
        previous, record.step = now, step
        if not record.losses or record.losses[-1][2] * _LOSS_POINTS >= last:
            record.losses.append([0, 0.0, 0])
        _, total, count = record.losses[-1]
        record.losses[-1] = [step, total + float(loss), count + 1]
        progress.step(step, loss, targets)

    return on_step


def _record_validation(metrics: dict[str, float], record: LoopRecord, progress: Progress) -> None:
    score = next(iter(metrics.values()))
    record.stale += 1
    record.scores.append([record.step, score])
    if not record.best_step or score > record.best_score:
        record.best_step, record.best_score, record.stale = record.step, score, 0
    progress.validation(record.step, metrics, best=not record.stale)
