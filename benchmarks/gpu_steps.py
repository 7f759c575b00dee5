"""recpod's HSTU or DLRM as a side of `gpu.py`."""

import itertools
import time
from typing import Any

import jax

import recpod_dlrm
import recpod_hstu
from recpod.training.runner import run_steps
from turns import answer

_KEPT_BATCHES = 100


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
        first, count = int(self._state["step"]), min(self._steps, _KEPT_BATCHES)
        began = time.perf_counter()
        batches = [self._stepper.batch(first + step) for step in range(count)]
        jax.block_until_ready(batches)
        made = time.perf_counter()
        for batch in itertools.islice(itertools.cycle(batches), self._steps):
            self._state, _ = self._stepper.step(self._state, batch)
        jax.block_until_ready(self._state)
        return {
            "input_alone_ms": 1000 * (made - began) / count,
            "step_alone_ms": 1000 * (time.perf_counter() - made) / self._steps,
        }


if __name__ == "__main__":
    answer(Trainer)
