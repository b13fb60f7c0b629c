"""Following every loader in a process: flatload's through its events, and torch's by wrapping a few methods.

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
from flatload.doctor.probe.client import RecorderClient
from flatload.loader import events

if TYPE_CHECKING:
    from flatload.doctor.probe.trainer import TrainerProbe
    from flatload.doctor.probe.worker import WorkerProbe

ENTRY = f"{__name__}:start"
"""The function for `_startup.environment` to call, with the recorder's address and pid."""

_PR_SET_PTRACER = 0x59616D61
# The second is what torch raises when there is no room for a descriptor that a worker has sent.
_OUT_OF_FILES = ("Too many open files", "received 0 items of ancdata")

Method = Callable[..., Any]


def start(recorder: tuple[str, int]) -> None:
    ProbeHooks(*recorder)


def _allow_reading(pid: int) -> None:
    """Let the recorder and its profiler read this process's memory, where Yama allows that only to ancestors."""
    import ctypes

    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(pid), 0, 0, 0)


class ProbeHooks:
    """A `LoaderListener` that forwards events to a TrainerProbe or a WorkerProbe, according to the process."""

    def __init__(self, address: str, recorder_pid: int = 0) -> None:
        self._recorder_pid = recorder_pid
        self.client = RecorderClient(address)
        self._trainer: TrainerProbe | None = None
        self._worker: WorkerProbe | None = None
        self._inherited = 0
        self._undo: list[Callable[[], object]] = [lambda: atexit.unregister(self._finish)]
        atexit.register(self._finish)
        events.listeners.append(self)
        self._undo.append(lambda: events.listeners.remove(self))
        os.register_at_fork(after_in_child=self._forked)
        # `_torch` may itself be what imports torch, so wait until it has finished loading before using it.
        self._await("flatload._torch", self._wrap_torch)
        self._await("torch", lambda _: importlib.import_module("flatload._torch"))

    def remove(self, error: BaseException | None = None) -> None:
        """Take the hooks off. `error` is the exception that ended the watched block, if one did."""
        self._report_end(error)
        if self._trainer:
            self._trainer.close()
        self.client.close()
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
            # If other code has wrapped our wrapper, leave it. With the client closed it only forwards calls.
            if vars(kind).get(name) is wrapped:
                setattr(kind, name, original)

        self._undo.append(undo)

    def _wrap_torch(self, names: Any) -> None:
        _allow_reading(self._recorder_pid)
        self._wrap(names.DataLoader, "__init__", self._creating)
        self._wrap(names.BaseIterator, "__next__", self._delivering)
        for kind in names.ITERATORS:
            self._wrap(kind, "__init__", self._starting)
        for kind in names.FETCHERS:
            self._wrap(kind, "fetch", functools.partial(self._fetching, names.fetcher_parts))

    def _forked(self) -> None:
        self._trainer = self._worker = None
        self.client.restart()
        if self.client.open and "torch" in sys.modules:
            _allow_reading(self._recorder_pid)

    def _finish(self) -> None:
        self._report_end(getattr(sys, "last_value", None))

    def _report_end(self, error: BaseException | None) -> None:
        texts = [part for part in error.args if isinstance(part, str)] if error else []
        out_of_files = any(words in text for words in _OUT_OF_FILES for text in texts)
        if self._trainer:
            self._trainer.report_progress(patience=0.5)
            if out_of_files and error and (trace := error.__traceback__):
                while trace.tb_next:
                    trace = trace.tb_next
                self._trainer.take_snapshot(raised_in=trace.tb_frame)
        self.client.send("finished", error=type(error).__name__ if error else "", out_of_files=out_of_files)

    def trainer(self) -> "TrainerProbe":
        if self._trainer is None:
            from flatload.doctor.probe.trainer import TrainerProbe

            self._trainer = TrainerProbe(self.client)
        return self._trainer

    def iterator_starting(self, loader: Any) -> Callable[[Any], None]:
        if not self.client.open or self._worker:
            return lambda iterator: None
        trainer = self.trainer()
        start = trainer.starting(loader)
        self._inherited = start.anonymous
        return lambda iterator: trainer.started(iterator, start)

    def fetch_starting(self, collate_fn: Any, stream: Any) -> None:
        if self.client.open and (self._worker or not (self._trainer and self._trainer.loading)):
            if self._worker is None:
                from flatload.doctor.probe.worker import WorkerProbe

                self._worker = WorkerProbe(self.client, self._inherited)
            self._worker.fetching(collate_fn, stream)

    def batch_delivered(self, iterator: Any, batch: Any, asked_at: float) -> None:
        if self.client.open and not self._worker:
            self.trainer().delivered(iterator, batch, asked_at)

    def _creating(self, original: Method) -> Method:
        def create(loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            if self.client.open:
                self.trainer().created(loader)

        return create

    def _starting(self, original: Method) -> Method:
        def start(iterator: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            started = self.iterator_starting(loader)
            original(iterator, loader, *args, **kwargs)
            started(iterator)

        return start

    def _delivering(self, original: Method) -> Method:
        def deliver(iterator: Any) -> Any:
            try:
                asked_at = monotonic()
                batch = original(iterator)
                if (trainer := self._trainer) and self.client.open and not self._worker:
                    trainer.delivered(iterator, batch, asked_at)  # One call fewer shows in a loop that does nothing.
                else:
                    self.batch_delivered(iterator, batch, asked_at)
                return batch
            except StopIteration:
                if self._trainer:
                    self._trainer.epoch_changed()
                raise
            finally:
                del iterator  # A traceback keeps this frame, and must not keep the workers alive through it.

        return deliver

    def _fetching(self, parts_of: Callable[[Any], tuple[Any, Any]], original: Method) -> Method:
        def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
            if self._worker or not (self._trainer and self._trainer.loading):
                self.fetch_starting(*parts_of(fetcher))
            return original(fetcher, possibly_batched_index)

        return fetch
