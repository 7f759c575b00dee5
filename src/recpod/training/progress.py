"""Showing a run as it goes: a bar on a terminal, plain lines elsewhere, and TensorBoard events."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from datetime import timedelta

import rich.console
import rich.progress
from tensorboardX import SummaryWriter

from recpod.errors import RecpodError
from recpod.fs.folder import Folder

log = logging.getLogger(__name__)

_EVENTS = "tensorboard"
_LINE_SECONDS = 15
_LOSS_STEPS = 20


class Progress:
    """The progress of a run. This one shows nothing, and is for every host but the first."""

    def step(self, step: int, loss: float, examples: int) -> None:
        """Called after each step."""

    def validation(self, step: int, metrics: dict[str, float], best: bool) -> None:
        """Called after each validation."""

    def publish(self) -> None:
        """Copy the TensorBoard events so far to the run's folder, if that is not local."""


class _VisibleProgress(Progress):
    def __init__(
        self,
        bar: rich.progress.Progress,
        events: SummaryWriter,
        run: Folder,
        steps: range,
        per_epoch: int,
    ) -> None:
        self._run = run
        self._bar, self._events, self._steps, self._per_epoch = bar, events, steps, per_epoch
        self._task = bar.add_task("compiling", total=steps.stop, completed=steps.start)
        self._losses: list[float] = []
        self._began = self._printed = 0.0
        self._examples = 0

    def step(self, step: int, loss: float, examples: int) -> None:
        now = time.monotonic()
        timed_steps = step - self._steps.start - 1
        self._losses.append(loss)
        if not timed_steps:  # the first step's time is the compiler's
            self._began = self._printed = now
            return
        self._examples += examples
        mean = sum(self._losses) / len(self._losses)
        spent = max(now - self._began, 1e-9)
        left = timedelta(seconds=round(spent / timed_steps * (self._steps.stop - step)))
        status = (
            f"epoch {step / self._per_epoch:.1f}  loss {mean:.4f}  "
            f"{self._examples / spent:,.0f} examples/s  at most {left} left"
        )
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable and now - self._printed >= _LINE_SECONDS:
            self._printed = now
            log.info(f"step {step}/{self._steps.stop}  {status}")
        if step % _LOSS_STEPS == 0 or step == self._steps.stop:
            self._events.add_scalar("train/loss", mean, step)
            self._events.add_scalar("train/examples_per_second", self._examples / spent, step)
            self._losses.clear()

    def validation(self, step: int, metrics: dict[str, float], best: bool) -> None:
        for name, value in metrics.items():
            self._events.add_scalar(f"validation/{name.replace('@', '_at_')}", value, step)
        self._events.flush()
        scores = "  ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        log.info(
            f"epoch {step / self._per_epoch:.1f}  validation {scores}{'  best' if best else ''}"
        )

    def publish(self) -> None:
        self._events.flush()
        try:
            self._run.publish(_EVENTS)
        except RecpodError as error:
            log.warning(error)


@contextlib.contextmanager
def show_progress(run: Folder | None, steps: range, steps_per_epoch: int) -> Iterator[Progress]:
    if run is None:
        yield Progress()
        return
    bar = rich.progress.Progress(
        rich.progress.BarColumn(bar_width=None),
        rich.progress.TextColumn("{task.description}"),
        console=rich.console.Console(stderr=True),
        disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
        refresh_per_second=4,
        transient=True,
    )
    # `purge_step` makes TensorBoard forget what a killed process logged after its checkpoint.
    events = SummaryWriter(str(run.local.resolve() / _EVENTS), purge_step=steps.start + 1)
    with events, contextlib.nullcontext() if bar.disable else bar:
        progress = _VisibleProgress(bar, events, run, steps, steps_per_epoch)
        yield progress
    progress.publish()
