"""The run that a warm start goes on from, and what each run leaves for the next."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from recpod.bundle.format import METRICS, RUN, Bundle, find_bundle
from recpod.bundle.restoring import UNDATED
from recpod.config import Sections, seconds_of
from recpod.embedding.backend import InitialRows
from recpod.errors import RecpodError
from recpod.evaluation.report.wording import TRAINED_ON
from recpod.fs.folder import Folder, open_folder
from recpod.fs.mirror import mirror
from recpod.fs.objects import Url
from recpod.keys.index import KeyIndex
from recpod.schema import MISSING, RESERVED_ROWS, SECOND, UNKNOWN
from recpod.training.checkpoint.parts import DENSE, MANIFEST, Parts
from recpod.training.run_folder import read_json
from recpod.training.warm_start.pretrained import InitialWeights

log = logging.getLogger(__name__)

CARRIED = "carried.safetensors"
LAST_SEEN = "last_seen/"
"""In that file, before a table's name."""
NEVER = np.iinfo(np.int64).min
_KEPT = ("optimizer", "table_optimizer")
"""Their state goes on."""
_FEATURES = (
    *(f"{role}_cols" for role in ("categorical", "numeric", "multi_hot", "ignore", "hashed")),
    *("label_col", "time_col", "hash_buckets", "numeric_buckets", "pooling"),
)
"""They made a ranking model's inputs."""
_OWN = ("warm_start", "refit", "pretrained", "epochs", "validate_every", "scale")
"""Asked of one run, and not of the next."""


