"""flatload's exception classes, and the function through which it warns."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

from flatload._signals import ordinary
from flatload._stable import public, stable


@public
class FlatloadError(RuntimeError):
    """The base class of flatload's errors. An error about a bad argument is also a ValueError or a TypeError.

    Example:
        >>> try:
        ...     flatload.DataLoader(range(4), memory_budget="plenty")
        ... except flatload.FlatloadError as error:
        ...     print(isinstance(error, ValueError))
        True
    """


@public
class MemoryBudgetError(FlatloadError):
    """Raised during iteration if an explicit `memory_budget` is too small for new workers and one batch.

    The message gives a budget that would be enough. `memory_budget="auto"` never raises it.

    Example:
        >>> try:
        ...     list(flatload.DataLoader(range(4), num_workers=1, memory_budget="1MiB"))
        ... except flatload.MemoryBudgetError as error:
        ...     print(error)
        memory_budget is 1 MiB, but one batch takes ... Raise memory_budget to at least ...
    """


@public
class WorkerCrashError(FlatloadError):
    """Raised during iteration if a worker process died, and replacing it is impossible or doesn't help.

    That is the case when one batch has killed its worker three times, a worker dies as it starts, an iterable dataset
    gives other samples when it is read again, or the worker died holding a `multiprocessing` lock.

    Example:
        >>> import os
        >>> try:
        ...     list(flatload.DataLoader(range(4), num_workers=1, worker_init_fn=os._exit))
        ... except flatload.WorkerCrashError as error:
        ...     print(error)
        DataLoader worker (pid ...) exited unexpectedly ... It died while starting; ...
    """


@public
class FlatloadWarning(UserWarning):
    """The category of flatload's own warnings, such as the one for a replaced worker. A healthy run gives none.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", flatload.FlatloadWarning)  # Raise each one as an exception.
    """


@stable
class BadValueError(FlatloadError, ValueError):
    """A bad value. Callers may catch it as a FlatloadError or as a ValueError."""


@stable
class BadTypeError(FlatloadError, TypeError):
    """A bad type or unsupported operation. Callers may catch it as a FlatloadError or as a TypeError."""


def warn(message: str) -> None:
    """Issue a FlatloadWarning, attributed to the first calling line outside this package."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FlatloadWarning, stacklevel=level)


@contextlib.contextmanager
def starting(name: str) -> Iterator[None]:
    """Report a command that the system refuses to start as an error of the user's."""
    try:
        yield
    except ordinary(OSError) as error:
        cause = "the interpreter on its #! line is missing" if isinstance(error, FileNotFoundError) else error.strerror
        raise FlatloadError(f"{name!r} can't be started: {cause}.") from None


def printable(text: str) -> str:
    """Escape control characters, so that a name can't move the cursor or reorder a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
