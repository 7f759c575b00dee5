"""An open table, as users call it."""

import functools
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from recpod.errors import RecpodError, quote, suggest
from recpod.kernel_cache import frozen
from recpod.store import arguments, updates
from recpod.store.arguments import INT64
from recpod.store.chain import Chain
from recpod.store.changes import NO_KEYS
from recpod.store.kernels import lookup as kernels
from recpod.store.kernels.lookup import COMBINERS
from recpod.store.locks import PATIENCE

MOST_PREFETCHES = 16
_NO_MASK, _NO_WEIGHTS = np.zeros(0, bool), frozen(np.zeros(0, np.float32))


class Table:
    """Vectors by key, through the table's tiers. Any thread may call it.

    Keys are integers of up to 64 bits, or ids as text. `Store.add` and `Store.table` give one.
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
        """0 once imported, and one more for each update."""
        with self.chain.steady() as ledger:
            return ledger.mark.version

    def lookup(
        self, keys: Any, *, max_norm: float | None = None, return_found: bool = False
    ) -> Any:
        """float32 vectors of shape `keys.shape + (width,)`. An absent key gets the default.

        A vector longer than `max_norm` is scaled down to it. With `return_found` the result is
        a pair, whose second part says which keys exist.

            vectors, found = table.lookup([7, 2**40], return_found=True)
        """
        flat, shape = self.flat_keys(keys)
        found = np.empty(len(flat), bool) if return_found else _NO_MASK
        if max_norm is None:
            out = np.empty((len(flat), self.width), np.float32)
            self.chain.run(kernels.gather, flat, out, found)
        else:
            out = self._pool(flat, found, np.arange(len(flat) + 1), _NO_WEIGHTS, "sum", max_norm)
        if len(shape) != 1:
            out = out.reshape(*shape, self.width)
        return (out, found.reshape(shape)) if return_found else out

    def pooled(
        self,
        keys: Any,
        offsets: Any = None,
        *,
        weights: Any = None,
        combiner: Literal["sum", "mean", "sqrtn"] = "mean",
        max_norm: float | None = None,
        return_found: bool = False,
    ) -> Any:
        """One vector for each bag. Bag `i` is `keys[offsets[i]:offsets[i + 1]]`.

        Without `offsets`, the last axis of `keys` is the bag. `mean` divides the weighted sum by
        the sum of the weights, and `sqrtn` by their L2 norm. An absent key adds the default
        vector. An empty bag, or a zero divisor, gives zeros.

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
        own = _NO_WEIGHTS if weights is None else frozen(arguments.as_weights(weights, shape))
        found = np.empty(len(flat), bool) if return_found else _NO_MASK
        out = self._pool(flat, found, offsets, own, combiner, max_norm).reshape(*bags, self.width)
        return (out, found.reshape(shape)) if return_found else out

    def prefetch(self, keys: Any) -> Future[None]:
        """Bring these keys into the first tier, in the background. It waits if 16 are queued."""
        flat = self.flat_keys(keys)[0].copy()
        pool, room = _prefetcher(os.getpid())
        if not room.acquire(timeout=PATIENCE):
            raise RecpodError(f"{MOST_PREFETCHES} prefetches have waited {PATIENCE:g} seconds.")
        future = pool.submit(self.chain.prefetch, flat)
        future.add_done_callback(lambda _: room.release())
        return future

    def upsert(self, keys: Any, vectors: Any, *, version: int | None = None) -> int:
        """Write these rows at once, and return the table's version when they are durable.

        With `version`, the update is that version of the table: repeating it changes nothing, and
        one that skips a version is an error.
        """
        return updates.commit(self.chain, updates.checked(self._spec, keys, vectors), version)

    def delete(self, keys: Any, *, version: int | None = None) -> int:
        """Like `upsert`. A key that does not exist is no error."""
        return updates.commit(self.chain, updates.checked(self._spec, NO_KEYS, (), keys), version)

    def counters(self) -> dict[str, Any]:
        """Since this process opened it: keys `requested` and `defaulted`, and for each of `tiers`
        those `requested`, `unique`, `hit`, `missed`, `stale` and `down`."""
        tiers = {name: counts.report() for name, counts in self.chain.counts.items()}
        requested = next(iter(tiers.values()))["requested"]
        grouped = sum(int(counts.grouped[0]) for counts in self.chain.counts.values())
        return {"requested": requested, "defaulted": self.chain.defaulted + grouped, "tiers": tiers}

    def info(self) -> dict[str, Any]:
        """What the table is, and the `rows`, `capacity` and `bytes` of the tiers in front."""
        with self.chain.steady() as ledger:
            state = {"rows": ledger.count, "version": ledger.mark.version}
            tiers = {tier.name: tier.describe() for tier in self.chain.tiers}
        return {"name": self.name, **state, **self._spec.to_json(), "tiers": tiers}

    def close(self) -> None:
        """Free its memory in this process. What is stored stays."""
        self.chain.close()

    def flat_keys(self, keys: Any) -> tuple[np.ndarray, tuple[int, ...]]:
        """As the kernels take them, and their shape."""
        if type(keys) is not np.ndarray or keys.dtype is not INT64:
            keys = arguments.as_keys(keys)
        flat = keys.ravel() if self._spec.key_bytes == 8 else self._spec.canonical(keys.ravel())
        flat.setflags(write=False)  # of a view or a copy, and never of the caller's array
        return flat, keys.shape

    def _pool(
        self,
        keys: np.ndarray,
        found: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray,
        combiner: str,
        max_norm: float | None,
    ) -> np.ndarray:
        if combiner not in COMBINERS:
            raise RecpodError(
                f"Unknown combiner {quote(combiner)}. {suggest(str(combiner), COMBINERS)}"
            )
        how = COMBINERS.index(combiner), arguments.as_max_norm(max_norm)
        out = np.empty((len(offsets) - 1, self.width), np.float32)
        self.chain.run(kernels.pool, keys, out, found, offsets, weights, *how)
        return out


@functools.cache
def _prefetcher(process: int) -> tuple[ThreadPoolExecutor, threading.Semaphore]:
    return ThreadPoolExecutor(2, "recpod prefetch"), threading.Semaphore(MOST_PREFETCHES)
