"""Going through a large container's items, without copying the heap and with progress shown if it takes long."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeVar

from flatload._signals import deferred, ordinary
from flatload.memory.segment import FileDescriptor
from flatload.packing.discovery import LargeContainer

if TYPE_CHECKING:
    from rich.progress import Progress

R = TypeVar("R")

_CHUNK_BYTES = 512 * 1024  # A chunk stays in the processor's cache between the steps that are applied to it.
_SLICE_BYTES = 96 * 1024 * 1024
_NEGLIGIBLE_BYTES = 1024 * 1024
_QUIET_SECONDS = 2.0


class ChunkReader:
    """Applies functions to the items of containers, a chunk at a time.

    Merely looking at an object writes its reference count. While forked workers share this process's heap, that
    would copy all of it here. With `isolated`, short-lived children do the looking, a slice each, and the pages that
    they copy go with them.
    """

    def __init__(self, expected_items: int, *, isolated: bool) -> None:
        self._isolated = isolated
        self._expected, self._done = expected_items, 0
        self._started = time.monotonic()
        self._bar: Progress | None = None

    def map(self, source: LargeContainer, apply: Callable[[list[Any], int], R], *, keys: bool = False) -> Iterator[R]:
        """Yield `apply(chunk, position of its first item)` over the container's values, or its keys."""
        length = len(source.container)
        item_bytes = max(source.heap // length, 64)
        step = max(_CHUNK_BYTES // item_bytes, 1)

        def over(start: int, stop: int) -> Iterator[R]:
            items = _from(source, start, keys)
            for position in range(start, stop, step):
                yield apply(list(islice(items, min(step, stop - position))), position)

        isolated = self._isolated and length * item_bytes > _NEGLIGIBLE_BYTES
        span = max(_SLICE_BYTES // item_bytes, 1) if isolated else length
        for start in range(0, length, span):
            results = over(start, min(start + span, length))
            for result in _in_child(results) if isolated else results:
                self._advance(step)
                yield result

    def _advance(self, items: int) -> None:
        self._done += items
        if self._bar is None and time.monotonic() - self._started > _QUIET_SECONDS and _on_terminal():
            from rich.console import Console
            from rich.progress import Progress

            # No refresh thread: the workers are about to be forked.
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


def _from(source: LargeContainer, start: int, keys: bool) -> Iterator[Any]:
    container = source.container
    if start and type(container) in (list, tuple):
        return map(container.__getitem__, range(start, len(container)))
    return islice(container if keys else source.values(), start, None)


def _in_child(results: Iterable[R]) -> Iterator[R]:
    """Run a generator in a forked child, and yield or raise what it does."""
    reader, writer = map(FileDescriptor, os.pipe())
    message, pid = None, 0
    try:
        with deferred():
            if not (pid := os.fork()):
                _send_and_exit(results, reader, writer)
        writer.close()
        with open(reader.fd, "rb", closefd=False) as source:
            while message := pickle.load(source):
                if isinstance(message, Exception):
                    raise message
                yield message[0]
    finally:
        reader.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # The program may ignore SIGCHLD.
            if pid and message != ():
                os.kill(pid, signal.SIGKILL)
            if pid:
                os.waitpid(pid, 0)


def _send_and_exit(results: Iterable[Any], reader: FileDescriptor, writer: FileDescriptor) -> NoReturn:
    try:
        gc.disable()
        reader.close()
        with open(writer.detach(), "wb") as pipe:
            try:
                for result in results:
                    pickle.dump((result,), pipe)
                pickle.dump((), pipe)
            except ordinary(Exception) as error:
                pickle.dump(error, pipe)
    finally:
        os._exit(0)
