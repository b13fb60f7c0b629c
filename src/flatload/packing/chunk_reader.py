"""Going through a large container's items, with progress shown if it takes long."""

import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar

from flatload.objects.walk import values_of
from flatload.packing.discovery import LargeContainer

if TYPE_CHECKING:
    from rich.progress import Progress

R = TypeVar("R")

_CHUNK_BYTES = 512 * 1024  # A chunk stays in the processor's cache between the steps that are applied to it.
_QUIET_SECONDS = 2.0


class ChunkReader:
    """Applies functions to the items of containers, a chunk at a time."""

    def __init__(self, expected_items: int) -> None:
        self._expected, self._done = expected_items, 0
        self._started = time.monotonic()
        self._bar: Progress | None = None

    def map(self, source: LargeContainer, apply: Callable[[list[Any], int], R], *, keys: bool = False) -> Iterator[R]:
        """Yield `apply(chunk, position of its first item)` over the container's values, or its keys."""
        length = len(source.container)
        item_bytes = max(source.heap // length, 64)
        step = max(_CHUNK_BYTES // item_bytes, 1)
        items = iter(source.container if keys else values_of(source.container))
        for position in range(0, length, step):
            yield apply(list(islice(items, min(step, length - position))), position)
            self._advance(step)

    def _advance(self, items: int) -> None:
        self._done += items
        if self._bar is None and time.monotonic() - self._started > _QUIET_SECONDS and _on_terminal():
            from rich.console import Console
            from rich.progress import Progress

            # No refresh thread: workers may be forked next.
            console = Console(stderr=True)
            self._bar = Progress(console=console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._bar.add_task("flatload: packing the dataset", total=100)
            self._bar.start()
        if self._bar is not None:
            task, percent = self._bar.tasks[0], min(100 * self._done // self._expected, 99)
            if percent != task.completed:
                self._bar.update(task.id, completed=percent, refresh=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.stop()


def _on_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()
