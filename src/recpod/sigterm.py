"""SIGTERM handlers whose exceptions are never lost.

Python runs a handler wherever the main thread is. In a finalizer, or in the callback that JAX adds
to the garbage collector, what it raises is printed and dropped, and the program would go on.
"""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_RESEND_SECONDS = 0.05


@contextlib.contextmanager
def on_sigterm(react: Callable[[], object]) -> Iterator[None]:
    """Call `react` at each SIGTERM. If Python drops what it raises, that is raised again.

    Only the main thread may use this.
    """
    raised: list[BaseException] = []
    dropped: list[BaseException] = []
    main_thread = threading.get_ident()
    block_ended = threading.Event()
    previous_hook = sys.unraisablehook

    def handle(number: int, frame: FrameType | None) -> None:
        while frame is not None:
            if frame.f_code is on_unraisable.__code__ and dropped:
                return  # inside the hook it would be lost for good, so wait for `resend`
            frame = frame.f_back
        try:
            if dropped:
                raise dropped.pop()
            react()
        except BaseException as error:
            raised[:] = [error]
            raise

    def on_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if raised and unraisable.exc_value is raised[0]:
            dropped.append(raised.pop())
            threading.Thread(target=resend, name="recpod sigterm", daemon=True).start()
        else:
            previous_hook(unraisable)

    def resend() -> None:
        while not block_ended.wait(_RESEND_SECONDS) and dropped:
            signal.pthread_kill(main_thread, signal.SIGTERM)

    previous_handler = signal.signal(signal.SIGTERM, handle)
    sys.unraisablehook = on_unraisable
    try:
        yield
    finally:
        block_ended.set()
        sys.unraisablehook = previous_hook
        signal.signal(signal.SIGTERM, previous_handler)
    if dropped:
        raise dropped.pop()


def exiting_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """Exit with status 0 at the first SIGTERM. Later ones do not cut the clean-up short."""
    exiting = False

    def exit_once() -> None:
        nonlocal exiting
        if not exiting:
            exiting = True
            sys.exit(0)

    return on_sigterm(exit_once)
