"""What `iter(loader)` returns. The workers live as long as it does."""

import time
import warnings
import weakref
from typing import Any, NoReturn, Self

import torch

from flatload import _torch
from flatload.loader.history import History
from flatload.loader.run import Run
from flatload.loader.tasks import Task, closed_early


class BatchIterator:
    def __init__(self, run: Run, history: History, started: float, reported_length: int | None) -> None:
        self.run = run
        self._history = history
        self._shutdown_workers = weakref.finalize(self, run.close)  # The name that outside code knows from torch.
        self._began(started, reported_length)

    def _began(self, started: float, reported_length: int | None) -> None:
        self._reported_length = reported_length if self.run.settings.work.iterable else None
        self._last_return = started
        self._account(started)

    def _account(self, started: float) -> None:
        now = time.monotonic()
        self._history.waited += now - started
        self._history.elapsed += now - self._last_return
        self._last_return = now

    def restart(self, started: float, reported_length: int | None) -> None:
        try:
            self.run.restart()
        except BaseException:
            self.run.close()
            raise
        self._began(started, reported_length)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            if _torch.is_profiling():
                with torch.autograd.profiler.record_function("enumerate(DataLoader)#flatload.__next__"):
                    task = self._next_task()
            else:
                task = self._next_task()
        finally:
            del self  # A traceback keeps its frames' variables, and must not keep the workers alive through them.
        if task is None:
            raise StopIteration
        if task.error is None:
            return task.batch
        errors = [task.error]
        task.error = None
        raise errors.pop()

    def _next_task(self) -> Task | None:
        run, started = self.run, time.monotonic()
        if run.closed:
            if run.finished:
                return None
            raise closed_early()
        try:
            task = run.next()
        except BaseException:
            # Ctrl-C nearly always strikes during the wait. Anywhere else, the run's books can't be trusted after it.
            if not run.pool.waiting:
                run.close()
            run.pool.waiting = False
            del self
            raise
        if task is None:
            if not run.settings.persistent:
                run.close()
        else:
            self._history.batches += task.error is None
            if self._reported_length is not None and run.delivered > self._reported_length:
                warnings.warn(
                    f"Length of IterableDataset {run.settings.work.dataset} was reported to be "
                    f"{self._reported_length}, but {run.delivered} batches have been fetched. "
                    f"Each worker iterates its own full copy.",
                    stacklevel=3,
                )
        self._account(started)
        return task

    def __len__(self) -> int:
        return len(self.run.settings.index_sampler)  # type: ignore[arg-type]

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator can't be pickled. Save loader.state_dict() instead.")

    @property
    def _workers(self) -> list[Any]:
        return self.run.pool.processes()

    @property
    def _num_yielded(self) -> int:
        return self.run.delivered
