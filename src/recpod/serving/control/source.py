"""Where a server's models come from: a repository, one run or bundle, or an HPS config."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from recpod.bundle import repository
from recpod.bundle.format import RUN, find_bundle, is_run_or_bundle
from recpod.errors import RecpodError, quote, suggest
from recpod.fs.mirror import mirror
from recpod.fs.objects import Url
from recpod.serving import model_config
from recpod.serving.control.stamps import stamp_of
from recpod.serving.proto.messages import ModelConfig
from recpod.store.hps.config import read_config

log = logging.getLogger(__name__)
_MOST_CONFIG_BYTES = 16 << 20


class ModelSource:
    """Every call reads the disk afresh. `names` first renews any copy of object storage."""

    def __init__(self, path: Path, name: str | None, hps_config: Path | None) -> None:
        self._url = Url.of(path)
        self._failed_reads = 0
        self._origin = path if self._url else path.absolute()
        path = mirror(self._url) if self._url else path
        self.path = path.absolute()
        self._only_model = name
        self._hps_config = hps_config
        self._is_one_model = is_run_or_bundle(path)
        if self._is_one_model:
            folder_name = re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", path.resolve().name)[:128]
            self._only_model = repository.check_name(name or folder_name)
            find_bundle(path)
        elif not path.exists():
            raise RecpodError(
                f"{path} does not exist. Give the folder of `train --out` or `export --to`."
            )
        elif name is not None and name not in self._all_names():
            hint = suggest(name, self._all_names())
            raise RecpodError(f"{path} has no model {quote(name)}. {hint}")
        self._device = path.stat().st_dev

    def names(self) -> list[str]:
        if self._url and not self._is_one_model:
            try:
                mirror(self._url)
            except RecpodError as error:
                log.warning(f"{error} The last copy stands in.")
        names = [name for name in self._all_names() if self._only_model in (None, name)]
        if not names and self.path.stat().st_dev != self._device:
            raise RecpodError(f"{self.path} is no longer mounted.")
        return names

    def config(self, name: str) -> ModelConfig:
        if self.path.is_file():
            return ModelConfig(backend="hps")
        file = self.path / name / repository.CONFIG
        if self._is_one_model or not os.path.lexists(file):
            return ModelConfig()
        with file.open("rb") as opened:
            raw = opened.read(_MOST_CONFIG_BYTES + 1)
        if len(raw) > _MOST_CONFIG_BYTES:
            raise RecpodError(f"{file} has more than {_MOST_CONFIG_BYTES >> 20} MiB.")
        return model_config.parse_text(raw, str(file))

    def folders(self, name: str) -> dict[int, Path | None]:
        """Each version's folder, in rising order. A model of an HPS config has none."""
        if self._is_one_model:
            return {1: find_bundle(self.path)}
        if self.path.is_file():
            return {1: None}
        return {n: self.path / name / str(n) for n in repository.versions(self.path / name)}

    def state_file(self, name: str) -> Path | None:
        """Where operators' decisions are saved: at the origin, and never in a local copy.

        An HPS config has none.
        """
        if not self._is_one_model:
            return None if self.path.is_file() else self._origin / name / repository.STATE
        return repository.lone_state_file(self._origin, (self.path / RUN).exists())

    def state(self, name: str) -> repository.RepositoryState:
        file = self.state_file(name)
        if file is None:
            return repository.RepositoryState()
        try:
            return repository.RepositoryState.read(file.parent, file.name)
        except RecpodError:
            if self._url:
                self._failed_reads += 1  # it changes `stamp`, so a poll tries again
            raise

    def stamp(self, name: str) -> str:
        """It changes with anything that loading the model would read."""
        paths = [self.path / name / repository.CONFIG]
        remote_stamp = ""
        if state_file := self.state_file(name):
            if url := Url.of(state_file):
                remote_stamp = f"{url.stamp()} {self._failed_reads}"
            else:
                paths.append(state_file)
        folders = [folder for folder in self.folders(name).values() if folder]
        paths += folders
        if self._hps_config and not any(map(is_run_or_bundle, folders)):
            paths.append(self._hps_config)
        return stamp_of(*paths) + remote_stamp

    def _all_names(self) -> list[str]:
        if self._is_one_model:
            return [str(self._only_model)]
        if self.path.is_file():
            return list(read_config(self.path).models)
        return repository.models(self.path)


def write_upload(files: Mapping[str, bytes]) -> Path:
    """Write the `file:` parameters of a load call into a new temporary folder."""
    for name in files:
        parts = name.split("/")
        if len(parts) < 2 or {"", ".", ".."} & set(parts) or "\0" in name:
            raise RecpodError(f"A file's name is like 1/model.onnx, not {quote(name)}.")
    folder = Path(tempfile.mkdtemp(prefix="recpod-"))
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    except (OSError, RecursionError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise RecpodError(f"Cannot write {quote(name)}: {quote(error)}.") from None
    return folder
