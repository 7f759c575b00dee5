"""A file's bytes, decompressed according to how they begin rather than to its name."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from recpod.errors import RecpodError
from recpod.fs.objects import Url
from recpod.io.readers import published
from recpod.io.readers.files import File, is_data, refuse_versioned

_FREE_BYTES = 1 << 26
"""Any file may grow to this, however small it is."""
_HEAD, _PIECE = 512, 1 << 24
_DAMAGE = (
    *(OSError, EOFError, ValueError, RuntimeError),
    *(lzma.LZMAError, zlib.error, zipfile.BadZipFile, tarfile.TarError),
)
_OPENERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.input_stream(file, compression="zstd"),
}


class Unpacked:
    """A stream that refuses to grow past `data.max_expansion`. `head` is its first bytes.

    `name` is that of the file, or of the member of an archive.
    """

    def __init__(
        self, stream: IO[bytes], file: IO[bytes], path: File, size: int, expansion: float
    ) -> None:
        self._stream, self._file, self._path = stream, file, path
        self.size, self._expansion = size, expansion
        self.name, self._count = str(path), 0
        self._ahead = b""
        self.head = self._ahead = self.read(_HEAD)

    def read(self, size: int = -1) -> bytes:
        """Fewer bytes than `size` only at the end."""
        wanted = sys.maxsize if size < 0 else size
        parts = [self._ahead[:wanted]]
        self._ahead = self._ahead[wanted:]
        wanted -= len(parts[0])
        with _unless_damaged(self._path):
            while wanted:
                part = self._stream.read(min(wanted, _PIECE))
                if not part:
                    break
                parts.append(part)
                wanted -= len(part)
                self._count += len(part)
                check_expansion(self._path, self.size, self._count, self._expansion)
        return b"".join(filter(None, parts))

    def chunks(self) -> Iterator[bytes]:
        """The rest, in parts that fit the processor's cache, unless each part takes a request."""
        size = 1 << 22 if isinstance(self._path, Url) else 1 << 18
        return iter(lambda: self.read(size), b"")

    def seekable_file(self) -> IO[bytes]:
        """The whole content as a file. Call it before anything is read."""
        return self._file if self._stream is self._file else io.BytesIO(self.read())

    @property
    def share_read(self) -> float:
        return min(self._file.tell() / max(self.size, 1), 1.0)

    def around(self, stream: Any) -> "Unpacked":
        return Unpacked(stream, self._file, self._path, self.size, self._expansion)


@contextlib.contextmanager
def opened(path: File, expansion: float, part: published.Part = "log") -> Iterator[Unpacked]:
    """The file's content. That of an archive is its one data file, or `part` of a published set."""
    with contextlib.ExitStack() as stack:

        def decompressed() -> Unpacked:
            file = stack.enter_context(_open(path))
            start = file.read(16)
            size = file.seek(0, io.SEEK_END)
            file.seek(0)
            for mark, opener in _OPENERS.items():
                if re.match(mark, start):
                    return Unpacked(opener(file), file, path, size, expansion)
            return Unpacked(file, file, path, size, expansion)

        with _unless_damaged(path):
            content = decompressed()
            if content.head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in content.head[:257]:
                names = [member.name for member in _tar(content, stack) if member.isfile()]
                name = _chosen(path, names, part)
                content = decompressed()  # listing the members has read the stream to its end
                tar = _tar(content, stack)
                member = next(member for member in tar if member.name == name)
                content = content.around(tar.extractfile(member))
                content.name = name
            elif is_zip(content.head):
                file = content.seekable_file()
                archive = zipfile.ZipFile(file)
                entries = [entry for entry in archive.infolist() if not entry.is_dir()]
                names = [entry.filename for entry in entries]
                if "[Content_Types].xml" in names:  # a workbook, which is given as it is
                    stated = sum(entry.file_size for entry in entries)
                    check_expansion(path, content.size, stated, expansion)
                    file.seek(0)
                    content = content.around(file)
                else:
                    name = _chosen(path, names, part)
                    content = content.around(archive.open(name))
                    content.name = name
        yield content


def _open(path: File) -> IO[bytes]:
    if isinstance(path, Url):
        return path.open()
    try:
        return path.open("rb") if path.is_file() else io.BytesIO(path.read_bytes())  # or a pipe
    except OSError as error:
        raise RecpodError(f"Cannot read {path}: {error.strerror}.") from None


def _tar(stream: Any, stack: contextlib.ExitStack) -> tarfile.TarFile:
    return stack.enter_context(tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16))


@contextlib.contextmanager
def _unless_damaged(path: File) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise RecpodError(f"{path} is cut short or damaged: {error}. Copy it again.") from None


def is_zip(raw: bytes) -> bool:
    return raw.startswith(b"PK\x03\x04")


def check_expansion(path: File, size: int, expanded: int, expansion: float) -> None:
    if expanded > max(_FREE_BYTES, expansion * size):
        raise RecpodError(
            f"{path} unpacks to over {expansion:g} times its {size:,} bytes, as no ordinary log "
            "does. If you trust it, raise data.max_expansion."
        )


def _chosen(path: File, names: list[str], part: published.Part) -> str:
    refuse_versioned(path, (folder for name in names for folder in name.split("/")))
    names = [name for name in names if is_data(name.removeprefix("./").split("/"))]
    if known := published.member(names, part, str(path)):
        return known
    if len(names) != 1:
        raise RecpodError(f"{path} holds {len(names)} data files. Unpack it and name the log.")
    return names[0]
