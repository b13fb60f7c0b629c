"""The events that the loader emits for tools that watch it. This module must not import torch."""

from collections.abc import Callable
from typing import Any, Protocol


class LoaderListener(Protocol):
    """Each method is called in the process and thread where the event happens, and must not raise."""

    def iterator_starting(self, loader: Any) -> Callable[[Any], None]:
        """`iter(loader)` has been called, and has started no worker yet. The result is called with the iterator."""

    def fetch_starting(self, collate_fn: Any, stream: Any) -> None:
        """A batch is about to be made. `stream` is an iterable dataset's iterator, and otherwise None."""

    def batch_delivered(self, iterator: Any, batch: Any, asked_at: float) -> None:
        """`next(iterator)`, which was called at this monotonic time, is about to return a batch."""


listeners: list[LoaderListener] = []
"""Forked workers inherit these listeners. A spawned worker has only those that it adds itself."""

watchers: list[Callable[[Any, Any], None]] = []
"""Each is called with a loader and its `Engine` whenever the engine begins an epoch of it, or declines to."""

wait_watchers: list[Callable[[int, Callable[[], str]], None]] = []
"""Each is called every second in which no worker answers a waiting consumer. It gets the number of such seconds
in this wait, and a function that says in a sentence what is waited for."""


def announce(loader: Any, engine: Any) -> None:
    for watcher in watchers:
        watcher(loader, engine)
