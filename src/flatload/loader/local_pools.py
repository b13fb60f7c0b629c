"""Fetching without worker processes: in the consumer's own thread, or in a thread for each lane."""

import math
import pickle
import queue
import threading
from collections import deque
from typing import Any

from flatload import _torch
from flatload.loader import batches
from flatload.loader.fetcher import ENDED, Fetcher
from flatload.loader.governor import Governor
from flatload.loader.portable import from_portable, is_stateful, to_portable
from flatload.loader.settings import Settings
from flatload.loader.snapshots import Progress, Snapshots
from flatload.loader.tasks import Pool, Task, closed_early
from flatload.memory import heap
from flatload.objects import generators


class _LocalPool(Pool):
    """The dataset is the user's own object, so its state is read when it is asked for."""

    def __init__(self, settings: Settings) -> None:
        self._work = settings.work
        self._fetcher = Fetcher(settings.work)
        self._snapshots = Snapshots(settings.work, self._fetcher, in_worker=False)

    def _run(self, task: Task, where: str | None) -> None:
        """`where` names the worker to blame for an exception. Without one it is passed on as it is."""
        try:
            task.batch = self._fetcher.fetch(task.index)
            task.ended = task.batch is ENDED
        except Exception as error:
            task.error = error if where is None else _torch.rebuild_error(_torch.capture_error(where))
        except BaseException as error:  # Ctrl-C, or SystemExit, which in a thread would leave the consumer waiting.
            task.error = error

    def save(self) -> list[dict[str, Any]]:
        return [{"snapshot": to_portable(self._snapshots.take()), "count": 0, "indices": [], "resumable": True}]


class InlinePool(_LocalPool):
    """Fetches a batch when the consumer asks for it."""

    def __init__(self, settings: Settings, saved: list[dict[str, Any]], *, afresh: bool) -> None:
        """With `afresh`, the saved epoch is over, and only the state that outlasts it is restored."""
        super().__init__(settings)
        self._as_worker = settings.num_workers > 0
        self._waiting: deque[Task] = deque()
        self._replay: Progress | None = None
        """For an iterable dataset that can't save its state: the epoch's start, and the batches since."""
        progress = Progress.load(saved[0]) if saved else Progress()
        snapshot = pickle.loads(progress.snapshot) if progress.snapshot else None
        if afresh:
            self._begin(snapshot)
            return
        with generators.globals_kept():
            self._snapshots.restore(snapshot)
            for _ in range(progress.count):
                self._run(task := Task(0, progress.indices[0]), None)
                if task.error is not None and not isinstance(task.error, Exception):
                    raise task.error
        self._replay = None if self._snapshots.resumable else progress

    def _begin(self, earlier: dict[str, Any] | None) -> None:
        if earlier is not None:
            self._snapshots.restore({**earlier, "globals": None, "ended": True})
        start = None
        if self._work.iterable and not is_stateful(self._work.dataset):
            start = {**self._snapshots.take(begun=False), "globals": generators.get_globals()}
        self._fetcher.begin()
        if not self._snapshots.resumable:
            self._replay = Progress(pickle.dumps(start))

    def submit(self, task: Task) -> None:
        self._waiting.append(task)

    def collect(self, seconds: float | None) -> list[Task]:
        if seconds == 0:
            return []
        task = self._waiting.popleft()
        self._run(task, f"in DataLoader worker process {task.lane}" if self._as_worker else None)
        task.done = True
        if self._replay is not None:
            self._replay.advance(task.index, None, iterable=True)
        return [task]

    def restart(self) -> None:
        self._waiting.clear()

    def save(self) -> list[dict[str, Any]]:
        if self._replay is None or self._fetcher.ended:
            return super().save()
        return [{**self._replay.save(), "resumable": False}]

    def close(self) -> None:
        self._waiting.clear()
        if not is_stateful(self._fetcher.iterator):
            self._fetcher.iterator = None


class ThreadPool(_LocalPool):
    """A thread for each lane, all sharing one dataset and the global generators."""

    def __init__(self, settings: Settings, saved: list[dict[str, Any]], governor: Governor) -> None:
        super().__init__(settings)
        if saved:
            self._snapshots.restore(from_portable(saved[0]["snapshot"]))
        self._governor = governor
        self._untrimmed, self._trim_after = 0, (settings.options.budget_bytes() or math.inf) / 32
        self._closed = False
        self._done: queue.SimpleQueue[Task] = queue.SimpleQueue()
        self._queues: list[queue.SimpleQueue[Task | None]] = [queue.SimpleQueue() for _ in range(settings.num_workers)]
        for lane in range(settings.num_workers):
            threading.Thread(target=self._serve, args=(lane,), name=f"flatload-worker-{lane}", daemon=True).start()

    def _serve(self, lane: int) -> None:
        where, failure = f"in DataLoader worker thread {lane}", None
        try:
            if self._work.worker_init_fn is not None:
                self._work.worker_init_fn(lane)
        except BaseException:
            failure = _torch.capture_error(where)
        while (task := self._queues[lane].get()) is not None and not self._closed:
            if failure is None:
                self._run(task, where)
            else:
                task.error = _torch.rebuild_error(failure)
            self._done.put(task)
            del task

    def submit(self, task: Task) -> None:
        self._queues[task.lane].put(task)

    def collect(self, seconds: float | None) -> list[Task]:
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
        self._governor.note(task, memory=task.size, first=True)
        # The allocator keeps what the consumer frees, in a separate heap for each thread.
        self._untrimmed += task.size
        if self._untrimmed > self._trim_after:
            self._untrimmed = 0
            heap.trim()
        return [task]

    def close(self) -> None:
        self._closed = True
        for tasks in self._queues:
            tasks.put(None)
        self._done.put(Task(0, None))  # It wakes a consumer that is waiting.
        self._done = queue.SimpleQueue()
