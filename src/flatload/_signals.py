"""Letting whatever a signal handler raises reach the program.

Python runs a handler in the main thread, inside whichever frame comes next, and its exception may be of any class: a
timeout's is often a TimeoutError, and torchrun's is a plain Exception. So a clause that catches a broad class, and
doesn't raise it again, names it through `ordinary` or uses `suppress`. tests/test_signals.py checks each one.
`_lifetime` does the same job for finalizers.
"""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeGuard, TypeVar

E = TypeVar("E", bound=BaseException)
Handler = Callable[[int, FrameType | None], Any]

_SIGNALS = tuple(signal.valid_signals())
_PATIENCE_SECONDS = 1.0
_CO_VARARGS = 4  # Importing `inspect` for it would add a fifth to the memory of `flatload run`'s monitor.
_ACTION_BYTES = 256  # Room for any system's struct sigaction.

in_worker = False
"""In a worker a handler can only be the dataset's own, such as a timeout for one sample, so its errors are ordinary."""


class _NeverRaised(BaseException):
    pass


def ordinary(kind: type[E]) -> type[E]:
    """Write `except ordinary(OSError)` to catch a class of exception, unless a signal handler has raised it."""
    error = sys.exception()
    return _NeverRaised if isinstance(error, kind) and is_from_handler(error) else kind  # type: ignore[return-value]


class suppress(contextlib.suppress):
    """Like `contextlib.suppress`, but it lets a signal handler's exception through."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        return bool(error is not None and super().__exit__(kind, error, traceback) and not is_from_handler(error))


def is_interruption(error: BaseException | None) -> TypeGuard[BaseException]:
    """Whether an exception is meant to stop the program, and is no fault of the code that it came from."""
    return error is not None and (not isinstance(error, Exception) or is_from_handler(error))


def is_from_handler(error: BaseException) -> bool:
    """Whether an exception has come through the frame of a signal handler."""
    entry = error.__traceback__
    if in_worker or entry is None or entry.tb_next is None:
        return False
    # A handler may have deleted its arguments, or have been replaced by now, so it is looked for in both ways.
    installed = {getattr(handler, "__code__", None) for handler in _handlers().values()}
    while entry.tb_next is not None:
        caller, entry = entry.tb_frame, entry.tb_next
        if entry.tb_frame.f_code in installed or any(value is caller for value in _arguments(entry.tb_frame)):
            return True
    return False


def _arguments(frame: FrameType) -> list[Any]:
    """A handler's include the frame that it has interrupted."""
    code, values = frame.f_code, frame.f_locals
    found = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    rest = code.co_flags & _CO_VARARGS and values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    return [*found, *rest] if type(rest) is tuple else found


def _handlers() -> dict[int, Handler]:
    return {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}


_holding_in: int | None = None
"""The process whose handlers are being held back."""


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Run signal handlers after the block, and not in it.

    It is for starting and ending processes, where Python's fork hooks and multiprocessing's finalizers would swallow a
    handler's exception. A signal that comes again after a second is handled at once, in case the block is stuck.
    """
    global _holding_in
    if _holding_in == os.getpid() or threading.get_ident() != threading.main_thread().ident:
        yield
        return
    handlers, arrived, holder = _handlers(), dict[int, float](), os.getpid()

    def hold(number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if holder != os.getpid() or now - arrived.setdefault(number, now) > _PATIENCE_SECONDS:
            arrived.pop(number, None)
            handlers[number](number, frame)

    try:
        _holding_in = holder
        for number, handler in handlers.items():
            _swap(number, handler, hold)
        yield
    finally:
        try:
            _put_back(handlers, hold)
        finally:
            _holding_in, holder = None, 0
            _run(handlers, list(arrived))


def _put_back(handlers: dict[int, Handler], hold: Handler) -> None:
    try:
        for number, handler in handlers.items():
            _swap(number, hold, handler)
    except BaseException:  # One that is back already has raised.
        _put_back(handlers, hold)
        raise


def _run(handlers: dict[int, Handler], numbers: list[int]) -> None:
    if numbers:
        try:
            handlers[numbers[0]](numbers[0], sys._getframe())
        finally:
            _run(handlers, numbers[1:])


def _swap(number: int, old: Handler, new: Handler) -> None:
    """Change Python's handler only. `signal.signal` would also reset the flags, and any handler that C code has set."""
    if signal.getsignal(number) is old:
        sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_ACTION_BYTES)
        sigaction(number, None, action)
        try:
            signal.signal(number, new)
        finally:
            sigaction(number, action, None)
