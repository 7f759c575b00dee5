"""A private copy of all of a table in RAM."""

import numpy as np

from recpod.store.changes import Mark
from recpod.store.ledgers.base import Ledger
from recpod.store.ledgers.layered import Direct
from recpod.store.ledgers.rows import NO_INDEX, NO_ROWS, MutableRows
from recpod.store.tiers.base import STALE, KeptTable, Tier


class WholeTier(Tier):
    name = "ram"
    whole = True

    def __init__(self) -> None:
        self._rows: MutableRows | None = None
        self._mark, self._count = Mark(-1, 0), 0

    def read(self, keys: np.ndarray, out: np.ndarray, mark: Mark) -> np.ndarray:
        if self._rows is None or mark != self._mark:
            return np.full(len(keys), STALE, np.uint8)
        return self._rows.read(keys, out).view(np.uint8)

    def direct(self) -> Direct | None:
        rows = self._rows
        return None if rows is None else (rows.index, rows.rows, NO_INDEX, NO_ROWS)

    def follow(self, ledger: Ledger) -> None:
        rows = self._rows
        self._rows, self.cold = None, True  # as it stays if this fails
        if rows is not None and ledger.mark != self._mark:
            update = ledger.since(self._mark)
            if update is None:
                return
            rows.apply(update)
        self._rows, self.cold = rows, rows is None
        self._mark, self._count = ledger.mark, ledger.count

    def keep(self, table: KeptTable) -> None:
        while self.cold and not table.stopping:
            with table.steady() as ledger:
                mark, count, chunks = ledger.mark, ledger.count, ledger.scan()
            wanted = (chunk for chunk in chunks if not table.stopping)
            rows = MutableRows.of(wanted, ledger.spec.row_bytes, count)
            if not table.stopping:
                with table.alone() as ledger:
                    self._rows, self._mark = rows, mark
                    self.follow(ledger)

    def describe(self) -> dict[str, int | None]:
        rows = self._rows
        if rows is None:
            return {"rows": 0, "capacity": None, "bytes": 0}
        return {
            "rows": self._count,
            "capacity": None,
            "bytes": rows.index.nbytes + rows.rows.nbytes,
        }
