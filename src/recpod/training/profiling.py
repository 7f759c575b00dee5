"""`train --profile`: a trace of some steps, and which part of a step sets its pace."""

import functools
import itertools
import logging
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp

from recpod.training.feed import DeviceBatch
from recpod.training.run_folder import RunFolder, write_json
from recpod.training.runner import run_steps
from recpod.training.step import StepFunction, Stepper, StepReport, TrainState

log = logging.getLogger(__name__)

FOLDER = "profile"
_STEPS = 10
_ADVICE = {
    "input": "the host prepares batches more slowly than the devices take them",
    "lookup": "fetching and updating table rows takes longer than the model",
    "compute": "the model takes longer than its tables and its input",
}


def profile(stepper: Stepper, run: RunFolder) -> dict[str, Any]:
    """It works on a state of its own, so the run's result is the same without it."""
    hosts, size = run.hosts, stepper.feeder.steps_per_call
    calls = (range(first, first + size) for first in itertools.count(0, size))
    tables_only = functools.partial(_tables_only, stepper)
    with ThreadPoolExecutor(stepper.feeder.threads) as pool:
        state, batch = stepper.init(), stepper.feeder.feed(next(calls), pool).result()
        input_seconds = _median_seconds(lambda: stepper.feeder.feed(next(calls), pool).result())

    def advance(function: StepFunction | None = None) -> TrainState:
        nonlocal state
        state, _ = stepper.step(state, batch, function=function)
        return state

    by_call = input_seconds, _median_seconds(advance), _median_seconds(lambda: advance(tables_only))
    on_this_host = [seconds / size for seconds in by_call]
    del state
    state = stepper.init()
    with jax.profiler.trace(run.files.local / FOLDER):
        run_steps(stepper, state, _STEPS, lambda *_: None)
    by_host = hosts.gather("profiling", on_this_host)
    feeding, step, lookup = (max(times) for times in zip(*by_host, strict=True))
    seconds = {"input": feeding, "lookup": lookup, "compute": max(step - lookup, 0), "step": step}
    # Input is prepared while the devices work, so it is the limit only if it outlasts a step.
    if feeding > step:
        limit = "input"
    elif 2 * lookup > step:
        limit = "lookup"
    else:
        limit = "compute"
    summary = {"limit": limit, "seconds": seconds}
    if hosts.rank == 0:
        run.files.publish(FOLDER)
        write_json(run.files, f"{FOLDER}/summary.json", summary)
    times = ", ".join(f"{name} {1000 * value:,.1f} ms" for name, value in seconds.items())
    log.info(f"Profile: {times}. The limit is {limit}: {_ADVICE[limit]}.")
    log.info(f"The trace of {_STEPS} steps is in {run.files}/{FOLDER}, for XProf or Perfetto.")
    return summary


def _tables_only(
    stepper: Stepper, state: TrainState, batch: DeviceBatch, pause: jax.Array
) -> tuple[TrainState, StepReport]:
    """The step without its model. `pause` is 0 here, and serves as the learning rate."""
    vectors = stepper.backend.lookup(state["tables"], batch.prepared)
    vectors = jax.lax.optimization_barrier(vectors)  # as the model would, it needs them written
    tables = stepper.backend.update(
        state["tables"], batch.prepared, vectors, state["step"], pause[0]
    )
    zero = jnp.zeros(())
    return {**state, "tables": tables}, StepReport(zero, zero, zero)


def _median_seconds(work: Callable[[], object]) -> float:
    """A median is not swayed by the first call, which compiles."""
    times = []
    for _ in range(_STEPS + 1):
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return statistics.median(times)
