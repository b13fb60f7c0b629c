"""Fetching without worker processes: in the consumer's own thread, or in a thread for each worker slot."""

import atexit
import ctypes
import functools
import math
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from flatload import _torch
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint import snapshots
from flatload.loader.checkpoint.inline import InlineProgress
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.fetch import batches
from flatload.loader.fetch.collate import collate_in_huge_pages
from flatload.loader.fetch.direct import DirectIndexer
from flatload.loader.fetch.fetcher import ENDED, BatchFetcher
from flatload.loader.fetch.samples import ReadOptions, SampleReader
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask
from flatload.loader.workers.group import WorkerGroup, closed_early, noted
from flatload.memory import heap
from flatload.objects.state import from_portable, to_portable

_EXIT_SECONDS = 5.0
_thread_groups: "weakref.WeakSet[ThreadWorkers]" = weakref.WeakSet()


def _run(task: BatchTask, fetch: Callable[[], Any], reader: SampleReader, where: str | None) -> None:
    """Run a task. An exception is wrapped as torch does if `where` names a worker, and otherwise kept as it is."""
    try:
        task.batch = fetch()
        task.ended = task.batch is ENDED
    except Exception as error:
        task.error = noted(error if where is None else _torch.rebuild_error(_torch.capture_error(where)), reader.note)
    except BaseException as error:  # Ctrl-C, or SystemExit, which in a thread would leave the consumer waiting.
        task.error = error
    task.failures, task.warnings = reader.failures, reader.warnings


class InlineWorkers(WorkerGroup):
    """Fetches a batch when the consumer asks for it."""

    def __init__(
        self,
        settings: LoaderSettings,
        reading: ReadOptions,
        saved: list[dict[str, Any]],
        history: LoaderHistory,
        *,
        afresh: bool,
    ) -> None:
        """With `afresh`, the saved epoch is over, and only the state that outlasts it is restored."""
        super().__init__(max(settings.num_workers, 1))
        self._as_worker = settings.num_workers > 0
        self._history = history
        direct = DirectIndexer.of(settings.spec) if self._as_worker and settings.forks else None
        self._tensors = direct.private_tensors() if direct else []
        self._versions = list(map(_torch.version, self._tensors))
        self._waiting: deque[BatchTask] = deque()
        self._fetcher = BatchFetcher(settings.spec, reading)
        self._is_seeded = settings.options.seeded
        self._progress = InlineProgress(settings.spec, self._fetcher, history)
        if not afresh:
            self._progress.resume(saved[0])
            self.positions[0] = self._progress.position
            return
        if saved:
            self._progress.resume_after(saved[0])
        self._progress.begin()

    def submit(self, task: BatchTask) -> None:
        self._waiting.append(task)

    def collect(self, seconds: float | None) -> list[BatchTask]:
        if seconds == 0:
            return []
        if self._tensors and list(map(_torch.version, self._tensors)) != self._versions:
            self._tensors = []
            self._history.warn_once(
                "written",
                "A tensor of the dataset was changed after iter(loader). torch's forked workers would go on reading "
                "the old values, but this loader indexes the tensor directly, so its batches show the change. To keep "
                "the old values, give the dataset a clone of the tensor.",
            )
        task = self._waiting.popleft()
        where = f"in DataLoader worker process {task.slot}" if self._as_worker else None
        _run(task, functools.partial(self._fetch, task), self._fetcher.reader, where)
        task.done = True
        return [task]

    def _fetch(self, task: BatchTask) -> Any:
        if (seeder := self._fetcher.reader.seeder) is None:
            return self._progress.fetch(task.index)
        with seeder.preserved():  # The training loop draws from the same RNGs.
            return self._fetcher.fetch(task.index, task.plan)

    def restart(self) -> None:
        self._waiting.clear()

    def save(self, positions: tuple[int, ...]) -> list[dict[str, Any]]:
        return [] if self._is_seeded else [self._progress.save(sum(positions))]

    def close(self) -> None:
        self._waiting.clear()
        self._progress.close()


class ThreadWorkers(WorkerGroup):
    """A thread for each worker slot, all sharing one dataset and the global RNGs. So no restore of theirs is exact."""

    def __init__(
        self, settings: LoaderSettings, reading: ReadOptions, saved: list[dict[str, Any]], controller: MemoryController
    ) -> None:
        super().__init__(settings.num_workers)
        spec = self._spec = settings.spec
        self._reading = reading
        self._snapshots = Snapshotter(spec, BatchFetcher(spec, reading), snapshots.track(spec), in_worker=False)
        if saved:
            self._snapshots.restore(from_portable(saved[0]["snapshot"]))
        self._controller = controller
        self._untrimmed, self._trim_after = 0, (settings.options.budget_bytes() or math.inf) / 32
        self._closed = False
        self._done: queue.SimpleQueue[BatchTask] = queue.SimpleQueue()
        self._queues: list[queue.SimpleQueue[BatchTask | None]] = [
            queue.SimpleQueue() for _ in range(settings.num_workers)
        ]
        self.threads = [
            threading.Thread(target=self._serve, args=(slot,), name=f"flatload-worker-{slot}", daemon=True)
            for slot in range(settings.num_workers)
        ]
        _thread_groups.add(self)
        for thread in self.threads:
            thread.start()

    def _serve(self, slot: int) -> None:
        where, failure = f"in DataLoader worker thread {slot}", None
        fetcher = BatchFetcher(self._spec, self._reading)
        fetcher.default_collate = collate_in_huge_pages
        try:
            if self._spec.worker_init_fn is not None:
                self._spec.worker_init_fn(slot)
            fetcher.begin()
        except BaseException:
            failure = _torch.capture_error(where)
        while (task := self._queues[slot].get()) is not None and not self._closed:
            if failure is None:
                _run(task, functools.partial(fetcher.fetch, task.index), fetcher.reader, where)
            else:
                task.error = _torch.rebuild_error(failure)
            self._done.put(task)
            del task

    def submit(self, task: BatchTask) -> None:
        self._queues[task.slot].put(task)

    def collect(self, seconds: float | None) -> list[BatchTask]:
        self.waiting = True
        try:
            task = self._done.get(timeout=seconds)
        except queue.Empty:
            self.waiting = False
            return []
        self.waiting = False
        if self._closed:
            raise closed_early()
        task.done, task.size = True, sum(array.nbytes for array in batches.arrays_in(task.batch))
        # While it collates, a thread holds the samples as well as the batch.
        self._controller.note(task, memory=task.size, first=True)
        # The allocator keeps what the consumer frees, in a separate heap for each thread.
        self._untrimmed += task.size
        if self._untrimmed > self._trim_after:
            self._untrimmed = 0
            heap.trim()
        return [task]

    def save(self, positions: tuple[int, ...]) -> list[dict[str, Any]]:
        return [{"snapshot": to_portable(self._snapshots.take()), "count": 0, "resumable": True}]

    def close(self) -> None:
        self._closed = True
        for tasks in self._queues:
            tasks.put(None)
        self._done.put(BatchTask(0, None))  # It wakes a consumer that is waiting.
        self._done = queue.SimpleQueue()


@atexit.register
def _end_threads() -> None:
    """Stop the threads that are still making a batch. One that left torch any later would abort the process."""
    groups, deadline = list(_thread_groups), time.monotonic() + _EXIT_SECONDS
    for group in groups:
        group.close()
    running = [thread for group in groups for thread in group.threads if thread.is_alive()]
    for thread in running:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))
    for thread in running:
        thread.join(max(deadline - time.monotonic(), 0))
