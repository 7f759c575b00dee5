"""Sending the working tree and data to the hosts: only the files that differ."""

import functools
import logging
import os
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from recpod.errors import RecpodError
from recpod.pod.hosts import Host
from recpod.pod.links import Links, Reply, raise_any
from recpod.pod.on_host.files import digest

log = logging.getLogger(__name__)

_NEVER = {".git", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache", ".hypothesis"}
_NOT_SOURCE = ("run.json", "pyvenv.cfg")
"""These files mark a run and an environment, which must not replace those on the host."""
_PRIVATE = re.compile(
    r"\..*|.*\.(env|pem|key|p12|pfx|jks|keytab|tfstate|tfvars)|id_(rsa|dsa|ecdsa|ed25519)(_.*)?"
    r"|(.*[-_.])?(credentials?|secrets?|service[-_]account|key)\.(json|toml|ya?ml|ini|txt)"
    r"|credentials|kubeconfig",
    re.IGNORECASE | re.DOTALL,
)
"""Hidden names, and the usual names of keys and passwords."""
_CHUNK = 1 << 22
_SILENCE_SECONDS = 900
_NAMES_SHOWN = 8


class Selection(NamedTuple):
    files: set[str]
    private: set[str]
    """The files and folders that were left out because they may hold secrets."""


def sync(hosts: Mapping[int, Host], folder: str, paths: Iterable[str]) -> dict[int, dict[str, int]]:
    """By rank: the `files` and `bytes` sent, and how many files were `removed`."""
    tree = working_tree()
    named = Selection(set(), set())
    for path in paths:
        _walk(_inside(path), named, follow=True)
    private = sorted((tree.private | named.private) - named.files - tree.files)
    if private:
        more = f" and {len(private) - _NAMES_SHOWN:,} more" if len(private) > _NAMES_SHOWN else ""
        log.info(
            f"Not sent, since they are hidden or may hold secrets: "
            f"{', '.join(private[:_NAMES_SHOWN])}{more}. To send one, name it to `recpod pod sync`."
        )
    files = {}
    for name in sorted(tree.files | named.files):
        stat = Path(name).stat()
        if not os.access(name, os.R_OK):
            raise RecpodError(f"Cannot read {name}: Permission denied.")
        files[name] = stat.st_size, stat.st_mtime_ns, stat.st_mode & 0o777 | 0o600
    local_digest = functools.cache(lambda name: digest(Path(name)))

    def differs(name: str, remote_digest: str | None) -> bool:
        return remote_digest is None or remote_digest != local_digest(name)

    def on_reply(rank: int, reply: Reply) -> None:
        if "doubtful" in reply:
            digests = reply["doubtful"]
            names = [name for name in files if name in digests and differs(name, digests[name])]
            links.send(rank, names, _chunks(names))
        elif "kept" in reply:
            log.warning(
                f"{links.name(rank)} had {reply['count']:,} of these files in versions that sync "
                f"did not send. Those versions are kept in {reply['kept']}."
            )

    request = {"folder": folder, "files": files, "tree": sorted(tree.files)}
    with Links(hosts, "files", dict.fromkeys(hosts, request)) as links:
        results, errors = links.results(_SILENCE_SECONDS, on_reply)
    raise_any(errors)
    return results


def working_tree() -> Selection:
    """Under the working folder: what git tracks or would track, or without git every file.

    A private file is among them only if git tracks it.
    """
    if Path.cwd() in (Path.home(), *Path.home().parents):
        raise RecpodError(f"This would send all of {Path.cwd()}. Run it in your project's folder.")
    selection = Selection(set(), set())
    if not any((folder / ".git").exists() for folder in (Path.cwd(), *Path.cwd().parents)):
        _walk(Path(), selection, follow=True)
        return selection
    tracked, untracked = _listed_by_git("--cached"), _listed_by_git("--others")
    if not tracked | untracked:
        raise RecpodError("Cannot ask git which files to send: it ignores all that is here.")
    skipped = functools.cache(_is_skipped)
    for path in tracked | untracked:
        if any(map(skipped, path.parents[:-1])):
            continue
        private = [entry for entry in (path, *path.parents) if _PRIVATE.fullmatch(entry.name)]
        if private and path not in tracked:
            selection.private.add(private[-1].as_posix())
        else:
            _walk(path, selection)
    return selection


def _listed_by_git(which: str) -> set[Path]:
    """A failure is an error, because sending the files that git ignores could leak secrets."""
    command = ["git", "ls-files", "-z", which, "--exclude-standard"]
    try:
        git = subprocess.run(command, capture_output=True, timeout=_SILENCE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RecpodError(f"Cannot ask git which files to send: {error}.") from None
    if git.returncode:
        cause = git.stderr.decode(errors="replace").strip()
        raise RecpodError(f"Cannot ask git which files to send: {cause}")
    return {Path(os.fsdecode(name)) for name in git.stdout.split(b"\0") if name}


def _inside(name: str) -> Path:
    path = Path(os.path.relpath(name))
    if path.parts[:1] == ("..",):
        raise RecpodError(f"{name} is outside the working folder. Link to it from inside.")
    if not path.exists():
        raise RecpodError(f"{name} does not exist.")
    return path


def _walk(path: Path, selection: Selection, follow: bool = False) -> None:
    """Add a file, or a folder's files. `follow` enters even a link, a run or an environment."""
    if path.is_file():
        selection.files.add(path.as_posix())
    elif path.is_dir() and (follow or not (path.is_symlink() or _is_skipped(path))):
        for child in path.iterdir():
            if not _PRIVATE.fullmatch(child.name):
                _walk(child, selection)
            elif not (child.is_dir() and _is_skipped(child)):
                selection.private.add(child.as_posix())


def _is_skipped(folder: Path) -> bool:
    return folder.name in _NEVER or any((folder / mark).exists() for mark in _NOT_SOURCE)


def _chunks(names: list[str]) -> Iterator[bytes]:
    """The files' contents. Each chunk follows a line with its size, and size 0 ends a file."""
    for name in names:
        with Path(name).open("rb") as file:
            while chunk := file.read(_CHUNK):
                yield b"%d\n%b" % (len(chunk), chunk)
        yield b"0\n"
