"""The stores that this process's layers read, opened by `Init` or by a layer's first call."""

import logging
import os
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import cast

import numpy as np

from recpod.errors import RecpodError, quote, suggest
from recpod.messages import showing_logs
from recpod.store import Store, Table
from recpod.store.hps.config import Config, TableConfig, read_config
from recpod.store.kernels.lookup import COMBINERS
from recpod.store.locks import Mutex
from recpod.store.store import open_config
from recpod.store.table import Combiner
from recpod.store.tools.planning import is_config

log = logging.getLogger(__name__)
_OPENING_SECONDS = 3600.0


@dataclass
class _Opened:
    store: Store
    config: Config | None
    names: dict[str, list[str]] = field(default_factory=dict)

    def tables_of(self, model: str) -> list[str]:
        """In the order of `table_id`: the config's, or else by name."""
        if self.config:
            return [table.name for table in self.config.models.get(model, [])]
        if not self.names.get(model):
            self.names[model] = [n for n in self.store.names() if n.startswith(f"{model}/")]
        return self.names[model]

    def models(self) -> list[str]:
        names = (name.partition("/")[0] for name in self.store.names())
        return list(self.config.models if self.config else dict.fromkeys(names))


_OPENED: dict[Path | int, _Opened] = {}
_OPENING = Mutex("Initialising the parameter server")


def Init(*, global_batch_size: int = 1, ps_config_file: str | os.PathLike[str] | Store) -> str:
    """Load an HPS config, a store's folder or an open `Store`, for layers that name no config.

    A later call adds its models. A later call with the same config reads the config and its files
    again. Batches have no size limit, so `global_batch_size` is only validated.
    """
    if not isinstance(global_batch_size, int | np.integer) or global_batch_size < 1:
        raise RecpodError(f"global_batch_size must be at least 1, not {quote(global_batch_size)}.")
    with _OPENING.held(_OPENING_SECONDS):
        if isinstance(ps_config_file, Store):
            _OPENED[id(ps_config_file)] = _Opened(ps_config_file, None)
        else:
            _open(Path(ps_config_file).expanduser().resolve())
    return "OK"


def Shutdown() -> None:
    """Close what `Init` and the layers opened, and free its memory."""
    with _OPENING.held(_OPENING_SECONDS):
        while _OPENED:
            source, opened = _OPENED.popitem()
            if isinstance(source, Path):
                opened.store.close()


def _open(path: Path) -> _Opened:
    if not path.exists():
        raise RecpodError(f"ps_config_file {path} does not exist.")
    config = read_config(path) if is_config(path) else None
    with showing_logs():
        opened = _Opened(open_config(config) if config else Store(path), config)
    earlier = _OPENED.pop(path, None)  # so that the latest is last
    _OPENED[path] = opened
    if earlier:
        earlier.store.close()
    return opened


@dataclass(frozen=True)
class Reference:
    """What a layer holds of its table: names only, so that it can be saved and copied."""

    config: str
    model: str
    table_id: int | str
    width: int

    @classmethod
    def of(cls, config: object, model: object, table_id: object, width: object) -> "Reference":
        if not isinstance(config, str | os.PathLike) or not isinstance(model, str):
            raise RecpodError(
                f"ps_config_file and model_name are text, not {quote(config)} and {quote(model)}."
            )
        if not isinstance(table_id, Integral | str) or not isinstance(width, Integral):
            raise RecpodError("table_id is a number or a table's name, and emb_vec_size a number.")
        table = table_id if isinstance(table_id, str) else int(table_id)
        return cls(os.fspath(config), model, table, int(width))

    def table(self) -> Table:
        opened = self._opened()
        table = opened.store.table(self._name(opened))
        if table.width != self.width:
            raise RecpodError(f"emb_vec_size is {self.width}, and {table.name} has {table.width}.")
        return table

    def settings(self) -> TableConfig | None:
        opened = self._opened()
        tables = opened.config.tables if opened.config else []
        return next((table for table in tables if table.name == self._name(opened)), None)

    def _name(self, opened: _Opened) -> str:
        names = opened.tables_of(self.model)
        if not names:
            hint = suggest(self.model, opened.models())
            raise RecpodError(f"Unknown model {quote(self.model)}. {hint}")
        if isinstance(self.table_id, str):
            return f"{self.model}/{self.table_id}"
        if not 0 <= self.table_id < len(names):
            raise RecpodError(
                f"The model {self.model} has no table_id {self.table_id}. From 0, its tables are "
                f"{', '.join(names)}."
            )
        return names[self.table_id]

    def _opened(self) -> _Opened:
        """The layer's own config if it exists: a saved model may name one of another machine."""
        path = Path(self.config).expanduser().absolute() if self.config else None
        if path is not None:
            if path not in _OPENED:  # resolving is slow, and every lookup comes this way
                path = path.resolve()
            if opened := _OPENED.get(path):
                return opened
        if path is None or not path.exists():
            everything = list(_OPENED.values())[::-1]
            for opened in everything:
                if opened.tables_of(self.model):
                    return opened
            if path is None and everything:
                return everything[0]
        if path is None:
            raise RecpodError("Call Init first, or give the layer its ps_config_file.")
        with _OPENING.held(_OPENING_SECONDS):
            return _OPENED.get(path) or _open(path)


def checked_combiner(combiner: str | None) -> Combiner:
    """The default is "mean". An unknown one is a ValueError, as in HPS."""
    if combiner is None:
        return "mean"
    if combiner not in COMBINERS:
        raise ValueError(f"combiner must be one of 'mean', 'sqrtn' or 'sum', not {quote(combiner)}")
    return cast(Combiner, combiner)


def check_float32(dtype: object) -> None:
    if "float32" not in str(dtype):
        raise RecpodError(f"emb_vec_dtype must be float32, not {quote(dtype)}.")


def pool_rows(
    table: Table,
    keys: np.ndarray,
    rows: np.ndarray,
    count: int,
    weights: np.ndarray | None,
    combiner: Combiner,
    max_norm: float | None,
) -> np.ndarray:
    """`count` pooled vectors, where `rows` says which each key goes to, in any order."""
    if len(rows) and not 0 <= rows.min() <= rows.max() < count:
        raise RecpodError(f"sp_ids has {count} rows, and an entry outside them.")
    if (rows[1:] < rows[:-1]).any():
        order = np.argsort(rows, kind="stable")
        keys, rows = keys[order], rows[order]
        weights = None if weights is None else weights[order]
    offsets = np.searchsorted(rows, np.arange(count + 1))
    return table.pooled(keys, offsets, weights=weights, combiner=combiner, max_norm=max_norm)
