"""The changes that `install()` has made to other libraries, kept so that `uninstall()` can take them back."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

undo = ExitStack()
are_made = False
resumes = True
"""Whether frameworks' checkpoints are to gain and restore loaders' places."""


def wrap(holder: Any, name: str, wrapper: Callable[..., Any], *, lasting: bool = False) -> None:
    """Replace a function with one that calls `wrapper`, and passes the original before its own arguments.

    A `lasting` change stays after `uninstall()`.
    """
    original = vars(holder)[name]

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    if not lasting:
        undo.callback(setattr, holder, name, original)
    setattr(holder, name, wrapped)
