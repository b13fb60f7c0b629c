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

from flatload._lifetime import WeakKeys
from flatload._signals import ordinary
from flatload._startup import when_imported
from flatload.doctor.probe.client import COMPARED_EPOCHS, RecorderClient
from flatload.loader import events

if TYPE_CHECKING:
    from flatload.doctor.probe.reading import ReadingWitness
    from flatload.doctor.probe.trainer import TrainerProbe
    from flatload.doctor.probe.worker import WorkerProbe

ENTRY = f"{__name__}:start"
"""The function for `_startup.environment` to call, with the recorder's address and pid."""

_FETCHER = "flatload.loader.fetch.fetcher"
_PR_SET_PTRACER = 0x59616D61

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
        self._witnesses = WeakKeys["ReadingWitness"]()
        self._epochs_to_witness = COMPARED_EPOCHS
        self._undo: list[Callable[[], object]] = [lambda: atexit.unregister(self._finish)]
        atexit.register(self._finish)
        events.listeners.append(self)
        self._undo.append(lambda: events.listeners.remove(self))
        os.register_at_fork(after_in_child=self._forked)
        # `_torch` may itself be what imports torch, so wait until it has finished loading before using it.
        self._await("flatload._torch", self._wrap_torch)
        self._await("torch", lambda _: importlib.import_module("flatload._torch"))
        self._await(_FETCHER, lambda module: self._around(module.BatchFetcher, "fetch", self._fetch_ours))
        # A worker of torch's only prints an error that comes as it sends a batch.
        self._await("multiprocessing.queues", lambda m: self._around(m.Queue, "_on_queue_feeder_error", self._feed))
        self._await("torch.distributed.device_mesh", lambda m: self._notice_splitting(m.DeviceMesh))
        self._await("torch.distributed.pipelining", lambda m: self._notice_splitting(m.PipelineStage))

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

    def _around(self, kind: Any, name: str, hook: Method) -> None:
        """Have a method's calls go to a hook, which is given the method and then the arguments."""
        self._wrap(kind, name, lambda original: lambda *args, **kwargs: hook(original, *args, **kwargs))

    def _wrap(self, kind: Any, name: str, wrapper: Callable[[Method], Method]) -> None:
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
        self._around(names.DataLoader, "__init__", self._create)
        self._around(names.DataLoader, "__iter__", functools.partial(self._restart, names))
        self._around(names.torch.autograd, "backward", self._backward)
        self._wrap(names.BaseIterator, "__next__", self._delivering)
        for kind in names.ITERATORS:
            self._around(kind, "__init__", self._start)
        for kind in names.FETCHERS:
            self._wrap(kind, "fetch", functools.partial(self._fetching, names.fetcher_parts))

    def _notice_splitting(self, kind: type) -> None:
        """Tensor and pipeline parallelism make objects of this class, and their ranks read the same data on purpose."""

        def create(original: Method, made: Any, /, *args: Any, **kwargs: Any) -> None:
            original(made, *args, **kwargs)
            self.client.may_split_model = True

        if "__init__" in vars(kind):  # A torch without distributed support has only a stand-in.
            self._around(kind, "__init__", create)

    def _witness(self, fetcher: Any, *, is_new: bool = False) -> "ReadingWitness | None":
        """Return the witness of a fetcher's epoch, as long as that wants to see its batches."""
        if is_new or (witness := self._witnesses.get(fetcher)) is None:
            from flatload.doctor.probe.reading import ReadingWitness

            self._epochs_to_witness -= 1
            self._witnesses[fetcher] = witness = ReadingWitness(self.client, is_wanted=self._epochs_to_witness >= 0)
        return None if witness.is_done else witness

    def _forked(self) -> None:
        self._trainer = self._worker = None
        self.client.restart()
        if self.client.open and "torch" in sys.modules:
            _allow_reading(self._recorder_pid)

    def _finish(self) -> None:
        self._report_end(getattr(sys, "last_value", None))

    def _report_error(self, error: BaseException | None) -> str:
        """Send the end of what an error and its causes say, where a worker's own traceback ends too."""
        texts: list[str] = []
        while error is not None and len(texts) < 8:
            texts.append(" ".join(part[-600:] for part in error.args if type(part) is str))
            error = error.__cause__ or error.__context__
        if text := "\n".join(texts):
            self.client.send("failure", text=text)
        return text

    def _report_end(self, error: BaseException | None) -> None:
        text = self._report_error(error)
        if self._trainer:
            from flatload.doctor.record import OUT_OF_FILES

            self._trainer.report_progress(patience=0.5)
            if error and (trace := error.__traceback__) and any(words in text for words in OUT_OF_FILES):
                while trace.tb_next:
                    trace = trace.tb_next
                self._trainer.take_snapshot(raised_in=trace.tb_frame)
        self.client.send("finished", error=type(error).__name__ if error else "")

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
        self._inherited, self._epochs_to_witness = start.anonymous, COMPARED_EPOCHS * trainer.epochs.is_compared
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

    def _create(self, original: Method, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        if self.client.open:
            self.trainer().created(loader)

    def _start(self, original: Method, iterator: Any, /, loader: Any, *args: Any, **kwargs: Any) -> None:
        started = self.iterator_starting(loader)
        original(iterator, loader, *args, **kwargs)
        started(iterator)

    def _restart(self, names: Any, original: Method, loader: Any) -> Any:
        """Persistent workers begin an epoch without a new iterator."""
        if not isinstance(names.kept_iterator(loader), names.BaseIterator):
            return original(loader)
        started = self.iterator_starting(loader)
        started(iterator := original(loader))
        return iterator

    def _backward(self, original: Method, /, *args: Any, **kwargs: Any) -> Any:
        self.client.has_stepped = True
        return original(*args, **kwargs)

    def _feed(self, original: Method, *args: Any) -> None:
        self._report_error(args[-2])
        original(*args[-2:])  # It is a static method, which wrapping has made an ordinary one.

    def _fetch_ours(self, original: Method, fetcher: Any, index: Any, *plan: Any) -> Any:
        batch = original(fetcher, index, *plan)
        has_ended = batch is sys.modules[_FETCHER].ENDED
        if witness := self._witness(fetcher, is_new=fetcher.batches_of_pass == 1 and not has_ended):
            witness.ended() if has_ended else witness.made(fetcher._spec, index, batch)
        return batch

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
            except ordinary(Exception) as error:  # The program may catch it, and exit with only a status.
                self._report_error(error)
                raise
            finally:
                del iterator  # A traceback keeps this frame, and must not keep the workers alive through it.

        return deliver

    def _fetching(self, parts_of: Callable[[Any], tuple[Any, Any]], original: Method) -> Method:
        def fetch(fetcher: Any, possibly_batched_index: Any) -> Any:
            if self._worker or not (self._trainer and self._trainer.loading):
                self.fetch_starting(*parts_of(fetcher))
            witness = self._witness(fetcher)
            try:
                batch = original(fetcher, possibly_batched_index)
            except StopIteration:
                if witness:
                    witness.ended()
                raise
            if witness:
                witness.made(fetcher, possibly_batched_index, batch)
            return batch

        return fetch
