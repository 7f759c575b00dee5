"""The versions that a server holds on to: safe from `prune`, and copied where nobody writes."""

import contextlib
import os
import secrets
from collections.abc import Collection
from pathlib import Path

from recpod.bundle.repository import hold
from recpod.errors import RecpodError
from recpod.serving.control import copies
from recpod.serving.control.stamps import stamp_of
from recpod.serving.proto.messages import ModelConfig
from recpod.serving.runtime.loading import Version, kind_of
from recpod.tasks import signature

_COPIERS = {"recpod": copies.copy_bundle, "onnxruntime": copies.copy_folder}


class Pins:
    """It is called from threads, but for one load at a time."""

    def __init__(self) -> None:
        self._held: dict[Version, contextlib.ExitStack] = {}

    def pin(self, config: ModelConfig, folder: Path | None) -> Version:
        """Hold the version as it is now, until it is released."""
        kind = kind_of(config, folder)
        stamp = stamp_of(folder) if folder else ""
        if kind == "hps":  # its files are named elsewhere, so every load opens them afresh
            stamp = secrets.token_hex(8)
        version = Version(kind, folder, stamp, None)
        for pinned in list(self._held):
            if pinned._replace(copy=None) == version:
                return pinned
        with contextlib.ExitStack() as held:
            if folder:
                held.callback(os.close, hold(folder))
            if folder and kind in _COPIERS:
                copy = _COPIERS[kind](folder)
                held.callback(copy.release)
                version = version._replace(copy=copy.path)
            self._held[version] = held.pop_all()
        return version

    def release(self, in_use: Collection[Version] = ()) -> None:
        """Let go of every version but these."""
        for version in self._held.keys() - set(in_use):
            self._held.pop(version, contextlib.ExitStack()).close()  # a stop may release it too


def check_swap(old: Version, new: Version) -> None:
    """Raise if those who call the old version could not use the new one."""
    if not (old.kind == new.kind == "recpod" and old.copy and new.copy and new.folder):
        return
    problem = signature.incompatibility(
        signature.signature_of(old.copy), signature.signature_of(new.copy)
    )
    if problem and not signature.was_forced(new.folder):
        raise RecpodError(f"{problem} Export it under another name, or with --force.")
