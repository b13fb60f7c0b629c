"""Fetching without worker processes: in the consumer's own thread, or in a thread for each worker slot."""

import functools
import math
import queue
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from flatload import _torch
from flatload._lifetime import clean_up_after
from flatload._signals import ordinary, suppress
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint import checks, snapshots
from flatload.loader.checkpoint.inline import InlineDataset
from flatload.loader.checkpoint.snapshots import Snapshotter
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.events import wait_watchers
from flatload.loader.fetch.collate import collate_in_huge_pages
from flatload.loader.fetch.fetcher import ENDED, BatchFetcher
from flatload.loader.fetch.samples import NO_SAMPLE, POSITION, ReadOptions, SampleReader
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask
from flatload.loader.threads import start_thread
from flatload.loader.workers.executor import Executor, Opening, closed_early, noted
from flatload.loader.workers.recovery import describe_work
from flatload.memory import heap
from flatload.objects.batches import arrays_in
from flatload.objects.state import from_portable, is_stateful, to_portable

_FLEETING_BYTES = 16 << 10
"""The largest changed attribute in a snapshot that is taken at every batch."""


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


class InlineExecutor(Executor):
    """Fetches a batch when the consumer asks for it."""

    is_concurrent = False
    _fetcher: BatchFetcher | None = None

    def start(self, opening: Opening, controller: MemoryController) -> None:
        self._fetcher = BatchFetcher(self._settings.spec, ReadOptions.of(self._settings))
        self._dataset = InlineDataset(self._settings, self._fetcher)
        if opening.resumes:
            self._dataset.resume(opening.slots[0])
            return
        if opening.slots:
            self._dataset.resume_after(opening.slots[0])
        self._dataset.begin()

    def submit(self, task: BatchTask) -> None:
        self._task: BatchTask | None = task  # The window has room for no other.

    def collect(self, seconds: float | None, has_more: bool = False) -> bool:
        if seconds == 0:
            return False
        task, self._task = self._task, None
        assert task is not None and self._fetcher is not None
        _run(task, functools.partial(self._fetch, self._fetcher, task), self._fetcher.reader, None)
        task.done = True
        return True

    def _fetch(self, fetcher: BatchFetcher, task: BatchTask) -> Any:
        return self._dataset.fetch(task.index)

    def positions(self) -> list[int]:
        return [self._dataset.position]

    def save(self, positions: tuple[int, ...]) -> list[SlotState]:
        return [self._dataset.save(sum(positions))] if self._fetcher else []

    def save_if_fleeting(self, positions: tuple[int, ...]) -> list[SlotState] | None:
        if not self._settings.spec.iterable:  # Such a dataset is restored from its latest state only.
            with suppress(Exception):
                return [self._dataset.save(sum(positions), _FLEETING_BYTES)]
        return None

    def stream(self) -> Any:
        return self._fetcher and self._fetcher.iterator

    def close(self) -> None:
        self._task = None
        if self._fetcher and not is_stateful(self._fetcher.iterator):
            self._fetcher.iterator = None


class SeededInlineExecutor(InlineExecutor):
    """Under sample seeding there is nothing to record, but the training loop draws from the RNGs that are seeded."""

    def start(self, opening: Opening, controller: MemoryController) -> None:
        self._fetcher = BatchFetcher(self._settings.spec, ReadOptions.of(self._settings))
        self._fetcher.begin()
        self._digests = checks.SparingDigests()

    def positions(self) -> list[int]:
        return [0]

    def _fetch(self, fetcher: BatchFetcher, task: BatchTask) -> Any:
        assert fetcher.reader.seeder is not None
        with fetcher.reader.seeder.preserved():
            batch = fetcher.fetch(task.index, task.plan)
        task.digest = self._digests.digest(batch)
        return batch

    def save_if_fleeting(self, positions: tuple[int, ...]) -> None:
        return None

    def save(self, positions: tuple[int, ...]) -> list[SlotState]:
        return []


