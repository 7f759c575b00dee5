"""HSTU's attention at one shape, forward and backward, in each way: a side of `gpu.py`."""

import math
import time
from typing import Any

import jax
import jax.numpy as jnp

from recpod.ops.attention import attention
from recpod.ops.attention_check import made_up, with_gradients
from recpod.ops.target import Target, targeting
from turns import answer

WAYS = ("kernel", "blockwise", "plain")
_SECONDS = 0.05
"""Each way is called for about this long in a round."""


class Ways:
    def __init__(self, job: dict[str, Any]) -> None:
        shape = tuple(job["shape"])
        # A row holds about two windows.
        self._inputs = jax.device_put(made_up(shape, jnp.bfloat16, job["timed"], 1 / shape[1]))
        self._programs, self._calls = {}, {}
        for way in WAYS:
            with targeting(Target("gpu", way, interpret=job["device"] == "cpu")):
                function = jax.jit(lambda *inputs: with_gradients(attention, *inputs))
                self._programs[way] = function.lower(*self._inputs).compile()
            self._seconds(way, 1)

    def round(self) -> dict[str, float]:
        """Milliseconds a call."""
        for way in WAYS:
            if way not in self._calls:
                self._calls[way] = math.ceil(_SECONDS / self._seconds(way, 1))
        return {way: 1000 * self._seconds(way, self._calls[way]) for way in WAYS}

    def finish(self) -> dict[str, int]:
        """The bytes that each way needs beside its inputs and results."""
        programs = self._programs.items()
        return {way: program.memory_analysis().temp_size_in_bytes for way, program in programs}

    def _seconds(self, way: str, calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            results = self._programs[way](*self._inputs)
        jax.block_until_ready(results)
        return (time.perf_counter() - began) / calls


if __name__ == "__main__":
    answer(Ways)
