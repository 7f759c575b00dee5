"""The hardware that operations are traced for. It need not be the one that JAX runs on."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import jax

from recpod.schema import Attention


class Target(NamedTuple):
    platform: str
    """`cpu`, `gpu` or `tpu`. Any other has no kernels."""
    attention: Attention
    interpret: bool = False
    """Whether Pallas kernels run in its interpreter, on any device."""

    @property
    def on_cpu(self) -> bool:
        """Whether sequence models take the CPU's kernels."""
        return self.platform == "cpu" and self.attention == "kernel"


PORTABLE = Target("any", "plain")
_CHOSEN = contextvars.ContextVar[Target | None]("target", default=None)


def current() -> Target:
    """The chosen target. By default it is JAX's device, with no kernel that it might refuse."""
    if chosen := _CHOSEN.get():
        return chosen
    platform = jax.default_backend()
    return Target(platform, "kernel" if platform == "cpu" else "blockwise")


@contextlib.contextmanager
def targeting(target: Target) -> Iterator[None]:
    """Choose the target of all that this thread traces. What JAX traced before stays as it is."""
    token = _CHOSEN.set(target)
    try:
        yield
    finally:
        _CHOSEN.reset(token)
