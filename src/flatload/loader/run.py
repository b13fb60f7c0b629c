"""One set of workers, and the epochs that it serves: torch's order of drawing, assigning and delivering batches."""

import time
from collections import deque
from typing import Any

from flatload.loader import ranks
from flatload.loader.direct import Direct
from flatload.loader.governor import Governor
from flatload.loader.history import History
from flatload.loader.local_pools import InlinePool, ThreadPool
from flatload.loader.pinning import Pinner
from flatload.loader.portable import from_portable, to_portable
from flatload.loader.process_pool import ProcessPool
from flatload.loader.schedule import EXHAUSTED, Schedule
from flatload.loader.settings import Settings
from flatload.loader.state import POSITION
from flatload.loader.tasks import Pool, Task, samples_in, timed_out


class Run:
    """Indices are drawn on torch's schedule for the requested workers, since a sampler may share the global generator
    with the model. Only their dispatch is ever held back.
    """

    def __init__(self, settings: Settings, history: History, state: dict[str, Any] | None) -> None:
        self.settings, self._history = settings, history
        self.closed = False
        self.pending: deque[Task] = deque()
        """Drawn but not delivered, in order."""
        self._held_back: deque[Task] = deque()
        self._lanes = max(settings.num_workers, 1)
        self._depth = settings.depth
        direct = Direct.of(settings.work)
        self._inline = not settings.num_workers or (direct is not None and not direct.needs_workers(settings.work))
        self._governor = Governor(settings, history, workers=0 if self._inline else settings.num_workers)
        self._schedule = Schedule(settings, as_arrays=direct is not None)
        self._pinner = Pinner.for_loader(settings)
        self._clear()
        self.pool: Pool = Pool()
        # Lightning calls iter() before set_epoch(), so the epoch that follows a finished state waits for next().
        self._deferred = state if state and state["finished"] and self._schedule.has_epochs else None
        try:
            if self._deferred is None:
                self._start(state)
        except BaseException:
            self.close()
            raise

    def _clear(self) -> None:
        self.delivered = 0
        self.finished = False
        self._samples = 0
        self._next_lane = 0
        self._ended: set[int] = set()
        self._load = [0] * self._lanes

    def _start(self, state: dict[str, Any] | None) -> None:
        if state is None:
            self._start_afresh([])
        elif state["rank"] != ranks.rank():
            self._start_at_position(state)
        elif not state["finished"]:
            self._resume(state)
        else:
            self._schedule.resume_after(from_portable(state["schedule"]))
            if self.settings.persistent and state["base_seed"] is not None:
                self._open_pool(state["base_seed"], state["lanes"], afresh=True)
                self.restart()
            else:
                # New worker processes would have started from the main process's dataset.
                self._start_afresh(state["lanes"] if self._inline or self.settings.options.threaded else [])

    def _start_afresh(self, lanes: list[dict[str, Any]]) -> None:
        self._schedule.begin()
        self._open_pool(self._schedule.draw_base_seed(), lanes, afresh=True)
        if self._depth:
            self._schedule.begin()  # torch calls iter() on the sampler twice.
            self._fill()

    def _resume(self, state: dict[str, Any]) -> None:
        self._schedule.resume(from_portable(state["schedule"]))
        self._open_pool(state["base_seed"], state["lanes"], afresh=False)
        self.delivered, self._next_lane, self._ended = state["delivered"], state["next_lane"], set(state["ended"])
        for lane, index in state["pending"]:
            self._add(Task(lane, from_portable(index)))
        self._dispatch()

    def _start_at_position(self, state: dict[str, Any]) -> None:
        """From another rank's state, whose indices and generators are not ours."""
        position = 0 if state["finished"] else state["delivered"]
        if not position or self.settings.work.iterable:
            self._schedule.follow_epoch(state["schedule"], finished=state["finished"])
            self._start_afresh([])
            while self.delivered < position and self.next() is not None:
                pass
            return
        self._open_pool(self._schedule.draw_base_seed(), [], afresh=True)
        self._schedule.follow_epoch(state["schedule"], finished=False)
        self._schedule.begin_at(position)
        self.delivered, self._next_lane = position, position % self._lanes
        self._fill()

    def _open_pool(self, base_seed: int, lanes: list[dict[str, Any]], *, afresh: bool) -> None:
        settings, self.base_seed = self.settings, base_seed
        if self._inline:
            self.pool = InlinePool(settings, lanes, afresh=afresh)
        elif settings.options.threaded:
            self.pool = ThreadPool(settings, lanes, self._governor)
        else:
            expected = self._expected_samples()
            self.pool = ProcessPool(settings, lanes, base_seed, self._governor, self._history, expected)

    def _expected_samples(self) -> int | None:
        if self.settings.persistent:
            return None
        guesses = (self._history.samples_read, self._schedule.known_samples())
        return min((guess for guess in guesses if guess is not None), default=None)

    def restart(self) -> None:
        """Begin the next epoch with the same workers."""
        if self._deferred:
            return
        self._schedule.begin()
        # torch's workers make the batches that were drawn, wanted or not, and their generators move on accordingly.
        while self.pending and not self._inline:
            self._dispatch()
            task = self._await()
            if task is None:
                raise timed_out(self.settings.timeout)
            self._remove(task)
        self.pending.clear()
        self._held_back.clear()
        self.pool.restart()
        self._clear()
        self._fill()

    def _fill(self) -> None:
        for _ in range(self._depth):
            self._draw()
        self._dispatch()

    def _draw(self) -> None:
        if len(self._ended) == self._lanes or (index := self._schedule.draw()) is EXHAUSTED:
            return
        # A sampler may go on to change the list that it gave us.
        self._add(Task(self._choose_lane(), index.copy() if self._depth and type(index) is list else index))

    def _choose_lane(self) -> int:
        fair_load = self._depth // (self._lanes - len(self._ended))
        fallback = None
        for _ in range(self._lanes):
            lane, self._next_lane = self._next_lane, (self._next_lane + 1) % self._lanes
            if lane not in self._ended:
                if self.settings.in_order or self._load[lane] < fair_load:
                    return lane
                fallback = lane
        assert fallback is not None
        return fallback

    def _add(self, task: Task) -> None:
        self.pending.append(task)
        self._held_back.append(task)
        self._load[task.lane] += 1

    def _dispatch(self) -> None:
        held_back = self._held_back
        while held_back and len(self.pending) - len(held_back) < self._governor.allotment.window:
            self.pool.submit(held_back.popleft())

    def _await(self) -> Task | None:
        """The next task to deliver, or None on a timeout."""
        if self._pinner and self._depth:
            while self._collect(0):
                pass
        while True:
            task = self.pending[0] if self.settings.in_order else next((t for t in self.pending if t.done), None)
            if task is not None and task.done:
                return task
            if not self._collect(self.settings.timeout or None):
                return None

    def _collect(self, seconds: float | None) -> bool:
        done = self.pool.collect(seconds)
        if self._pinner:
            for task in done:
                if task.error is None and not task.ended:
                    task.batch = self._pinner.start(task.batch)
        if self._held_back:
            self._governor.watch(time.monotonic(), len(self.pending) - len(self._held_back))
            self._dispatch()
        return bool(done)

    def _remove(self, task: Task) -> None:
        self.pending.remove(task)
        self._load[task.lane] -= 1
        self.pool.delivered(task)

    def next(self) -> Task | None:
        """The next batch or exception, or None at the end. If it raises, close the run, unless the pool is waiting."""
        if state := self._deferred:
            self._deferred = None
            self._start(state)
        while not self.finished:
            if not self._depth and (failure := self._try_draw()):
                return failure
            if not self.pending:
                break
            self._dispatch()
            task = self._await()
            if task is None:
                return Task(0, None, error=timed_out(self.settings.timeout))
            self._remove(task)
            news = not task.ended or task.lane not in self._ended
            if task.ended:
                self._ended.add(task.lane)
            if self._depth and news and (failure := self._try_draw()):
                return failure
            self._governor.watch(time.monotonic(), len(self.pending) - len(self._held_back))
            self._dispatch()
            if not self.pending:
                self.pool.rest()
            if not task.ended:
                return self._deliver(task)
        self.finished = True
        return None

    def _try_draw(self) -> Task | None:
        try:
            self._draw()
        except Exception as error:
            return Task(0, None, error=error)
        return None

    def _deliver(self, task: Task) -> Task:
        self.delivered += 1
        self._samples += samples_in(task.index)
        self._history.samples_read = self._samples
        if self._pinner and task.error is None:
            task.batch, task.error = self._pinner.finish(task.batch)
        return task

    def position(self) -> dict[str, Any]:
        """Where the epoch is, as of the last delivered batch. It still answers after `close`."""
        if self._deferred:
            return {name: self._deferred[name] for name in POSITION}
        # A framework that knows the length never asks for the end, so having delivered everything counts as that.
        over = not self.pending and (self._schedule.exhausted or self._schedule.has_drawn_all())
        return {
            "finished": self.finished or over,
            "delivered": self.delivered,
            "base_seed": self.base_seed,
            "schedule": self._schedule.save(),
            "pending": [(task.lane, to_portable(task.index)) for task in self.pending],
            "next_lane": self._next_lane,
            "ended": sorted(self._ended),
            "lanes": self.pool.save(),
        }

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._schedule.close()
        self.pending = deque(Task(task.lane, task.index) for task in self.pending)
        self._held_back.clear()
        if self._pinner:
            self._pinner.close()
        self.pool.close()
