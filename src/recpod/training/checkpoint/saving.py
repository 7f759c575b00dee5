"""Writing a checkpoint, the same on any hosts: the dense state, and tables in runs of rows.

The hosts take turns at the parts, fetch each one's rows by all-to-all, and write on other threads
while training goes on. The manifest comes last, and only then do older checkpoints go.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from recpod.training.checkpoint.parts import DENSE, Parts
from recpod.training.dense import named
from recpod.training.run_folder import RunFolder
from recpod.training.step import State, Stepper

PART_BYTES = 1 << 24
_WRITERS = 4
_CPU_GB, _ACCELERATOR_GB = 0.1, 32
"""Of rows that wait to be written, by default. A CPU's tables are in the same memory."""


class Saver:
    def __init__(self, run: RunFolder, stepper: Stepper) -> None:
        self._run, self._hosts, self._stepper = run, run.hosts, stepper
        gb = _CPU_GB if stepper.devices.platform == "cpu" else _ACCELERATOR_GB
        gb = gb if stepper.hardware.checkpoint_gb is None else stepper.hardware.checkpoint_gb
        self._most_waiting = int(gb * 1e9 / PART_BYTES)
        self._threads = ThreadPoolExecutor(_WRITERS, "recpod-checkpoint")
        self._last: Future[None] | None = None

    @property
    def failed(self) -> bool:
        return bool(self._last and self._last.done() and self._last.exception())

    def save(self, state: State, record: dict[str, Any], keep: Callable[[int], bool]) -> None:
        """Returns once the state is copied. Of other steps, only those to `keep` will stay."""
        self.wait()
        stepper, step = self._stepper, int(state["step"])
        parts, waiting = Parts(self._run.files, step), deque[Future[str]]()
        dense = named({part: stepper.layout.fetch(state, part) for part in stepper.layout.shapes})
        if len(set(self._run.keepers)) > 1:  # unlike CPUs may round their copies differently
            dense = stepper.devices.broadcast(dense, 0)
        written = (
            [(DENSE, 0, self._submit(parts.write, DENSE, 0, dense))] if self._writes(0) else []
        )
        for table, (rows, row_bytes) in stepper.backend.stored.items():
            size = max(PART_BYTES // row_bytes, 1)
            own = [first for first in range(0, rows, size) if self._writes(first // size + 1)]
            for turn in range(max(self._hosts.gather("saving", len(own)))):
                span = (
                    range(own[turn], min(own[turn] + size, rows)) if turn < len(own) else range(0)
                )
                arrays = stepper.backend.dump(state["tables"], table, span)
                if span:
                    waiting.append(self._submit(parts.write, table, span.start, arrays))
                    written.append((table, span.start, waiting[-1]))
                while len(waiting) > self._most_waiting:
                    waiting.popleft().result()
        self._last = self._submit(self._commit, step, written, record, keep)

    def wait(self) -> None:
        """Until the last save is safe on every host. Raises what it met."""
        last, self._last = self._last, None
        if last:
            last.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._threads.shutdown()

    def _writes(self, part: int) -> bool:
        """If the hosts have several disks, the next host with another one writes it too."""
        keepers = self._run.keepers
        ring = [(part + ahead) % len(keepers) for ahead in range(len(keepers))]
        second = next((rank for rank in ring if keepers[rank] != keepers[ring[0]]), None)
        return self._hosts.rank in (ring[0], second)

    def _submit(self, work: Callable[..., Any], *arguments: Any) -> Future[Any]:
        def run() -> Any:
            with self._hosts.together():
                return work(*arguments)

        return self._threads.submit(run)

    def _commit(
        self, step: int, written: list[Any], record: dict[str, Any], keep: Callable[[int], bool]
    ) -> None:
        run, own = self._run, [(table, first, name.result()) for table, first, name in written]
        everyone = self._hosts.gather("writing a checkpoint", [own, record])
        parts = sorted({tuple(part) for own, _ in everyone for part in own})
        if len({part[:2] for part in parts}) < len(parts):
            raise RuntimeError("two hosts' copies of a checkpoint's part differ")
        if run.keeps:
            run.check_held()
            Parts(run.files, step).write_manifest({"record": everyone[0][1], "parts": parts})
        self._hosts.gather("writing a checkpoint")
        if run.keeps:
            for other in steps_in(run):
                if other != step and not keep(other):
                    Parts(run.files, other).remove()
            Parts(run.files, step).remove_all_but({name for *_, name in parts})
        self._hosts.gather("writing a checkpoint")


def steps_in(run: RunFolder) -> list[int]:
    """Whole or not."""
    return sorted(int(name) for name in run.files.names("checkpoints") if name.isdecimal())
