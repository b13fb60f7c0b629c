"""What `iter(loader)` returns. The workers live as long as it does."""

import functools
import threading
import time
import warnings
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch

from flatload import _torch
from flatload._lifetime import clean_up_after
from flatload.loader import events
from flatload.loader.stats import EpochClock
from flatload.loader.tasks import BatchTask
from flatload.loader.workers.executor import closed_early

if TYPE_CHECKING:
    from flatload.loader.engine import Engine
    from flatload.loader.pipeline.pipeline import Pipeline

_EACH_WORKER = "For multiprocessing data-loading, this may be because each worker iterates its own full copy of it."


def _abandon(clock: EpochClock, pipeline: "Pipeline") -> object:
    if not pipeline.closed:
        clock.stop()
    return pipeline.abandon()


class BatchIterator:
    """Subclasses of torch's loader use the private names of torch's iterator, so it has the common ones."""

    pipeline: "Pipeline"

    def __init__(self, engine: "Engine", loader: Any) -> None:
        self.engine, self._statistics = engine, engine.statistics
        self._clock = EpochClock(self._statistics)
        self._turn = threading.RLock()
        """Threads may share an iterator, and then take their batches one at a time."""
        self._reset(loader)

    def _new_pipeline(self, loader: Any, *, reseeds: bool) -> "Pipeline":
        return self.engine.new_pipeline(loader, reseeds=reseeds)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Begin an epoch, with the same workers if it has any."""
        self.engine.before_epoch(loader)
        announcements = [listener.iterator_starting(loader) for listener in events.listeners]
        self._clock.stop()
        started = time.monotonic()
        if (old := vars(self).get("pipeline")) is None or old.closed or self.engine.has_loaded_state:
            if old is not None:
                old.close()
            self.pipeline = self._new_pipeline(loader, reseeds=old is None or old.settings.num_workers > 0)
            clean_up_after(self, functools.partial(_abandon, self._clock, self.pipeline), at_exit=True)
        else:
            try:
                old.restart()
            except BaseException:
                old.close()
                raise
        self._reported_length = _torch.reported_length(loader) if self.pipeline.settings.spec.iterable else None
        self._clock.waited_since(started)
        self.engine.follow(self.pipeline)
        for announce in announcements:
            announce(self)

    def _shutdown_workers(self) -> None:
        if self._num_workers:  # Otherwise torch's iterator has no such method, and a caller may go on using it.
            self.pipeline.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        pipeline, task = self.pipeline, None
        try:
            with self._turn:
                if pipeline.closed:
                    if pipeline.plan.finished:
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
                    if not pipeline.executor.was_waiting():
                        pipeline.close()
                    raise
        except BaseException:
            if task is not None:  # It came as the lock was released. Going on would skip this batch.
                pipeline.close()
            raise
        finally:
            del self  # A traceback keeps its frames' variables, and must not keep the workers alive through them.
        # Python runs signal handlers only at calls and loops, so a batch is counted only if it is returned.
        pipeline.committed = pipeline.staged
        if task is None:
            raise StopIteration
        if task.error is None:
            return task.batch
        errors = [task.error]
        task.error = None
        raise errors.pop()

    def _next_task(self) -> BatchTask | None:
        pipeline, started = self.pipeline, time.monotonic()
        try:
            task = pipeline.next()
        except BaseException:
            del self
            raise
        if task is None:
            if not pipeline.settings.persistent:
                pipeline.close()
        else:
            self._statistics.batches += task.error is None
            if self._reported_length is not None and pipeline.plan.delivered > self._reported_length:
                # Users filter it by torch's words.
                warnings.warn(
                    f"Length of IterableDataset {self._dataset} was reported to be "
                    f"{self._reported_length}(when accessing len(dataloader)), but {self._num_yielded} "
                    f"samples have been fetched. " + _EACH_WORKER * bool(self._num_workers),
                    stacklevel=3,
                )
        self._clock.waited_since(started)
        if task is None:
            self._clock.stop()
        elif task.error is None:
            for listener in events.listeners:
                listener.batch_delivered(self, task.batch, started)
        return task

    _next_data = __next__

    def __len__(self) -> int:
        return len(self.pipeline.settings.index_sampler)  # type: ignore[arg-type]

    def __reduce__(self) -> NoReturn:
        raise NotImplementedError("A loader's iterator cannot be pickled. Save flatload.state_dict(loader) instead.")

    @property
    def _workers(self) -> list[Any]:
        return self.pipeline.executor.processes()

    @property
    def _num_workers(self) -> int:
        return self.pipeline.settings.num_workers

    @property
    def _dataset(self) -> Any:
        return self.pipeline.settings.spec.dataset

    @property
    def _num_yielded(self) -> int:
        return self.pipeline.plan.delivered
