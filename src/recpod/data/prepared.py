"""A folder that `recpod prepare` wrote, as data. docs/formats.md describes its files."""

import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pyarrow.parquet

from recpod.config import build
from recpod.data.attributes import titles
from recpod.data.fingerprint import fingerprint
from recpod.data.items import ItemFile
from recpod.data.kinds import Content, Summary, kind_of
from recpod.errors import RecpodError
from recpod.fs.mirror import local_copy
from recpod.io import rejects
from recpod.io.cells.id_normalization import Spellings
from recpod.io.filters import NOT_HAPPENED
from recpod.io.frame import Reject
from recpod.io.readers.files import PREPARED, is_prepared
from recpod.io.roles import Roles
from recpod.io.settings import AFTER_READING, DataConfig, stored_settings
from recpod.keys.scheme import KEY_SCHEME

FORMAT = "recpod-prepared/1"
REJECTS = "rejects.parquet"
GUARDS = ("skip_bad", "max_expansion")
"""The settings that only decide whether raw files are refused, and so mean nothing afterwards."""


class Prepared:
    def __init__(self, folder: Path, is_temporary: bool = False) -> None:
        self.folder = folder
        holds_scratch = not is_temporary and os.access(folder, os.W_OK)
        self._scratch = folder if holds_scratch else Path(tempfile.gettempdir())
        try:
            self.manifest = manifest = json.loads((folder / PREPARED).read_bytes())
            if (manifest["format"], manifest["key_scheme"]) != (FORMAT, KEY_SCHEME):
                raise RecpodError(
                    f"{folder} has the format {manifest['format']}, and this release reads "
                    f"{FORMAT}. Upgrade recpod, or prepare the data again."
                )
            self.summary: Summary = manifest["summary"]
            self.columns: list[dict[str, Any]] = manifest["columns"]
            self.spellings: Spellings = manifest["spellings"]
            self.roles = Roles.from_description(self.summary["columns"])
            self.config = build(DataConfig, stored_settings(manifest["data"]), "data")
            for name, expected in manifest["files"].items():
                size = (folder / name).stat().st_size
                if size != expected:
                    raise ValueError(f"{name} has {size:,} of its {expected:,} bytes")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(str(error)) from None
        self.kind = kind_of(self.roles)

    def content(self) -> Content:
        """The data. It is read once here, to check it against its fingerprint."""
        try:
            content = self.kind.open(self.folder, self.roles, self.config, self._scratch)
            is_intact = (
                content.fingerprint() == self.summary["fingerprint"]
                and fingerprint(content.order) == self.manifest["order"]
            )
        except (FileNotFoundError, IndexError, ValueError, MemoryError):
            is_intact = False
        if not is_intact:
            raise self._damaged("it is not the data that was written")
        return content

    def rejects(self) -> tuple[Reject, ...]:
        if REJECTS not in self.manifest["files"]:
            return ()
        return rejects.from_table(pyarrow.parquet.read_table(self.folder / REJECTS))

    def merge_settings(self, config: DataConfig) -> DataConfig:
        """`config` with the settings that the folder was read by, which it may repeat or omit."""
        self._check_actions(config.actions)
        fixed = {n: value for n, value in asdict(self.config).items() if n not in AFTER_READING}
        for name in ("user_col", "item_col"):  # of rows, they only say which of the ids is which
            if getattr(config, name) in self.roles.categorical:
                del fixed[name]
        default = DataConfig()
        for name, stored in fixed.items():
            # A column flag may also name the column that was chosen without it.
            chosen = getattr(self.roles, name.removesuffix("s").removesuffix("_col"), None)
            allowed = (stored, chosen, getattr(default, name))
            value = getattr(config, name)
            if name not in GUARDS and value not in allowed and self._would_differ(name, value):
                raise RecpodError(
                    f"{self.folder} is prepared already, with data.{name}={json.dumps(stored)}. "
                    "Give that setting to `recpod prepare`."
                )
        return replace(config, **fixed)

    def _would_differ(self, setting: str, value: Any) -> bool:
        """Whether the files would read otherwise under this value, as far as the folder shows."""
        summary, dropped = self.summary, self.summary["dropped"]
        if setting == "every_row":
            return "non_targets" in summary or NOT_HAPPENED in dropped
        if setting == "context":
            return bool(self.roles.context)
        if setting == "guests":
            return "guests" in summary
        if setting == "rating_scale":
            return self.config.rating_scale is not None and self.config.rating_scale[1] != value[1]
        if setting == "ids":
            return self.manifest.get("respelled", False)
        return True

    def check_spellings(self, earlier: Spellings | None) -> None:
        """Refuse ids that an earlier run would have given other keys.

        Those are booleans that it read as plain text, `7.0` that it read as `7`, or the reverse.
        """
        if earlier is None:
            return
        was_guessed = self.manifest.get("respelled") and not self.config.ids
        for name in filter(None, (self.roles.user, self.roles.item)):
            wanted = earlier.get(name)
            if was_guessed and wanted not in (None, self.spellings.get(name)):
                raise RecpodError(
                    f"{self.folder} reads an id such as 7.0 in column {name!r} otherwise than the "
                    "training data does. Give the raw files, or prepare them with --set "
                    f"data.ids={wanted}."
                )
        for name in self.roles.categorical:
            if (self.spellings.get(name) == "boolean") != (earlier.get(name) == "boolean"):
                raise RecpodError(
                    f"Column {name!r} holds booleans in only one of {self.folder} and the earlier "
                    "run's data. Give this run the raw files, or train a new one."
                )

    def _check_actions(self, wanted: tuple[str, ...]) -> None:
        stored = self.config.actions
        if wanted and wanted != stored:
            held = f"with the actions {list(stored)}" if stored else "without actions"
            raise RecpodError(
                f"{self.folder} was prepared {held}, so it cannot give {list(wanted)}. Prepare "
                "the files again with each --action that you need, or give the files themselves."
            )

    def _damaged(self, why: str) -> RecpodError:
        return RecpodError(f"{self.folder} is damaged: {why}. Copy it or prepare it again.")


def titles_in(folders: Sequence[Prepared]) -> ItemFile | None:
    counts = [
        pyarrow.parquet.read_table(stored.folder / titles.FILE)
        for stored in folders
        if titles.FILE in stored.manifest["files"]
    ]
    if not counts:
        return None
    total = titles.summed(part.rename_columns(counts[0].column_names) for part in counts)
    return titles.commonest_titles(total, folders[0].roles)


def folders_in(data: object) -> list[Path]:
    """The prepared folders that DATA names, if it names nothing else."""
    names: Any = data if isinstance(data, list | tuple) else [data]
    if not all(isinstance(name, str | os.PathLike) and is_prepared(name) for name in names):
        return []
    return [Path(name).expanduser() for name in names]


def find(data: object) -> list[Prepared]:
    """Those folders, opened. One on object storage is copied to this machine."""
    return [Prepared(local_copy(folder)) for folder in folders_in(data)]
