"""Noticing that an iterable dataset takes its items from a multiprocessing queue, and so can't be read twice.

Trying would take items that belong to other batches, or wait for ever on a queue that the first reading had emptied.
"""

import functools
from collections.abc import Callable
from multiprocessing import queues
from typing import Any


def notice_reading(note: Callable[[], None]) -> None:
    """In a worker: have `note` called before each `get` from a queue."""

    def noting(get: Any) -> Any:
        @functools.wraps(get)
        def noted_get(*arguments: Any, **options: Any) -> Any:
            note()
            return get(*arguments, **options)

        return noted_get

    for kind in (queues.Queue, queues.SimpleQueue):
        kind.get = noting(kind.get)  # type: ignore[method-assign]