def last_seen(index: KeyIndex, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
    """For each key of `index`, the latest of the `times` at which it is among `keys`."""
    latest = np.full(len(index) + 1, NEVER)
    np.maximum.at(latest, index.find(keys), times)
    return latest[:-1]


class SourceRun:
    def __init__(self, given: str) -> None:
        path = Path(given).expanduser()
        self.name, self._files = given, open_folder(path)
        self.path = mirror(url) if (url := Url.of(path)) else path
        self.bundle, local = Bundle(find_bundle(self.path)), Folder(self.path)
        if not (self.path / RUN).exists():
            raise RecpodError(f"--warm-start needs a run, and {given} is only a bundle.")
        self._record, metrics = read_json(local, RUN), read_json(local, METRICS)
        self.model, self._settings = self._record["model"], self._record["settings"]
        if not metrics["train"]["steps"] or self._settings["train"]["frozen"]:
            raise RecpodError(f"{given} only counts, or has frozen tables. Train a new run.")
        self.protocol: dict[str, Any] = {"warm_start": True}
        self._parts = Parts(self._files, metrics.get("refit", metrics["train"])["best_step"])
        self._read_part = functools.lru_cache(1)(self._parts.read)  # many tables may share a file
        try:
            self.carried = safetensors.numpy.load(local.read(CARRIED))
        except safetensors.SafetensorError as error:
            raise RecpodError(f"{given}/{CARRIED} is damaged: {error}. Restore it.") from None

    def under(self, name: str | None, sections: Sections) -> Sections:
        """The user's settings over those that go on."""
        if name not in (None, self.model):
            raise RecpodError(f"{self.name} is a {self.model} model. Leave --model out.")
        train = self._settings["train"]
        kept = {n: train[n] for n in (*self._record["asked"]["train"], *_KEPT) if n not in _OWN}
        earlier = self._settings | {"train": kept, "data": self._settings["data"] | UNDATED}
        return {section: earlier.get(section, {}) | own for section, own in sections.items()}

    def check(self, settings: Mapping[str, Mapping[str, Any]], timed: bool) -> None:
        """That the weights and their optimizer's state fit these settings, and this data."""
        if timed != ("time" in self.bundle.manifest["columns"]):
            raise RecpodError(f"Only one of DATA and {self.name} has times. See --time-col.")
        if settings["train"]["pretrained"]:
            raise RecpodError("Give either --warm-start or train.pretrained.")
        fixed = {"model": sorted(settings["model"].keys() - {"dropout"}), "train": list(_KEPT)}
        fixed["data"] = list(_FEATURES) if "transforms" in self.bundle.manifest else []
        for section, names in fixed.items():
            for name in names:
                before, value = self._settings[section].get(name), settings[section][name]
                if before != (list(value) if isinstance(value, tuple) else value):
                    raise RecpodError(
                        f"{self.name} has {section}.{name}={before}, which a warm start cannot "
                        "change. Leave that setting out, or train a new run."
                    )

    def fresh(self, learned: np.ndarray) -> np.ndarray:
        """The others, in place. If there are none, all count as new, and `protocol` says so."""
        if not learned.all():
            return np.logical_not(learned, out=learned)
        log.warning(f"{self.name} has trained on all of this data, or on later data. {TRAINED_ON}")
        self.protocol["trained_on"] = True
        return learned

    def keys(self, table: str) -> np.ndarray:
        return np.asarray(self.bundle.rows(table).keys)

    def seen(self, table: str, index: KeyIndex) -> np.ndarray:
        """As `last_seen`, of its training and all before it."""
        times = self.carried.get(LAST_SEEN + table, np.zeros(0, np.int64))
        return last_seen(index, self.keys(table)[: len(times)], times)

    def starts(self, keys: Mapping[str, np.ndarray]) -> InitialWeights:
        """For tables with these keys: the vectors that it serves, and the optimizers' state."""
        dense = {f"dense-{name}": own for name, own in self.bundle.dense().items()}
        seal, first, starts = self.bundle.manifest["sha256"], 0, {}
        if self._listed:
            state = self._parts.read(next(name for kind, _, name in self._listed if kind == DENSE))
            dense |= {name: own for name, own in state.items() if name.startswith("optimizer")}
        counts = np.zeros(3, np.int64)
        for entry in self.bundle.manifest["tables"]:
            name, old = entry["name"], self.keys(entry["name"])[: self._trained_rows(entry)]
            found = KeyIndex(keys[name]).find(old)
            reserved, kept = [MISSING, UNKNOWN], np.flatnonzero(found >= 0)
            sources, rows = (
                np.append(reserved, own + RESERVED_ROWS) for own in (kept, found[kept])
            )
            vectors = functools.partial(self._vectors, entry, sources)
            slots = functools.partial(self._slots, sources + first) if self._listed else None
            starts[name] = InitialRows(rows, entry["width"], False, vectors, slots)
            first += RESERVED_ROWS + len(old)
            counts += len(kept), len(keys[name]) - len(kept), len(old) - len(kept)
        facts = "{:,} rows kept, {:,} added and {:,} retired.".format(*counts)
        return InitialWeights(starts, {"warm_start": seal}, [f"From {self.name}: {facts}"], dense)

    def _trained_rows(self, entry: dict[str, Any]) -> int:
        """Items that are known only by their attributes come last, and have no row."""
        if "seen" not in self.bundle.manifest:
            return int(entry["rows"])
        return int(np.count_nonzero(self.bundle.items()["count"].to_numpy()))

    def _vectors(self, entry: dict[str, Any], rows: np.ndarray, part: slice) -> np.ndarray:
        rows, reserved = rows[part], self.bundle.reserved(entry)
        vectors = np.where((rows == MISSING)[:, None], reserved["missing"], reserved["unknown"])
        real = rows >= RESERVED_ROWS
        vectors[real] = self.bundle.vectors(entry["name"])[rows[real] - RESERVED_ROWS]
        return vectors

    def _slots(self, rows: np.ndarray, part: slice) -> dict[str, np.ndarray]:
        """`rows` rise, so each of the checkpoint's files is read about once."""
        files = sorted((first, name) for kind, first, name in self._listed if kind != DENSE)
        rows = rows[part]
        homes = np.searchsorted([first for first, _ in files], rows, "right") - 1
        pieces = []
        for at in np.unique(homes) if len(rows) else [0]:
            arrays, own = self._read_part(files[at][1]), rows[homes == at] - files[at][0]
            pieces.append({n: array[own] for n, array in arrays.items() if n.startswith("slot")})
        return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}

    @functools.cached_property
    def _listed(self) -> list[tuple[str, int, str]]:
        """The parts of its model's checkpoint, if all are here."""
        names = set(self._files.names(self._parts.folder))
        parts = self._parts.read_manifest()["parts"] if MANIFEST in names else []
        if parts and names >= {name for *_, name in parts}:
            return list(parts)
        log.warning(f"{self.name} lacks a whole checkpoint, so the optimizers start afresh.")
        return []


def staying(seen: np.ndarray | None, times: np.ndarray | None, retire: str | None) -> Any:
    """Which ids were seen within `retire` of the end of `times`, or True for all."""
    if retire is None:
        return True
    if seen is None or times is None:
        raise RecpodError("train.retire needs a time column. Name one with --time-col.")
    now = int(np.quantile(times, 0.99, method="lower"))  # a few wrong dates must not retire all
    return seen >= max(now - seconds_of(retire, "train.retire") * SECOND, NEVER + 1)
