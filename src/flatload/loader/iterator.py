"""What `iter(loader)` returns. The workers live as long as it does."""

import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch

from flatload import _torch
from flatload._lifetime import clean_up_after
from flatload.loader import events
from flatload.loader.history import LoaderHistory
from flatload.loader.prefetcher import Prefetcher
from flatload.loader.stateful_prefetcher import StatefulPrefetcher
from flatload.loader.tasks import BatchTask
from flatload.loader.workers.group import closed_early

_EACH_WORKER = "For multiprocessing data-loading, this may be because each worker iterates its own full copy of it."


class BatchIterator:
    """Subclasses of torch's loader use the private names of torch's iterator, so it has the common ones."""

    def __init__(
        self, prefetcher: Prefetcher, history: LoaderHistory, reset: Callable[["BatchIterator", Any], None]
    ) -> None:
        self.history, self._on_reset = history, reset
        self._reported_length: int | None = None
        self._turn = threading.RLock()
        """Threads may share an iterator, and then take their batches one at a time."""
        self.attach(prefetcher)

    def attach(self, prefetcher: Prefetcher) -> None:
        self.prefetcher = prefetcher
        clean_up_after(self, prefetcher.abandon, at_exit=True)

    def _shutdown_workers(self) -> None:
        if self._num_workers:  # Otherwise torch's iterator has no such method, and a caller may go on using it.
            self.prefetcher.close()

    def note_start(self, started: float, reported_length: int | None) -> None:
        self._reported_length = reported_length if self.prefetcher.settings.spec.iterable else None
        self._last_return = started
        self._account(started)

    def _account(self, started: float) -> None:
        now = time.monotonic()
        self.history.waited += now - started
        self.history.elapsed += now - self._last_return
        self._last_return = now

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        self._on_reset(self, loader)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        prefetcher, task = self.prefetcher, None
        try:
            with self._turn:
                if prefetcher.closed:
                    if prefetcher.epoch.finished:
                        raise StopIteration
                    raise closed_early()
                try:
                    if _torch.is_profiling():
                        with torch.autograd.profiler.record_function("enumerate(DataLoader)#flatload.__next__"):
                            task = self._next_task()
                    else:
                        task = self._next_task()
                except BaseException:
                    # Ctrl-C nearly always arrives during the wait. Anywhere else, it may leave the books inconsistent.
                    if not prefetcher.workers.waiting:
                        prefetcher.close()
                    prefetcher.workers.waiting = False
                    raise
        except BaseException:
            if task is not None:  # It came as the lock was released. Going on would skip this batch.
                prefetcher.close()
            raise
        finally:
            del self  # A traceback keeps its frames' variables, and must not keep the workers alive through them.
        # Python runs signal handlers only at calls and loops, so a batch is counted only if it is returned.
        prefetcher.committed = prefetcher.staged
        if task is None:
            raise StopIteration
        if task.error is None:
            return task.batch
        errors = [task.error]
        task.error = None
        raise errors.pop()

    def _next_task(self) -> BatchTask | None:
        prefetcher, started = self.prefetcher, time.monotonic()
        try:
            task = prefetcher.next()
        except BaseException:
            del self
            raise
        if task is None:
            if not prefetcher.settings.persistent:
                prefetcher.close()
        else:
            self.history.batches += task.error is None
            if self._reported_length is not None and prefetcher.epoch.delivered > self._reported_length:
                # Users filter it by torch's words.
                warnings.warn(
                    f"Length of IterableDataset {prefetcher.settings.spec.dataset} was reported to be "
                    f"{self._reported_length}(when accessing len(dataloader)), but {prefetcher.epoch.delivered} "
                    f"samples have been fetched. " + _EACH_WORKER * bool(prefetcher.settings.num_workers),
                    stacklevel=3,
                )
        self._account(started)
        if task is not None and task.error is None:
            for listener in events.listeners:
                listener.batch_delivered(self, task.batch, started)
        return task

    _next_data = __next__

    def __len__(self) -> int:
        return len(self.prefetcher.settings.index_sampler)  # type: ignore[arg-type]

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled. Save flatload.state_dict(loader) instead.")

    @property
    def _workers(self) -> list[Any]:
        return self.prefetcher.workers.processes()

    @property
    def _num_workers(self) -> int:
        return self.prefetcher.settings.num_workers

    @property
    def _dataset(self) -> Any:
        return self.prefetcher.settings.spec.dataset

    @property
    def _num_yielded(self) -> int:
        return self.prefetcher.epoch.delivered


class StatefulIterator(BatchIterator):
    """The iterator of torchdata's StatefulDataLoader."""

    prefetcher: StatefulPrefetcher

    @property
    def _finished(self) -> bool:
        return self.prefetcher.was_finished or self.prefetcher.epoch.finished

    def state_dict(self) -> dict[str, Any]:
        return self.prefetcher.torchdata_state(self._reported_length)
