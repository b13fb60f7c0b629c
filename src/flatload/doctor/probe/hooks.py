"""Wrapping the few methods that every loader passes through, once the program has imported them.

This is imported at the start of every Python process in the job, so it imports next to nothing itself.
"""

import atexit
import functools
import importlib
import os
import sys
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from flatload._startup import when_imported
from flatload.doctor.probe.line import Line

if TYPE_CHECKING:
    from flatload.doctor.probe.trainer import Trainer
    from flatload.doctor.probe.worker import Worker

ENTRY = f"{__name__}:Hooks"
"""What `_startup.environment` is to call, with the recorder's address."""

Method = Callable[..., Any]


class Hooks:
    def __init__(self, address: str) -> None:
        self.line = Line(address)
        self._trainer: Trainer | None = None
        self._worker: Worker | None = None
        self._inherited = 0
        self._undo: list[Callable[[], object]] = [lambda: atexit.unregister(self._finish)]
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._forked)
        # Importing `_torch` may be what imports torch, and then it is ready only later.
        self._await("flatload._torch", self._wrap_torch)
        self._await("torch", lambda _: importlib.import_module("flatload._torch"))
        self._await("flatload.loader.engine", lambda module: self._wrap(module.Engine, "iterate", self._starting))
        self._await("flatload.loader.iterator", lambda m: self._wrap(m.BatchIterator, "__next__", self._delivering))
        self._await("flatload.loader.fetcher", lambda module: self._wrap(module.Fetcher, "fetch", self._fetching))

    def remove(self) -> None:
        self._finish()
        self.line.close()
        while self._undo:
            self._undo.pop()()
        self._trainer = self._worker = None

    def _await(self, name: str, callback: Callable[[Any], Any]) -> None:
        self._undo.append(when_imported(name, callback))

    def _wrap(self, kind: type, name: str, wrapper: Callable[[Method], Method]) -> None:
        original = vars(kind)[name]
        wrapped = functools.wraps(original)(wrapper(original))
        setattr(kind, name, wrapped)

        def undo() -> None:
            # Under someone else's wrapper ours has to stay. With the line closed it only passes calls on.
            if vars(kind).get(name) is wrapped:
                setattr(kind, name, original)

        self._undo.append(undo)

    def _wrap_torch(self, names: Any) -> None:
        self._wrap(names.DataLoader, "__init__", self._creating)
        self._wrap(names.BaseIterator, "__next__", self._delivering)
        for kind in names.ITERATORS:
            self._wrap(kind, "__init__", self._starting)
        for kind in names.FETCHERS:
            self._wrap(kind, "fetch", self._fetching)

    def _forked(self) -> None:
        self._trainer = self._worker = None
        self.line.restart()

    def _finish(self) -> None:
        if self._trainer:
            self._trainer.report_progress(patience=0.5)
        error = getattr(sys, "last_type", None)
        self.line.send("finished", error=error.__name__ if error else "")

    def trainer(self) -> "Trainer":
        if self._trainer is None:
            from flatload.doctor.probe.trainer import Trainer

            self._trainer = Trainer(self.line)
        return self._trainer

    def _creating(self, original: Method) -> Method:
        def create(loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            if self.line.open:
                self.trainer().created(loader)

        return create

    def _starting(self, original: Method) -> Method:
        """For an iterator's constructor, or a method that returns an iterator. Either takes the loader."""

        def start(first: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
            if not self.line.open or self._worker:
                return original(first, loader, *args, **kwargs)
            trainer = self.trainer()
            launch = trainer.starting(loader)
            self._inherited = launch.anonymous
            iterator = original(first, loader, *args, **kwargs)
            trainer.started(first if iterator is None else iterator, launch)
            return iterator

        return start

    def _delivering(self, original: Method) -> Method:
        def deliver(iterator: Any) -> Any:
            try:
                if not self.line.open or self._worker:
                    return original(iterator)
                asked = monotonic()
                batch = original(iterator)
                (self._trainer or self.trainer()).delivered(iterator, batch, asked)
                return batch
            finally:
                del iterator  # A traceback keeps this frame, and must not keep the workers alive through it.

        return deliver

    def _fetching(self, original: Method) -> Method:
        def fetch(fetcher: Any, *args: Any, **kwargs: Any) -> Any:
            if self.line.open and (self._worker or not (self._trainer and self._trainer.loading)):
                if self._worker is None:
                    from flatload.doctor.probe.worker import Worker

                    self._worker = Worker(self.line, self._inherited)
                self._worker.fetching(fetcher)
            return original(fetcher, *args, **kwargs)

        return fetch
