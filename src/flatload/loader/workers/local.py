"""Fetching without worker processes: in the consumer's own thread, or in a thread for each worker slot."""

import contextlib
import functools
import math
import queue
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from flatload import _torch
from flatload._signals import ordinary
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint import snapshots
from flatload.loader.checkpoint.inline import InlineProgress
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.fetch.collate import collate_in_huge_pages
from flatload.loader.fetch.fetcher import ENDED, BatchFetcher
from flatload.loader.fetch.samples import ReadOptions, SampleReader
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask
from flatload.loader.threads import start_thread
from flatload.loader.workers.group import WorkerGroup, closed_early, noted
from flatload.memory import heap
from flatload.objects.batches import arrays_in
from flatload.objects.state import from_portable, to_portable


def _run(task: BatchTask, fetch: Callable[[], Any], reader: SampleReader, where: str | None) -> None:
    """Run a task. An exception is wrapped as torch does if `where` names a worker, and otherwise kept as it is."""
    try:
        task.batch = fetch()
        task.ended = task.batch is ENDED
    except ordinary(Exception) as error:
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
        super().__init__(1)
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
        task = self._waiting.popleft()
        _run(task, functools.partial(self._fetch, task), self._fetcher.reader, None)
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

    def stream(self) -> Any:
        return self._fetcher.iterator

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
        self._done: deque[BatchTask] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        """Apart from `_done`, so that an interrupt at the end of a wait loses no task."""
        self._queues: list[queue.SimpleQueue[BatchTask | None]] = [
            queue.SimpleQueue() for _ in range(settings.num_workers)
        ]

    def start(self) -> None:
        # Each thread has a current device of its own, which is the first unless it is set.
        device = torch.accelerator.current_device_index() if torch.accelerator.is_available() else 0
        for slot in range(len(self._queues)):
            start_thread(f"worker-{slot}", functools.partial(self._serve, slot, device), self.close)

    def _serve(self, slot: int, device: int) -> None:
        where, failure = f"in DataLoader worker thread {slot}", None
        fetcher = BatchFetcher(self._spec, self._reading)
        fetcher.default_collate = collate_in_huge_pages
        try:
            if device:
                torch.accelerator.set_device_index(device)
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
            if not self._closed:
                self._done.append(task)
                self._wake.put(None)
            del task

    def submit(self, task: BatchTask) -> None:
        self._queues[task.slot].put(task)

    def collect(self, seconds: float | None) -> list[BatchTask]:
        self.waiting = True
        with contextlib.suppress(queue.Empty):
            while not self._wake.empty() or not (self._done or self._closed):
                self._wake.get(timeout=seconds)
        self.waiting = False
        if self._closed:
            raise closed_early()
        if not self._done:
            return []
        task = self._done.popleft()
        task.done, task.size = True, sum(array.nbytes for array in arrays_in(task.batch))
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
        self._done = deque()
        self._wake.put(None)
