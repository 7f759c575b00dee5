"""The files of a checkpoint. Each is named by its checksum, so one name means one content.

They are written by hand because Orbax needs every host to see one folder, and runs collectives of
its own, whereas a pod's hosts may each have only their own disk.
"""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from recpod.errors import RecpodError, TrainingDivergedError, quote
from recpod.fs.atomic import DRAFTS
from recpod.fs.folder import Folder
from recpod.fs.seals import Seal

FORMAT, MANIFEST = 1, "checkpoint.json"
DENSE = "dense"
"""The kind of the one part that is not a run of table rows."""
_PART = re.compile(r"\w+-[0-9]+-[0-9a-f]{16}\.safetensors")
_SEAL = Seal("checksum")
Arrays = Mapping[str, np.ndarray]


class DamagedError(RecpodError):
    """The bytes are wrong, as opposed to out of reach."""


class CheckpointFiles:
    """The files of one step's checkpoint."""

    def __init__(self, files: Folder, step: int) -> None:
        self._files, self._step = files, step
        self.folder = f"checkpoints/{step}"

    def write(self, kind: str, first: int, arrays: Arrays) -> str:
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise TrainingDivergedError(
                f"The weights are not finite after step {self._step}, and were not saved. "
                "Train a new run with lower learning rates."
            )
        content = safetensors.numpy.save(dict(arrays))
        name = f"{kind}-{first}-{xxhash.xxh3_64_hexdigest(content)}.safetensors"
        self._files.write(f"{self.folder}/{name}", content)
        return name

    def read(self, name: str) -> Arrays:
        content = self._files.read(f"{self.folder}/{name}")
        if xxhash.xxh3_64_hexdigest(content) not in name:
            raise DamagedError(f"{name} does not match its checksum")
        return safetensors.numpy.load(content)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        text = json.dumps(_SEAL.add({"format": FORMAT, **manifest}), indent=1)
        self._files.write(f"{self.folder}/{MANIFEST}", text.encode())

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self._files.read(f"{self.folder}/{MANIFEST}"))
            if manifest["format"] != FORMAT:
                version = quote(manifest["format"])
                raise RecpodError(
                    f"{self._files}/{self.folder} has format {version}. Upgrade recpod."
                )
            if _SEAL.is_intact(manifest):
                return dict(manifest)
        except (ValueError, KeyError, TypeError):
            pass
        raise DamagedError(f"{MANIFEST} does not match its checksum")

    def remove_all_but(self, names: set[str]) -> None:
        """An attempt that was killed may have left other parts of this step."""
        others = set(self._files.names(self.folder)) - names
        leftovers = [name for name in others if _PART.fullmatch(name) or fnmatch(name, DRAFTS)]
        self._files.remove(leftovers, self.folder)

    def remove(self) -> None:
        """The manifest goes first, so that what a kill leaves is not taken for a checkpoint."""
        self._files.remove([MANIFEST], self.folder)
        self.remove_all_but(set())
        self._files.remove_if_empty(self.folder)
