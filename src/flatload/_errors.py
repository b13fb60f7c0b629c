"""The exception family, and the one way that the package warns."""

import os
import sys
import warnings
from types import FrameType

from flatload._stable import public, stable


@public
class FlatloadError(RuntimeError):
    """The base of every error that flatload raises."""


@public
class MemoryBudgetError(FlatloadError):
    """An explicit `memory_budget` can't be met."""


@public
class WorkerCrashError(FlatloadError):
    """A worker process died, and replacing it is impossible or doesn't help."""


@public
class FlatloadWarning(UserWarning):
    """The category of every warning that flatload gives."""


@stable
class BadValueError(FlatloadError, ValueError):
    """A refused value, which callers may catch as either kind."""


@stable
class BadTypeError(FlatloadError, TypeError):
    """A refused type or operation, which callers may catch as either kind."""


def warn(message: str) -> None:
    """Give a FlatloadWarning that points at the caller's own line."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FlatloadWarning, stacklevel=level)
