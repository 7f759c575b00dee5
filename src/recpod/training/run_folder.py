"""The run folder: what it was started with, which hosts share it, and who may write to it."""

import contextlib
import json
import re
import secrets
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from recpod.bundle.format import BUNDLE, METRICS, RUN
from recpod.distributed.hosts import Hosts
from recpod.errors import RecpodError, quote
from recpod.fs.atomic import DRAFTS, json_bytes, remove
from recpod.fs.folder import MANIFEST, Folder, ObjectFolder, open_folder
from recpod.fs.locks import locked_folder

FORMAT = 1
_WRITER = "writer"
_ROLE_FLAG = re.compile(r"data\.(categorical|numeric|multi_hot|ignore)_cols")
_FILE_FLAGS = {
    "item_file.fingerprint": "--items file",
    "user_file.fingerprint": "--users file",
    "retriever.checksum": "--retriever",
}
_FIELDS = {
    RUN: {"model": str, "fingerprint": str, "asked": dict, "settings": dict},
    METRICS: {"model": str, "train": dict},
}
_BUNDLE_FILE = re.compile(
    r"manifest\.json|items\.parquet"
    r"|(dense|signals|attributes|similar|histories|sides|retriever|ranker_sides)\.safetensors"
    r"|tables/[0-9]+/(key|emb_vector|index|reserved\.safetensors)"
)


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    """A run's record or its metrics. Other programs write files of these names too."""
    try:
        value = json.loads(folder.read(name))
    except (ValueError, RecursionError):
        value = None
    fields = value if isinstance(value, dict) else {}
    version = fields.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise RecpodError(
            f"{folder}/{name} has format {quote(version)}, and this recpod reads {FORMAT}. "
            "Upgrade recpod."
        )
    kinds = _FIELDS[name].items()
    if version != FORMAT or not all(isinstance(fields.get(key), kind) for key, kind in kinds):
        raise RecpodError(
            f"{folder}/{name} was not written by recpod, or is damaged. Give another folder, or "
            "restore the file."
        )
    return fields


def write_json(folder: Folder, name: str, value: dict[str, Any]) -> None:
    folder.write(name, json_bytes({"format": FORMAT, **value}))


