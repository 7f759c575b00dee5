"""The checks that need no JAX: versions, the hardware that is plugged in, and permissions."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from recpod.checks.finding import Finding
from recpod.hardware.virtual_devices import missing_extra

_GOOGLE = "0x1ae0"
_TPU_CHIPS = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")
"""PCI device numbers, from v3 to TPU7x."""
_PLUGINS = {"libtpu": "tpu", "jax-cuda12-plugin": "cuda12", "jax-cuda13-plugin": "cuda13"}
_SHOWN = ("jax", "flax", "optax", "numba", *_PLUGINS, "jax-tpu-embedding")


def versions() -> Iterator[Finding]:
    """What is installed, against what recpod and JAX ask for."""
    installed = [name for name in _SHOWN if _version(name)]
    packages = ", ".join(f"{name} {_version(name)}" for name in ("recpod", *installed))
    yield Finding("versions", "ok", f"Python {platform.python_version()}, {packages}")
    yield from _unmet_requirements("recpod", [])
    yield from _unmet_requirements(
        "jax", [_PLUGINS[name] for name in installed if name in _PLUGINS]
    )


def _unmet_requirements(package: str, extras: list[str]) -> Iterator[Finding]:
    try:
        requirements = metadata.requires(package) or []
    except metadata.PackageNotFoundError:
        return
    for requirement in map(Requirement, requirements):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        version = _version(requirement.name)
        if not (version and requirement.specifier.contains(version, prereleases=True)):
            wanted = f"{requirement.name}{requirement.specifier}"
            problem = f"{package} needs {wanted}, and has {version or 'none'}"
            yield Finding("versions", "failed", problem, f"pip install '{wanted}'")


def plugged_in(root: Path) -> dict[str, list[Path]]:
    """For each platform whose chips this machine has, the device files that open them."""
    files = {}
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _GOOGLE and kind in _TPU_CHIPS:
                files["tpu"] = [*root.glob("dev/accel[0-9]*"), *root.glob("dev/vfio/[0-9]*")]
    if cards := list(root.glob("dev/nvidia[0-9]*")):
        files["gpu"] = cards
    return files


def access(root: Path, chips: dict[str, list[Path]]) -> Iterator[Finding]:
    for name, files in chips.items():
        title = f"{name.upper()} access"
        if extra := missing_extra(name):
            problem = f"this machine has a {name.upper()}, and JAX has no plug-in for it"
            yield Finding(title, "failed", problem, f"pip install 'recpod[{extra}]'")
        elif not files:
            remedy = "In Docker, run with --privileged. Otherwise use a TPU runtime's VM image."
            yield Finding(title, "failed", "the chips have no files under /dev", remedy)
        elif closed := [file for file in files if not os.access(file, os.R_OK | os.W_OK)]:
            remedy = (
                f"Join the group that owns it, or: sudo chmod a+rw {' '.join(map(str, closed))}"
            )
            yield Finding(title, "failed", f"this user may not open {closed[0]}", remedy)
        else:
            yield Finding(title, "ok", f"{len(files)} device files can be opened")
    if "tpu" not in chips:
        return
    for path in (root / "tmp/libtpu_lockfile", root / "tmp/tpu_logs"):
        if path.exists() and not os.access(path, os.W_OK):
            remedy = f"Once no other job uses the TPU: sudo rm -r {path}"
            yield Finding("TPU access", "failed", f"another user's libtpu left {path}", remedy)


def folders() -> Iterator[Finding]:
    home = Path.home()
    package = Path(__file__).parents[1]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    kernels = os.environ.get("NUMBA_CACHE_DIR") or (package if _writable(package) else cache)
    places = {
        "TMPDIR": Path(tempfile.gettempdir()),
        "RECPOD_HOME": Path(os.environ.get("RECPOD_HOME") or home / ".recpod").expanduser(),
        "XDG_CACHE_HOME": cache,
        "NUMBA_CACHE_DIR": Path(kernels),
    }
    closed = {variable: path for variable, path in places.items() if not _writable(path)}
    for variable, path in closed.items():
        remedy = f"Set {variable} to a folder that this user can write to."
        yield Finding("folders", "failed", f"{path} cannot be written to", remedy)
    if not closed:
        yield Finding("folders", "ok", "temporary files, jobs' logs and caches can be written")


def _writable(path: Path) -> bool:
    """Whether the folder can be written to, or else made."""
    nearest = next(filter(os.path.exists, (path, *path.absolute().parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None
