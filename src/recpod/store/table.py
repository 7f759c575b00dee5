"""An open table, as users call it."""

import functools
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, TypedDict, overload

import numpy as np
from numpy.typing import ArrayLike

from recpod.errors import RecpodError, quote, suggest
from recpod.kernel_cache import frozen
from recpod.store import arguments, updates
from recpod.store.arguments import INT64
from recpod.store.chain import Chain
from recpod.store.changes import NO_KEYS
from recpod.store.kernels import lookup as kernels
from recpod.store.kernels.group import FixedArrays
from recpod.store.kernels.lookup import COMBINERS
from recpod.store.ledgers.memory import FixedLedger
from recpod.store.locks import PATIENCE
from recpod.store.spec import DTYPES

MOST_PREFETCHES = 16
_NO_MASK = np.zeros(0, bool)
_NO_WEIGHTS = frozen(np.zeros(0, np.float32))

Combiner = Literal["sum", "mean", "sqrtn"]
VectorsAndHits = tuple[np.ndarray, np.ndarray]


class TableCounters(TypedDict):
    requested: int
    defaulted: int
    tiers: dict[str, dict[str, int | None]]


class Table:
    """An embedding table, read through its tiers. `Store.add` and `Store.table` return one.

    Keys are integers of up to 64 bits, or ids as text. A table has a `name` and a `width`, and
    `len(table)` counts its rows. It is thread-safe.
    """

    def __init__(self, chain: Chain) -> None:
        self.chain, self._spec = chain, chain.spec
        self.name, self.width = chain.spec.name, chain.spec.width

    def __len__(self) -> int:
        with self.chain.steady() as ledger:
            return ledger.count

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Table {self.name} of width {self.width}>"

    @property
    def version(self) -> int:
        """The table's version. It is 0 after the import, and each update adds 1."""
        with self.chain.steady() as ledger:
            return ledger.mark.version

    @overload
    def lookup(
        self, keys: ArrayLike, *, max_norm: float | None = ..., return_found: Literal[False] = ...
    ) -> np.ndarray: ...

    @overload
    def lookup(
        self, keys: ArrayLike, *, max_norm: float | None = ..., return_found: Literal[True]
    ) -> VectorsAndHits: ...

    def lookup(
        self, keys: ArrayLike, *, max_norm: float | None = None, return_found: bool = False
    ) -> np.ndarray | VectorsAndHits:
        """Return float32 vectors of shape `keys.shape + (width,)`. A missing key gets the default.

        A vector longer than `max_norm` is scaled down to that length. With `return_found`, the
        result is a pair, whose second part says which keys exist.

            vectors, hits = table.lookup([7, 2**40], return_found=True)
        """
        flat, shape = self.flat_keys(keys)
        hits = np.empty(len(flat), bool) if return_found else _NO_MASK
        if max_norm is None:
            out = np.empty((len(flat), self.width), np.float32)
            self.chain.run(kernels.gather, flat, out, hits)
        else:
            out = self._pool(flat, hits, np.arange(len(flat) + 1), _NO_WEIGHTS, "sum", max_norm)
        if len(shape) != 1:
            out = out.reshape(*shape, self.width)
        return (out, hits.reshape(shape)) if return_found else out

    @overload
    def pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = ...,
        *,
        weights: ArrayLike | None = ...,
        combiner: Combiner = ...,
        max_norm: float | None = ...,
        return_found: Literal[False] = ...,
    ) -> np.ndarray: ...

    @overload
    def pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = ...,
        *,
        weights: ArrayLike | None = ...,
        combiner: Combiner = ...,
        max_norm: float | None = ...,
        return_found: Literal[True],
    ) -> VectorsAndHits: ...

    def pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
        combiner: Combiner = "mean",
        max_norm: float | None = None,
        return_found: bool = False,
    ) -> np.ndarray | VectorsAndHits:
        """Return one vector for each bag. Bag `i` is `keys[offsets[i]:offsets[i + 1]]`.

        `offsets` has one more entry than there are bags. Without it, the last axis of `keys` is the
        bag. The combiner `mean` divides the weighted sum by the sum of the weights, and `sqrtn`
        divides it by their L2 norm. A missing key adds the default vector. An empty bag, or a zero
        divisor, gives zeros.

            table.pooled([7, 8, 9], [0, 2, 2, 3], combiner="sum")  # three bags
        """
        flat, shape = self.flat_keys(keys)
        if offsets is not None:
            offsets = arguments.as_offsets(offsets, len(flat))
            bags: tuple[int, ...] = (len(offsets) - 1,)
        elif shape:
            bags = shape[:-1]
            offsets = np.arange(np.prod(bags, dtype=int) + 1) * shape[-1]
        else:
            raise RecpodError("pooled needs an array of keys, not one key.")
        weights = _NO_WEIGHTS if weights is None else frozen(arguments.as_weights(weights, shape))
        hits = np.empty(len(flat), bool) if return_found else _NO_MASK
        out = self._pool(flat, hits, offsets, weights, combiner, max_norm)
        out = out.reshape(*bags, self.width)
        return (out, hits.reshape(shape)) if return_found else out

    def prefetch(self, keys: ArrayLike) -> Future[None]:
        """Load these keys into the first tier in the background. It blocks if 16 calls wait."""
        flat = self.flat_keys(keys)[0].copy()
        pool, room = _prefetcher(os.getpid())
        if not room.acquire(timeout=PATIENCE):
            raise RecpodError(f"{MOST_PREFETCHES} prefetches have waited {PATIENCE:g} seconds.")
        future = pool.submit(self.chain.prefetch, flat)
        future.add_done_callback(lambda _: room.release())
        return future

    def upsert(self, keys: ArrayLike, vectors: ArrayLike, *, version: int | None = None) -> int:
        """Write these rows at once, and return the table's version when they are durable.

        With `version`, the update is that version of the table: repeating it changes nothing, and
        one that skips a version is an error.
        """
        return updates.commit(self.chain, updates.checked(self._spec, keys, vectors), version)

    def delete(self, keys: ArrayLike, *, version: int | None = None) -> int:
        """Delete these keys, and return the table's version. `version` is as for `upsert`.

        A key that does not exist is not an error.
        """
        update = updates.checked(self._spec, NO_KEYS, (), deleted=keys)
        return updates.commit(self.chain, update, version)

    def counters(self) -> TableCounters:
        """How many keys were `requested` and `defaulted` since this process opened the table.

        Each of `tiers` has the keys `requested`, `unique`, `hit`, `missed`, `stale` and `down`.
        """
        counts = self.chain.counts
        tiers = {name: tier.report() for name, tier in counts.items()}
        requested = next(iter(tiers.values()))["requested"] or 0
        defaulted = self.chain.defaulted + sum(int(tier.grouped[0]) for tier in counts.values())
        return {"requested": requested, "defaulted": defaulted, "tiers": tiers}

    def info(self) -> dict[str, Any]:
        """Describe the table, with the `rows`, `capacity` and `bytes` of the tiers in
        front of it."""
        with self.chain.steady() as ledger:
            state = {"rows": ledger.count, "version": ledger.mark.version}
            tiers = {tier.name: tier.describe() for tier in self.chain.tiers}
        return {"name": self.name, **state, **self._spec.to_json(), "tiers": tiers}

    def close(self) -> None:
        """Free the table's memory in this process. The stored rows stay."""
        self.chain.close()

    def flat_keys(self, keys: ArrayLike) -> tuple[np.ndarray, tuple[int, ...]]:
        """The keys as the read-only int64 vector that kernels take, and their shape."""
        if type(keys) is not np.ndarray or keys.dtype is not INT64:
            keys = arguments.as_keys(keys)
        flat = keys.ravel() if self._spec.key_bytes == 8 else self._spec.canonical(keys.ravel())
        flat.setflags(write=False)  # of a view or a copy, and never of the caller's array
        return flat, keys.shape

    def fixed_arrays(self) -> FixedArrays | None:
        """For a `Group`, which reads a table by itself if it never changes and has no tiers."""
        ledger, spec = self.chain.ledger, self._spec
        if self.chain.tiers or not isinstance(ledger, FixedLedger):
            return None
        index, rows, _, _ = ledger.direct()
        return FixedArrays(index, rows, DTYPES.index(spec.dtype), np.array(spec.default, "f4"))

    def count_with(self, tally: np.ndarray) -> None:
        """Include a `Group`'s misses and hits in the counters."""
        self.chain.counts[self.chain.ledger.tier].grouped = tally

    def _pool(
        self,
        keys: np.ndarray,
        hits: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray,
        combiner: str,
        max_norm: float | None,
    ) -> np.ndarray:
        if combiner not in COMBINERS:
            raise RecpodError(
                f"Unknown combiner {quote(combiner)}. {suggest(str(combiner), COMBINERS)}"
            )
        limit = arguments.as_max_norm(max_norm)
        out = np.empty((len(offsets) - 1, self.width), np.float32)
        self.chain.run(
            kernels.pool, keys, out, hits, offsets, weights, COMBINERS.index(combiner), limit
        )
        return out


@functools.cache
def _prefetcher(process: int) -> tuple[ThreadPoolExecutor, threading.Semaphore]:
    """One for each process id, because a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(2, "recpod prefetch"), threading.Semaphore(MOST_PREFETCHES)