class ThreadExecutor(Executor):
    """A thread for each worker slot, all sharing one dataset and the global RNGs. So no restore of theirs is exact."""

    def __init__(self, settings: LoaderSettings) -> None:
        super().__init__(settings)
        self._untrimmed, self._trim_after = 0, (settings.options.budget_bytes() or math.inf) / 32
        self._closed = False
        self._running: dict[int, tuple[BatchTask, list[int]]] = {}
        """Each busy thread's task, and its reader's status."""
        self._done: deque[BatchTask] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        """Apart from `_done`, so that an interrupt at the end of a wait loses no task."""
        self._queues: list[queue.SimpleQueue[BatchTask | None]] = [
            queue.SimpleQueue() for _ in range(settings.num_workers)
        ]

    def end_with(self, owner: object) -> None:
        # Unlike processes, threads wouldn't end by themselves if an interrupt kept the consumer from getting an
        # iterator. The reference is weak because the dataset may lead back to the owner.
        clean_up_after(owner, functools.partial(_close_if_alive, weakref.ref(self)))

    def start(self, opening: Opening, controller: MemoryController) -> None:
        spec = self._spec = self._settings.spec
        self._reading, self._controller = ReadOptions.of(self._settings), controller
        self._snapshots = Snapshotter(
            spec, BatchFetcher(spec, self._reading), snapshots.track(spec), None, in_worker=False
        )
        if opening.slots:
            self._snapshots.restore(from_portable(opening.slots[0].snapshot))
        # Each thread has a current device of its own, which is the first unless it is set.
        device = torch.accelerator.current_device_index() if torch.accelerator.is_available() else 0
        for slot in range(len(self._queues)):
            start_thread(f"worker-{slot}", functools.partial(self._serve, slot, device), self.close)

    def _serve(self, slot: int, device: int) -> None:
        where, failure, digests = f"in DataLoader worker thread {slot}", None, checks.SparingDigests()
        status = [NO_SAMPLE, 0]
        fetcher = BatchFetcher(self._spec, self._reading, status=status)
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
                self._running[slot] = task, status
                _run(task, functools.partial(fetcher.fetch, task.index), fetcher.reader, where)
                del self._running[slot]
                task.digest = digests.digest(task.batch)
            else:
                task.error = _torch.rebuild_error(failure)
            if not self._closed:
                self._done.append(task)
                self._wake.put(None)
            del task

    def submit(self, task: BatchTask) -> None:
        self._queues[task.slot].put(task)

    def collect(self, seconds: float | None, has_more: bool = False) -> bool:
        self._is_waiting = True
        left, silences = math.inf if seconds is None else seconds, 0
        while not self._wake.empty() or not (self._done or self._closed):
            try:
                self._wake.get(timeout=min(left, 1))
            except queue.Empty:
                left, silences = left - 1, silences + 1
                if left <= 0:
                    break
                for watcher in wait_watchers:
                    watcher(silences, self._awaited)
        self._is_waiting = False
        if self._closed:
            raise closed_early()
        if not self._done:
            return False
        task = self._done.popleft()
        task.done, task.size = True, sum(array.nbytes for array in arrays_in(task.batch))
        # While it collates, a thread holds the samples as well as the batch.
        self._controller.note(task, memory=task.size, first=True)
        # The allocator keeps what the consumer frees, in a separate heap for each thread.
        self._untrimmed += task.size
        if self._untrimmed > self._trim_after:
            self._untrimmed = 0
            heap.trim()
        return True

    def _awaited(self) -> str:
        """Name the thread that has the oldest task, and what it is doing."""
        task, status = min(self._running.copy().values(), key=lambda one: one[0].number, default=(None, None))
        if task is None or status is None:
            return "The worker threads are held up while starting."
        return f"Worker thread {task.slot} is held up{describe_work(task, status[POSITION], self._settings)}."

    def save(self, positions: tuple[int, ...]) -> list[SlotState]:
        return [SlotState(to_portable(self._snapshots.take()), count=0, resumable=True)]

    def close(self) -> None:
        self._closed = True
        for tasks in self._queues:
            tasks.put(None)
        self._done = deque()
        self._wake.put(None)


def _close_if_alive(reference: "weakref.ref[ThreadExecutor]") -> None:
    if threads := reference():
        threads.close()