class RunFolder:
    """One path may lead each host to its own disk. Of hosts that share one, the first keeps it."""

    def __init__(self, path: Path, hosts: Hosts) -> None:
        self.files = open_folder(path)
        self.hosts = hosts
        self._is_object_storage = isinstance(self.files, ObjectFolder)
        self.keepers = [0] * hosts.count
        """For each host, the rank of the one that keeps its folder. Known once it is claimed."""
        self._token = hosts.gather("naming the job", secrets.token_hex(6))[0]

    @property
    def keeps(self) -> bool:
        return self.keepers[self.hosts.rank] == self.hosts.rank

    def is_shared(self) -> bool:
        """Whether every host sees the same folder. It makes the folder."""
        if not self._is_object_storage:
            self._find_keepers()
        return not any(self.keepers)

    def existing_record(self) -> dict[str, Any] | None:
        """The record of the run that any host has here, or None if the folder is free."""
        return next(filter(None, self.hosts.gather("reading the run", self._local_record())), None)

    def finished(self) -> tuple[int, dict[str, Any]] | None:
        """The rank of a host that has the run's metrics, and those metrics."""
        has_metrics = self.keeps and self.files.has(METRICS)
        local_metrics = read_json(self.files, METRICS) if has_metrics else None
        for rank, metrics in enumerate(self.hosts.gather("reading the metrics", local_metrics)):
            if metrics:
                return rank, metrics
        return None

    def describe(self) -> list[str]:
        disks = len(set(self.keepers))
        if self.hosts.count == 1:
            return []
        if disks == 1:
            return [f"All {self.hosts.count} hosts share {self.files}."]
        return [
            f"The hosts do not share {self.files}: there are {disks} such folders. Each part of a "
            f"checkpoint is kept in two, and the results go to {self.hosts.name(0)}."
        ]

    def locked(self) -> contextlib.AbstractContextManager[object]:
        """Keep other jobs out, where the storage has locks."""
        busy = f"Another process is training {self.files}. Let it finish."
        return locked_folder(self.files.local, busy=busy, required=False)

    @contextlib.contextmanager
    def claimed(self, record: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for this job, as a new run or as the same run again."""
        with contextlib.ExitStack() as stack:
            if not self._is_object_storage and (
                self.hosts.count > 1 or not self.files.local.is_dir()
            ):
                self._find_keepers()
            if self.keeps:
                stack.enter_context(self.locked())
                if earlier := self._local_record():
                    _check_same_run(self.files, earlier, record)
                else:
                    write_json(self.files, RUN, record)
                if not self.files.has(METRICS):
                    self._bundle_files()  # a refusal should come before the training
                    self.files.write(_WRITER, self._token.encode())
            self.hosts.gather("claiming the run")
            if self.keeps:
                for draft in self.files.local.glob(DRAFTS):
                    remove(draft)
            yield
            if self.keeps and self._is_held():
                self.files.remove([_WRITER])

    def check_held(self) -> None:
        """On object storage and NFS no lock keeps a second job out. It wins, and the first ends."""
        if not self._is_held():
            raise RecpodError(f"Another job has taken {self.files} over. Let it finish.")

    def remove_bundle(self) -> None:
        """Remove the bundle of a job that was killed before it wrote the metrics."""
        names = self._bundle_files()
        self.files.remove([MANIFEST], BUNDLE)  # first, so that no reader takes the rest for whole
        self.files.remove(names, BUNDLE)
        self.files.remove_if_empty(BUNDLE)

    def _bundle_files(self) -> list[str]:
        names = self.files.files(BUNDLE)
        for name in names:
            if not _BUNDLE_FILE.fullmatch(name):
                raise RecpodError(
                    f"{self.files}/{BUNDLE} must be written again, but holds {quote(name)}, which "
                    "training did not write. Move that file elsewhere."
                )
        return names

    def _is_held(self) -> bool:
        return self.files.has(_WRITER) and self.files.read(_WRITER) == self._token.encode()

    def _local_record(self) -> dict[str, Any] | None:
        names = [name for name in self.files.names() if not fnmatch(name, DRAFTS)]
        if RUN in names:
            return read_json(self.files, RUN)
        if names or self.files.has(""):
            raise RecpodError(
                f"{self.files} exists and is not a run. Give --out a new or empty folder."
            )
        return None

    def _find_keepers(self) -> None:
        """Each host looks for the others' marks by name, since NFS may list from its cache."""
        marks = [f".{self._token}-{rank}.draft" for rank in range(self.hosts.count)]
        self.files.write(marks[self.hosts.rank], b"")
        self.hosts.gather("marking the disks")
        first = next(rank for rank, mark in enumerate(marks) if (self.files.local / mark).exists())
        self.keepers = self.hosts.gather("comparing the disks", first)
        self.files.remove([marks[self.hosts.rank]])


def _check_same_run(folder: Folder, earlier: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Refuse to go on with a run of other data or other settings."""
    remedy = "Give --out another folder, or delete this one."
    before, now = (
        settings_by_name(earlier["settings"]),
        settings_by_name(json.loads(json.dumps(wanted["settings"]))),
    )
    if earlier["model"] != wanted["model"]:
        raise RecpodError(f"{folder} holds a run of {earlier['model']}. {remedy}")
    if earlier["fingerprint"] != wanted["fingerprint"]:
        raise RecpodError(f"{folder} holds a run on other data, or other columns. {remedy}")
    # The fingerprint shows that the columns have the same roles, by whichever flags.
    names = [name for name in before if not _ROLE_FLAG.fullmatch(name)]
    changed = [name for name in names if before[name] != now.get(name)]
    if not changed:
        return
    asked = {*settings_by_name(earlier["asked"]), *settings_by_name(wanted["asked"])}
    # The model's and the training's other settings only follow from the data and from these.
    causes = [n for n in changed if n in asked or not n.startswith(("model.", "train."))]
    cause = (causes or changed)[0]
    if flag := _FILE_FLAGS.get(cause):
        raise RecpodError(f"{folder} holds a run with another {flag}, or with none. {remedy}")
    there, here = (json.dumps(settings.get(cause)) for settings in (before, now))
    raise RecpodError(f"{folder} holds a run whose {cause} is {there}, and not {here}. {remedy}")


def settings_by_name(settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The settings by dotted name, without the one that changes nothing that is learned."""
    named = {f"{section}.{n}": v for section, values in settings.items() for n, v in values.items()}
    named.pop("train.checkpoint_seconds", None)
    return named
