"""Writing a checkpoint, the same on any hosts: the dense state, and tables in runs of rows.

The hosts take turns at the parts, fetch each one's rows by all-to-all, and write on other threads
while training goes on. The manifest comes last, and only then do older checkpoints go.
"""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from recpod.training.checkpoint.parts import DENSE, CheckpointFiles
from recpod.training.dense import named_leaves
from recpod.training.run_folder import RunFolder
from recpod.training.step import Stepper, TrainState

PART_BYTES = 1 << 24
_WRITERS = 4
_Result = TypeVar("_Result")
_Writing = tuple[str, int, Future[str]]
"""A part's kind, its first row, and the name that its file will have."""
_CPU_GB, _ACCELERATOR_GB = 0.1, 32
"""The default memory for rows that wait to be written. A CPU has its tables in the same memory."""


class Saver:
    def __init__(self, run: RunFolder, stepper: Stepper) -> None:
        self._run, self._stepper = run, stepper
        self._hosts = run.hosts
        gb = stepper.hardware.checkpoint_gb
        if gb is None:
            gb = _CPU_GB if stepper.devices.platform == "cpu" else _ACCELERATOR_GB
        self._most_waiting = int(gb * 1e9 / PART_BYTES)
        self._threads = ThreadPoolExecutor(_WRITERS, "recpod-checkpoint")
        self._pending: Future[None] | None = None

    @property
    def failed(self) -> bool:
        return bool(self._pending and self._pending.done() and self._pending.exception())

    def save(
        self, state: TrainState, record: Mapping[str, object], keep: Callable[[int], bool]
    ) -> None:
        """Return once the state is copied. Other steps' checkpoints stay only if `keep(step)`.

        `record` is stored in the manifest, as JSON.
        """
        self.wait()
        stepper, step = self._stepper, int(state["step"])
        parts = CheckpointFiles(self._run.files, step)
        layout = stepper.layout
        dense = named_leaves({name: layout.fetch(state, name) for name in layout.shapes})
        if len(set(self._run.keepers)) > 1:  # different CPUs may round their copies differently
            dense = stepper.devices.broadcast(dense, 0)
        writing: list[_Writing] = []
        if self._writes(0):
            writing.append((DENSE, 0, self._submit(partial(parts.write, DENSE, 0, dense))))
        waiting: deque[Future[str]] = deque()
        for bank, (rows, row_bytes) in stepper.backend.stored.items():
            size = max(PART_BYTES // row_bytes, 1)
            firsts = [first for first in range(0, rows, size) if self._writes(first // size + 1)]
            spans = [range(first, min(first + size, rows)) for first in firsts]
            # Every host must fetch rows as often as the busiest one does.
            turns = max(self._hosts.gather("saving", len(spans)))
            for span in spans + [range(0)] * (turns - len(spans)):
                arrays = stepper.backend.dump(state["tables"], bank, span)
                if span:
                    waiting.append(self._submit(partial(parts.write, bank, span.start, arrays)))
                    writing.append((bank, span.start, waiting[-1]))
                while len(waiting) > self._most_waiting:
                    waiting.popleft().result()
        self._pending = self._submit(partial(self._commit, step, writing, record, keep))

    def wait(self) -> None:
        """Wait until the last save is safe on every host, and raise any error that it met."""
        last, self._pending = self._pending, None
        if last:
            last.result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._threads.shutdown()

    def _writes(self, part: int) -> bool:
        """Whether this host writes a part: in its turn, or as the next host with another disk."""
        keepers = self._run.keepers
        ring = [(part + ahead) % len(keepers) for ahead in range(len(keepers))]
        second = next((rank for rank in ring if keepers[rank] != keepers[ring[0]]), None)
        return self._hosts.rank in (ring[0], second)

    def _submit(self, work: Callable[[], _Result]) -> Future[_Result]:
        def run() -> _Result:
            with self._hosts.together():
                return work()

        return self._threads.submit(run)

    def _commit(
        self,
        step: int,
        writing: list[_Writing],
        record: Mapping[str, object],
        keep: Callable[[int], bool],
    ) -> None:
        run = self._run
        written = [(kind, first, name.result()) for kind, first, name in writing]
        by_host = self._hosts.gather("writing a checkpoint", (written, record))
        parts = sorted({(kind, first, file) for files, _ in by_host for kind, first, file in files})
        _, first_record = by_host[0]
        if len({part[:2] for part in parts}) < len(parts):
            raise RuntimeError("two hosts' copies of a checkpoint's part differ")
        if run.keeps:
            run.check_held()
            CheckpointFiles(run.files, step).write_manifest(
                {"record": first_record, "parts": parts}
            )
        self._hosts.gather("writing a checkpoint")
        if run.keeps:
            for other in steps_in(run):
                if other != step and not keep(other):
                    CheckpointFiles(run.files, other).remove()
            CheckpointFiles(run.files, step).remove_all_but({name for *_, name in parts})
        self._hosts.gather("writing a checkpoint")


def steps_in(run: RunFolder) -> list[int]:
    """The steps that have a checkpoint's folder on this host, whether it is whole or not."""
    return sorted(int(name) for name in run.files.names("checkpoints") if name.isdecimal())
