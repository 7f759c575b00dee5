"""A bank that lies on the host, of which the devices see one step's rows at a time."""

import functools
import itertools
import mmap
import os
import shutil
import tempfile
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from recpod.distributed.devices import COPIED, SPLIT, Devices
from recpod.embedding.banks.stack import Stack, StackState, take
from recpod.errors import TooLargeError
from recpod.keys.index import distinct
from recpod.keys.mapped import fetch_ahead
from recpod.messages import size_text

_BYTES_AT_ONCE = 1 << 22
_NO_ROWS = np.zeros(0, np.int32)


class StagingWindow:
    """The state is a stack of `size` rows, alike on each device. `enter` puts a step's rows there.

    The host never waits for the step that is running. Rows that the next one shares with it are
    handed on within the device, and its results are written back a step later. On the host, all of
    a row's columns lie side by side as 32-bit words, so that a row costs one read.
    """

    def __init__(self, whole: Stack, size: int, devices: Devices, folder: str | None) -> None:
        self.stack = replace(whole, rows=size)
        self._whole = whole
        self._devices, self._folder = devices, folder
        ends = np.cumsum([width for width, _ in whole.columns.values()]).tolist()
        spans = [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
        self._spans = dict(zip(whole.columns, spans, strict=True))
        self._words = np.zeros((0, ends[-1]), np.int32)
        self._chunk = min(whole.rows, max(_BYTES_AT_ONCE // whole.row_bytes, 1))
        self._swap_rows = 1  # each way in a step. It only grows, so few shapes are compiled
        self._resident = _NO_ROWS  # the bank rows that the devices have
        self._changed = False  # whether the host's copy of those is out of date
        self._leaving: tuple[np.ndarray, jax.Array] | None = None
        self._empty = devices.per_device(self.stack.empty, (), SPLIT)
        self._swap = devices.per_device(
            self._swapped, (SPLIT, COPIED, COPIED), SPLIT, donate_argnums=0
        )
        self._pack = devices.per_device(functools.partial(self._packed, rows=size), SPLIT, SPLIT)
        self._random_chunk = jax.jit(
            lambda seed, first: whole.random(seed, first + jnp.arange(self._chunk))
        )
        self._read = jax.jit(
            lambda words, step: whole.read(self._unpacked(words), step, jnp.arange(len(words)))
        )

    def init(self, seed: jax.Array) -> StackState:
        """Fill the host's rows with the vectors that `Stack.init` gives."""
        self._resident = _NO_ROWS
        self._changed = False
        self._leaving = None
        self._words = self._words[:0].copy()  # the old rows may not fit beside the new
        self._words = _zeros(self._whole.rows, self._words.shape[1], self._folder)
        for first in range(0, len(self._words), self._chunk):
            weights = self._words[first : first + self._chunk, : self._whole.width]
            weights[:] = np.asarray(self._random_chunk(seed, first))[: len(weights)].view(np.int32)
        return dict(self._empty())

    def prefetch(self, rows: np.ndarray) -> None:
        fetch_ahead(self._words, rows)

    def enter(self, state: StackState, rows: np.ndarray) -> StackState:
        """The state with these distinct rows first. It consumes the old one."""
        self._write_back()
        if len(rows) > self._swap_rows:
            self._swap_rows = min(len(rows) * 9 // 8, self.stack.rows)
        _, inverse = distinct(np.concatenate([self._resident, rows]))
        old_slots = inverse[len(self._resident) :]
        sources = np.full(self._swap_rows, -1, np.int32)
        sources[: len(rows)] = np.where(old_slots < len(self._resident), old_slots, -1)
        arriving = np.empty((self._swap_rows, self._words.shape[1]), np.int32)
        np.take(self._words, rows, axis=0, out=arriving[: len(rows)], mode="clip")
        state, leaving = self._swap(state, sources, arriving)
        leaving = leaving.addressable_data(0)
        leaving.copy_to_host_async()
        self._leaving = self._resident, leaving
        self._resident = rows
        self._changed = True
        return state

    def vectors(self, state: StackState, step: int, rows: np.ndarray) -> np.ndarray:
        self._flush(state)
        self.prefetch(rows)
        if not self._whole.average:
            return self._words[rows, : self._whole.width].view(np.float32)
        out = np.empty((len(rows), self._whole.width), np.float32)
        for first in range(0, len(rows), self._chunk):
            chunk_rows = rows[first : first + self._chunk]
            vectors = self._read(self._words[np.resize(chunk_rows, self._chunk)], np.int32(step))
            out[first : first + self._chunk] = np.asarray(vectors)[: len(chunk_rows)]
        return out

    def stored(self, state: StackState, rows: np.ndarray) -> dict[str, np.ndarray]:
        self._flush(state)
        return {
            name: np.ascontiguousarray(self._words[rows, self._spans[name]]).view(kind)
            for name, (_, kind) in self._whole.columns.items()
        }

    def overwrite(
        self, state: StackState, rows: np.ndarray, values: dict[str, np.ndarray]
    ) -> StackState:
        self._flush(state)
        self._resident = _NO_ROWS
        for name, new in values.items():
            _, dtype = self._whole.columns[name]
            array: np.ndarray = self._words[:, self._spans[name]].view(dtype)
            array[rows, : new.shape[1]] = new
        return state

    def _flush(self, state: StackState) -> None:
        self._write_back()
        if self._changed:
            self._leaving = self._resident, self._pack(state)
            self._changed = False
            self._write_back()

    def _write_back(self) -> None:
        if self._leaving:
            rows, words = self._leaving
            self._leaving = None
            self._words[rows] = np.asarray(words.addressable_data(0))[: len(rows)]

    def _swapped(
        self, state: StackState, sources: jax.Array, words: jax.Array
    ) -> tuple[StackState, jax.Array]:
        leaving = self._packed(state, len(sources))
        new = self._unpacked(jnp.where(sources[:, None] < 0, words, take(leaving, sources)))
        return {name: state[name].at[: len(sources)].set(new[name]) for name in state}, leaving

    def _packed(self, state: StackState, rows: int) -> jax.Array:
        return jnp.concatenate([state[name][:rows].view(jnp.int32) for name in self._spans], 1)

    def _unpacked(self, words: jax.Array) -> StackState:
        columns = self._whole.columns.items()
        return {name: words[:, self._spans[name]].view(kind) for name, (_, kind) in columns}


def check_room(needed: int, folder: str | None) -> None:
    if folder is None:
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        where, remedy = "this host has", "Set hardware.embedding=disk"
    else:
        room = shutil.disk_usage(folder).free
        where = f"{folder} has room for"
        remedy = "Set hardware.table_folder to a larger disk"
    if needed > room:
        raise TooLargeError(
            f"The tables need {size_text(needed)}, and {where} {size_text(room)}. {remedy}, or "
            "shrink them with train.average=0 or train.table_optimizer=rowwise_adagrad.",
            needed,
        )


def _zeros(rows: int, width: int, folder: str | None) -> np.ndarray:
    """The file has no name, so nothing is left of it however the process ends."""
    if folder is None:
        return np.zeros((rows, width), np.int32)
    size = 4 * rows * width
    check_room(size, folder)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(size)
        if hasattr(os, "posix_fallocate"):  # a disk that fills up under a mapping kills its writer
            os.posix_fallocate(file.fileno(), 0, size)
        pages = mmap.mmap(file.fileno(), size)
    pages.madvise(mmap.MADV_RANDOM)
    return np.frombuffer(pages, np.int32).reshape(rows, width)
