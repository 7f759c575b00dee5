"""Deleting a repository's old versions: only those that recpod wrote, and has just read whole."""

import logging
import re
from pathlib import Path

from recpod.bundle import deltas, repository, scorecard
from recpod.bundle.format import MANIFEST, is_run_or_bundle, read_manifest
from recpod.errors import RecpodError, WriteError, quote
from recpod.fs.drafts import sweep_drafts
from recpod.fs.folder import files_in
from recpod.fs.objects import Url
from recpod.fs.versions import CLAIM, delete_version, sweep_versions
from recpod.serving import model_config
from recpod.serving.control.source import ModelSource
from recpod.serving.proto.messages import ModelConfig
from recpod.serving.runtime import loading
from recpod.tasks.signature import FORCED

log = logging.getLogger(__name__)
_TRITON_MODEL = "model.py"
_TRITON_MARK = b"`recpod export --format triton` wrote this file"
_COMPILED_BY_TRITON = re.compile(r"__pycache__/model\.[\w-]+\.pyc")
_ONNX_PRODUCER = re.compile(rb"\x08.\x12\x06recpod", re.DOTALL)
"""How an ONNX file begins whose `producer_name` is recpod."""


def prune_repository(path: Path, keep: int, name: str | None) -> list[Path | str]:
    """Every model is judged before anything is deleted. Object storage is judged by its copy."""
    if keep < 1:
        raise RecpodError(f"--keep must be at least 1, not {keep}.")
    source = None if path.is_file() else ModelSource(path, name, None)
    if source is None or is_run_or_bundle(source.path):
        raise RecpodError(
            f"{Url.of(path) or path} is not a repository. Give that of `export --to`."
        )
    models = [_Model(source, model, Url.of(path / model)) for model in source.names()]
    unwanted = [model.unwanted(keep) for model in models]
    return [
        path / model.name / str(number) if model.url is None else str(model.url / str(number))
        for model, numbers in zip(models, unwanted, strict=True)
        for number in model.delete(numbers)
    ]


class _Model:
    def __init__(self, source: ModelSource, name: str, url: Url | None) -> None:
        self._source = source
        self.name = name
        self.url = url
        self._folders = {number: path for number, path in source.folders(name).items() if path}
        self._whole: dict[int, bool] = {}

    def unwanted(self, keep: int) -> set[int]:
        """The versions to delete, so that `keep` good ones are left.

        Damaged and rolled-back versions are not good. The highest number stays in any case, so that
        the next export does not take it again.
        """
        folders = self._folders
        if not any(
            (path / MANIFEST).exists() or _is_onnx_export(path) for path in folders.values()
        ):
            return set()
        config = self._source.config(self.name)
        good: list[int] = []
        usable = self._source.state(self.name).usable(folders)
        while usable and len(good) < max(keep, config.version_policy.latest.num_versions):
            number = usable.pop()
            if self._is_whole(config, number):
                good.append(number)
        if not good:
            return set()
        served = model_config.chosen_versions(config, [*usable, *good[::-1]])
        if config.version_policy.HasField("all") and len(served) > keep:
            log.info(f"The version_policy of {self.name} serves all its versions, so they stay.")
        unwanted, bases = set[int](), set[int]()
        for number in sorted(folders, reverse=True):
            spare = number not in {*good, *served, max(folders)}
            if spare and number in bases:
                log.info(f"{self._label(number)} stays, because a delta is made from it.")
            elif spare and self._is_whole(config, number) and self._is_all_ours(number):
                unwanted.add(number)
                continue
            bases |= self._bases(number)
        return unwanted

    def delete(self, numbers: set[int]) -> list[int]:
        """The newest first, so that a kill leaves no delta without its base."""
        deleted, bases = [], set[int]()
        for number in sorted(numbers, reverse=True):
            if number in bases:
                continue
            with repository.unused(self._folders[number]) as is_unused:
                if not is_unused:
                    log.info(f"{self._label(number)} stays, because a server holds it.")
                    bases |= self._bases(number)
                    continue
                if self.url:
                    delete_version(self.url / str(number), self._files(number))
                else:
                    repository.remove_version(self._folders[number])
                deleted.append(number)
        if self.url:
            sweep_versions(self.url)
        else:
            sweep_drafts(self._source.path / self.name)
        return sorted(deleted)

    def _is_whole(self, config: ModelConfig, number: int) -> bool:
        if number not in self._whole:
            try:
                loading.check_files(config, self._folders[number])
                self._whole[number] = True
            except WriteError:  # a delta is checked by assembling it
                raise
            except RecpodError as error:
                cause = str(error).replace(str(self._folders[number]), self._label(number))
                log.warning(f"{self._label(number)} stays, because it cannot be read. {cause}")
                self._whole[number] = False
        return self._whole[number]

    def _is_all_ours(self, number: int) -> bool:
        folder = self._folders[number]
        if folder.is_symlink():
            log.info(f"{self._label(number)} stays, because it is a link.")
            return False
        ours = _exported_files(folder)
        for name in self._files(number):
            if not (name in ours or _COMPILED_BY_TRITON.fullmatch(name) or CLAIM.fullmatch(name)):
                log.info(f"{self._label(number)} stays: recpod did not write its {quote(name)}.")
                return False
        return bool(ours)

    def _bases(self, number: int) -> set[int]:
        """A delta that cannot be read may be made from any earlier version."""
        try:
            return {int(base.name) for base in deltas.chain(self._folders[number])}
        except RecpodError:
            return {earlier for earlier in self._folders if earlier < number}

    def _files(self, number: int) -> list[str]:
        if self.url:  # its copy lacks hidden files
            return list((self.url / str(number)).files())
        return files_in(self._folders[number])

    def _label(self, number: int) -> str:
        return str(self.url / str(number) if self.url else self._folders[number])


def _exported_files(version: Path) -> set[str]:
    if _is_onnx_export(version):
        return {repository.ONNX, scorecard.FILE}
    try:
        manifest = read_manifest(version)
    except RecpodError:
        return set()
    names = {*manifest["files"], MANIFEST, FORCED, scorecard.FILE}
    if (version / deltas.FILE).exists():
        tables = [entry["folder"] for entry in manifest["tables"]]
        names |= {deltas.FILE, *(f"{table}/{n}" for table in tables for n in deltas.TABLE_FILES)}
    if _TRITON_MARK in _first_bytes(version / _TRITON_MODEL):
        names.add(_TRITON_MODEL)
    return names


def _is_onnx_export(version: Path) -> bool:
    return bool(_ONNX_PRODUCER.match(_first_bytes(version / repository.ONNX)))


def _first_bytes(file: Path) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as opened:
        return opened.read(256)
