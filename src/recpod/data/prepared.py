"""A folder that `recpod prepare` wrote, as data. docs/formats.md describes its files."""

import json
import os
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from recpod.config import build
from recpod.data.events.log import EventLog
from recpod.data.fingerprint import fingerprint
from recpod.data.rows.labelled import LabelledRows
from recpod.data.rows.stored import StoredFeatures, record_type
from recpod.errors import RecpodError
from recpod.io import rejects, spool
from recpod.io.cells.id_normalization import Spellings
from recpod.io.frame import Reject
from recpod.io.readers.files import PREPARED as MANIFEST
from recpod.io.roles import Roles
from recpod.io.settings import AFTER_READING, DataConfig
from recpod.keys.scheme import KEY_SCHEME

FORMAT = "recpod-prepared/1"
REJECTS = "rejects.parquet"


def open_array(file: Path, dtype: Any) -> np.ndarray:
    with file.open("rb") as opened:
        return spool.mapped(opened, dtype)


def open_ids(folder: Path, name: str) -> pa.Array:
    ends = open_array(folder / f"{name}.ends", "<i8")
    text = open_array(folder / f"{name}.text", "u1")
    return pa.LargeStringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), pa.py_buffer(text))


def open_content(folder: Path, roles: Roles, scratch: Path) -> EventLog | LabelledRows:
    times = open_array(folder / "times", "<i8") if roles.time else None
    if not roles.label:
        arrays = open_array(folder / "starts", "<i8"), open_array(folder / "events", "<i4")
        return EventLog(
            open_ids(folder, "users"), open_ids(folder, "items"), *arrays, times, scratch
        )
    bags = [open_array(folder / f"bag{at}", "<i8") for at in range(len(roles.multi_hot))]
    features = StoredFeatures(open_array(folder / "records", record_type(roles)), bags, roles)
    order = open_array(folder / "order", "<i8") if (folder / "order").exists() else None
    return LabelledRows(features, open_array(folder / "labels", "<f4"), times, scratch, order)


class Prepared:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest = manifest = json.loads((folder / MANIFEST).read_bytes())
            if (manifest["format"], manifest["key_scheme"]) != (FORMAT, KEY_SCHEME):
                raise RecpodError(
                    f"{folder} has the format {manifest['format']}, and this release reads "
                    f"{FORMAT}. Upgrade recpod, or prepare the data again."
                )
            self.summary, self.columns = manifest["summary"], manifest["columns"]
            self.spellings: Spellings = manifest["spellings"]
            self.roles = build(Roles, self.summary["columns"], "columns")
            for name, size in manifest["files"].items():
                if (found := (folder / name).stat().st_size) != size:
                    raise ValueError(f"{name} has {found:,} of its {size:,} bytes")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(str(error)) from None

    def content(self) -> EventLog | LabelledRows:
        """Checked against its fingerprint, which reads it once."""
        scratch = self.folder if os.access(self.folder, os.W_OK) else Path(tempfile.gettempdir())
        content = open_content(self.folder, self.roles, scratch)
        try:
            order = getattr(content, "order", None)
            for ids in ("user_ids", "item_ids") if isinstance(content, EventLog) else ():
                getattr(content, ids).validate(full=True)
            whole = content.fingerprint() == self.summary["fingerprint"]
        except (IndexError, ValueError, MemoryError):
            whole = False
        if not whole or fingerprint(order) != self.manifest["order"]:
            raise self._damaged("it is not the data that was written")
        return content

    def rejects(self) -> tuple[Reject, ...]:
        if REJECTS not in self.manifest["files"]:
            return ()
        return rejects.from_table(pyarrow.parquet.read_table(self.folder / REJECTS))

    def under(self, config: DataConfig) -> DataConfig:
        """With the settings that it was read by. `config` may repeat them, or leave them out."""
        if config.actions:
            raise RecpodError(
                f"{self.folder} is prepared, and so holds no actions. Give the files."
            )
        stored, plain = build(DataConfig, self.manifest["data"], "data"), DataConfig()
        names = [name for name in asdict(config) if name not in AFTER_READING]
        for name in names:
            role = getattr(self.roles, name.removesuffix("s").removesuffix("_col"), None)
            harmless = name in ("skip_bad", "max_expansion") or getattr(config, name) == role
            if not harmless and getattr(config, name) not in (
                getattr(stored, name),
                getattr(plain, name),
            ):
                raise RecpodError(
                    f"{self.folder} is prepared already, with data.{name}="
                    f"{json.dumps(getattr(stored, name))}. Give that setting to `recpod prepare`."
                )
        return replace(config, **{name: getattr(stored, name) for name in names})

    def check_spellings(self, earlier: Spellings | None) -> None:
        """Booleans are the only ids that would get other keys in every row."""
        for name in self.roles.categorical if earlier is not None else ():
            if (self.spellings.get(name) == "boolean") != ((earlier or {}).get(name) == "boolean"):
                raise RecpodError(
                    f"Column {name!r} holds booleans in only one of {self.folder} and the earlier "
                    "run's data. Give this run the raw files, or train a new one."
                )

    def _damaged(self, why: str) -> RecpodError:
        return RecpodError(f"{self.folder} is damaged: {why}. Copy it or prepare it again.")


def find(data: Any) -> Prepared | None:
    data = data[0] if isinstance(data, list | tuple) and len(data) == 1 else data
    if not isinstance(data, str | os.PathLike):
        return None
    folder = Path(data).expanduser()
    return Prepared(folder) if os.path.isfile(folder / MANIFEST) else None  # noqa: PTH113
