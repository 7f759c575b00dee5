"""recpod's HSTU or DLRM as a side of `gpu.py`."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

import recpod_dlrm
import recpod_hstu
from recpod.training.runner import run_steps
from turns import answer

_KEPT_CALLS = 12


class Trainer:
    def __init__(self, job: dict[str, Any]) -> None:
        self._steps, self._task = job["steps"], None
        if job["model"] == "hstu":
            self._stepper, self._task = recpod_hstu.make_stepper(job)
        else:
            self._stepper = recpod_dlrm.make_stepper(job)
        self._state = self._stepper.init()
        self._run(job["warmup"])

    def round(self) -> dict[str, float]:
        """As `recpod train` runs them: the host makes each batch, and reads each loss."""
        began = time.perf_counter()
        examples = self._run(self._steps)
        seconds = time.perf_counter() - began
        return {"rate": examples / seconds, "step_ms": 1000 * seconds / self._steps}

    def finish(self) -> dict[str, Any]:
        result = {"version": f"jax {jax.__version__}", "loss": self._loss}
        result["precision"] = self._stepper.hardware.precision
        if memory := jax.devices()[0].memory_stats():
            result["peak_bytes"] = memory["peak_bytes_in_use"]
        if self._task:
            result["ndcg@10"] = self._task.validate(self._stepper.trained(self._state))["ndcg@10"]
        return result | self._apart()

    def _run(self, steps: int) -> int:
        counts = []

        def on_step(step: int, loss: float, targets: int) -> None:
            self._loss = loss
            counts.append(targets)

        until = int(self._state["step"]) + steps
        self._state = run_steps(self._stepper, self._state, until, on_step)
        return sum(counts)

    def _apart(self) -> dict[str, float]:
        """The time to make a batch and send it, and that of a step on batches already sent."""
        stepper, first = self._stepper, int(self._state["step"])
        size = stepper.feeder.steps_per_call
        calls = -(-self._steps // size)
        starts = [first + size * call for call in range(min(calls, _KEPT_CALLS))]
        began = time.perf_counter()
        with ThreadPoolExecutor(stepper.feeder.threads) as pool:
            fed = [stepper.feeder.feed(range(start, start + size), pool) for start in starts]
        inputs = jax.block_until_ready([each.result() for each in fed])
        made = time.perf_counter()
        for batches in itertools.islice(itertools.cycle(inputs), calls):
            self._state, _ = stepper.step(self._state, batches)
        jax.block_until_ready(self._state)
        return {
            "input_alone_ms": 1000 * (made - began) / (len(inputs) * size),
            "step_alone_ms": 1000 * (time.perf_counter() - made) / (calls * size),
        }


if __name__ == "__main__":
    answer(Trainer)
