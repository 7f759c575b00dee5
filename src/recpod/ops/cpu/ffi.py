"""A Python function as a target of XLA's foreign function interface, whose C structures these are.

JAX's own callbacks do the same, but it keeps no program that has one in its cache of compiled code.
"""

import ctypes
import traceback
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax

Handler = Callable[[bytes, list[int | None]], None]
"""It takes the call's one attribute, and the address of each argument and then of each result."""

_VERSION = 0, 3
_METADATA, _INTERNAL_ERROR = 1, 13
_registered: list[object] = []
"""XLA holds only their addresses."""


def _structure(**fields: Any) -> Any:
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


_HEAD = {"struct_size": c_size_t, "extension": c_void_p}
_Version = _structure(**_HEAD, major=c_int, minor=c_int)
_Metadata = _structure(struct_size=c_size_t, version=_Version, traits=ctypes.c_uint32)
_Extension = _structure(
    struct_size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata)
)
_Error = _structure(**_HEAD, message=c_char_p, code=c_int)
_Api = _structure(
    **_HEAD,
    version=_Version,
    internal=c_void_p,
    create_error=ctypes.CFUNCTYPE(c_void_p, POINTER(_Error)),
)
_Buffer = _structure(**_HEAD, dtype=c_int, data=c_void_p)
_Buffers = _structure(**_HEAD, size=c_int64, types=c_void_p, buffers=POINTER(POINTER(_Buffer)))
_Text = _structure(start=c_void_p, length=c_size_t)
_Attributes = _structure(
    **_HEAD, size=c_int64, types=c_void_p, names=c_void_p, values=POINTER(POINTER(_Text))
)
_CallFrame = _structure(
    struct_size=c_size_t,
    extension=POINTER(_Extension),
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    arguments=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


def register(name: str, handler: Handler) -> None:
    """For `jax.ffi.ffi_call(name, ...)`, with one attribute, which is text."""

    @ctypes.CFUNCTYPE(c_void_p, POINTER(_CallFrame))
    def target(pointer: Any) -> int | None:
        frame = pointer[0]
        try:
            if frame.extension and frame.extension[0].type == _METADATA:
                metadata = frame.extension[0].metadata[0]
                metadata.version.major, metadata.version.minor, metadata.traits = *_VERSION, 0
                return None
            text = frame.attributes.values[0][0]
            addresses = [
                buffer[0].data
                for group in (frame.arguments, frame.results)
                for buffer in group.buffers[: group.size]
            ]
            handler(ctypes.string_at(text.start, text.length), addresses)
        except BaseException:  # ctypes would print it, and XLA go on with unwritten results
            message = traceback.format_exc().encode()
            error = _Error(ctypes.sizeof(_Error), None, message, _INTERNAL_ERROR)
            return int(frame.api[0].create_error(error))
        return None

    _registered.append(target)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(target), platform="cpu")
