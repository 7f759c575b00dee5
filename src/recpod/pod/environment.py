"""What `setup` sends: this very recpod as a wheel, and the versions installed beside it."""

import base64
import hashlib
import io
import platform
import re
import zipfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from recpod.config import decode_text_file
from recpod.errors import RecpodError, quote

_PACKAGE = Path(__file__).parents[1]


def install_request(packages: Sequence[str], requirements: Path | None) -> dict[str, Any]:
    """The request that `on_host.install` takes."""
    for package in packages:
        if not re.match(r"\w", package):
            raise RecpodError(
                f"--with takes a requirement, such as 'recpod[cuda]', not {quote(package)}."
            )
    try:
        extra = decode_text_file(requirements.read_bytes(), "replace") if requirements else ""
    except OSError as error:
        raise RecpodError(f"Cannot read {requirements}: {error.strerror}.") from None
    name, wheel = _wheel()
    files = {name: wheel, "pins.txt": _pins().encode(), "requirements.txt": extra.encode()}
    arguments = ["--constraints", "pins.txt", "--requirements", "requirements.txt"]
    return {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "files": {name: base64.b64encode(content).decode() for name, content in files.items()},
        "arguments": [*arguments, "--reinstall-package", "recpod", f"./{name}", *packages],
    }


def _pins() -> str:
    """Constraints with the versions installed here, less local labels such as `+cpu`."""
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        if package.name and package.name != "recpod" and not package.read_text("direct_url.json"):
            name = re.sub(r"[-_.]+", "-", package.name).lower()
            versions.setdefault(name, package.version.partition("+")[0])
    return "".join(f"{name}=={version}\n" for name, version in sorted(versions.items()))


def _wheel() -> tuple[str, bytes]:
    """Its name and content, made from the installed files with no source tree or build tool."""
    installed = metadata.distribution("recpod")
    info = f"recpod-{installed.version}.dist-info"
    files = {
        f"recpod/{path.relative_to(_PACKAGE).as_posix()}": path.read_bytes()
        for path in sorted(_PACKAGE.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for name in ("METADATA", "entry_points.txt"):
        files[f"{info}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{name},sha256={_hash(content)},{len(content)}" for name, content in files.items()]
    files[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,\n"]).encode()
    wheel = io.BytesIO()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return f"recpod-{installed.version}-py3-none-any.whl", wheel.getvalue()


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
