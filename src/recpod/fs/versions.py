"""Adding and deleting a model's numbered versions on object storage, where nothing can be renamed.

A process first writes a claim into the version's folder, and deletes it last. An export goes on
only if it then finds its claim alone there, so two exports never share a number (see
`object_locks.py`). A claim lists the version's files, so that they can be swept if its process
dies.
"""

import contextlib
import re
import secrets
from collections.abc import Collection
from pathlib import Path

from recpod.errors import RecpodError
from recpod.fs.drafts import ABANDONED_SECONDS
from recpod.fs.folder import files_in, upload_order
from recpod.fs.object_locks import attempts
from recpod.fs.objects import Stamp, Url

NUMBER = re.compile("[1-9][0-9]{0,17}")
CLAIM = re.compile(r"\.[0-9a-f]{24}\.claim")
_Versions = dict[str, dict[str, Stamp]]
"""The files of each numbered folder."""


def upload_version(model: Url, made: Path) -> int:
    """Returns the number that the folder `made` now has."""
    names = upload_order(files_in(made))
    for _ in attempts(model):
        earlier = _versions(model)
        number = max(map(int, earlier), default=0) + 1
        version = model / str(number)
        claim = _new_claim()
        uploaded: list[str] = []
        try:
            _write_claim(version / claim, names)
            listing = version.files()
            if list(listing) != [claim]:
                version.remove_files([claim])
                continue
            _sweep(model, earlier, now=listing[claim])
            for name in names:
                if name == names[-1] and not (version / claim).is_file():
                    uploaded.clear()
                    raise RecpodError(f"{version} was swept while this export stalled. Repeat it.")
                uploaded.append(name)
                (version / name).upload(made / name)
        except BaseException:
            if names[-1] not in uploaded:  # or servers may have the version already
                with contextlib.suppress(RecpodError):
                    _remove_claimed(version, uploaded, claim)
            raise
        with contextlib.suppress(RecpodError):  # the version is whole, and a sweep sees that
            version.remove_files([claim])
        return number
    raise AssertionError("attempts() ends by raising")


def delete_version(version: Url, names: Collection[str]) -> None:
    claim = _new_claim()
    _write_claim(version / claim, names)
    _remove_claimed(version, names, claim)
    version.remove_if_empty()


def sweep_versions(model: Url) -> None:
    """Delete what killed exports and prunes left. An empty claim tells the storage's time."""
    versions = _versions(model)
    if any(CLAIM.fullmatch(name) for files in versions.values() for name in files):
        clock = model / _new_claim()
        clock.write_bytes(b"")
        now = clock.stamp()
        model.remove_files([clock.name])
        _sweep(model, versions, now)


def _sweep(model: Url, versions: _Versions, now: Stamp) -> None:
    for number, files in versions.items():
        idle_ns = now.mtime_ns - max(stamp.mtime_ns for stamp in files.values())
        if idle_ns <= ABANDONED_SECONDS * 1e9:
            continue
        version = model / number
        for claim in filter(CLAIM.fullmatch, files):
            with contextlib.suppress(RecpodError):  # another process may be sweeping it too
                names = (version / claim).read_bytes().decode(errors="replace").splitlines()
                whole = not files.keys().isdisjoint(names[-1:])
                _remove_claimed(version, [] if whole else files.keys() & names, claim)


def _versions(model: Url) -> _Versions:
    versions: _Versions = {}
    for path, stamp in model.files().items():
        number, _, name = path.partition("/")
        if name and NUMBER.fullmatch(number):
            versions.setdefault(number, {})[name] = stamp
    return versions


def _new_claim() -> str:
    return f".{secrets.token_hex(12)}.claim"


def _write_claim(claim: Url, names: Collection[str]) -> None:
    claim.write_bytes("\n".join(upload_order(names)).encode())


def _remove_claimed(version: Url, names: Collection[str], claim: str) -> None:
    """In the reverse of the upload's order, so that no reader takes the rest for a version."""
    backwards = upload_order(names)[::-1]
    for group in (backwards[:1], backwards[1:-1], backwards[1:][-1:], [claim]):
        version.remove_files(group)
