"""Moving tasks from a plan to an executor and back, as far ahead as the budget allows."""

import contextlib
import dataclasses
import time

import torch

from flatload._errors import FlatloadError
from flatload._signals import deferred, is_interruption, ordinary
from flatload.distributed import ranks
from flatload.loader import callers
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint.state import Position, SavedState
from flatload.loader.pipeline import bad_samples, spot_check
from flatload.loader.pipeline.plan import Plan
from flatload.loader.pipeline.read_ahead import ReadAhead
from flatload.loader.settings import LoaderSettings
from flatload.loader.stats import Usage
from flatload.loader.tasks import BatchTask
from flatload.loader.transport.pinning import BatchPinner
from flatload.loader.transport.receiver import BackgroundReceiver
from flatload.loader.workers.executor import Executor, timed_out


class Pipeline:
    """Starts the workers and an epoch, from a saved state if there is one. Persistent workers run several in turn.

    `next` leaves a bookmark in `staged`. The iterator moves it to `committed` as the very last thing before it returns
    the batch, and a saved state describes that one.

    Args:
        confirms: Whether to wait until the restore has been checked, and so raise here if it fails.
    """

    def __init__(
        self, settings: LoaderSettings, plan: Plan, executor: Executor, state: SavedState | None, confirms: bool = False
    ) -> None:
        self.settings, self.plan, self.executor, self.closed = settings, plan, executor, False
        self.read_ahead = ReadAhead.if_needed(state.read_ahead if state and state.rank == ranks.rank() else None)
        self._controller = MemoryController(settings)
        self._pinner = BatchPinner.for_loader(settings)
        self._receiver = BackgroundReceiver() if self._pinner and executor.is_concurrent else None
        self.lock = self._receiver.lock if self._receiver else contextlib.nullcontext()
        """Hold it to read the plan or the executor between two calls of `next`."""
        self._positions: list[int] = []
        self._failed: set[str] = set()
        self._is_unconfirmed = False
        self.committed = self.staged = plan.bookmark([])
        # A trainer may call iter() before set_epoch(), so after a finished state the new epoch starts only at next().
        self._deferred = state if state and state.finished and plan.schedule.has_epochs and not confirms else None
        executor.end_with(self)
        try:
            is_as_saved = self._deferred is not None or self._start(state)
            while confirms and executor.is_restoring():
                executor.collect(None)
        except BaseException:
            self.close()
            raise
        self.committed = self.staged = plan.bookmark(self._positions)
        self._loaded = (state, self.committed.steps) if state and is_as_saved else None
        """The loaded state, which is the one to save until another bookmark is committed."""

    def _start(self, state: SavedState | None) -> bool:
        """Return whether the workers go on in the middle of the state's epoch."""
        opening = self.plan.restore(state)
        self.executor.start(opening, self._controller)
        if state and (check := spot_check.of(state, self.settings)):
            spot_check.run(check, self.executor, self.settings)
        self._is_unconfirmed = opening.resumes
        self._begin(restarts=opening.restarts)
        self.drop_until(opening.drops)
        if self._pinner and self._receiver:  # The workers have been forked, and asking for the device starts CUDA.
            self._receiver.device = torch.accelerator.current_device_index()
            self._pinner.pin_in_thread(self._receiver.device)
        return opening.resumes and not opening.restarts

    def _begin(self, *, restarts: bool) -> None:
        if restarts:
            self.executor.restart()
        self._positions, self._failed = self.executor.positions(), set()
        self.plan.begin()
        self.plan.refill(self._controller.depth)
        self._dispatch()

    def drop_until(self, delivered: int) -> None:
        """Make batches and drop them, with the dataset's errors, until the epoch has had this many."""
        while self.plan.delivered < delivered and (task := self._next()) is not None:
            if task.error is not None and (is_interruption(task.error) or not task.done):
                raise task.error

    def restart(self) -> None:
        """Begin the next epoch with the same workers."""
        if self._receiver:
            self._receiver.stop()
        self.read_ahead = ReadAhead.if_needed(None)
        if self._deferred:
            return
        self.plan.leave()
        # torch's workers make the pending batches even if they are unwanted, which advances their RNGs.
        while self.plan.pending and self.executor.is_concurrent:
            if self._take() is None:
                raise timed_out(self.settings.timeout)
        if self._pinner:
            self._pinner.forget()
        self._begin(restarts=True)
        self.committed = self.staged = self.plan.bookmark(self._positions)

    def next(self) -> BatchTask | None:
        """Return the next task, or None at the end. If it raises, `close` unless the executor `was_waiting`."""
        if self._receiver:
            self._receiver.stop()
        if self.read_ahead is None and callers.current.get():  # A wrapper may take over an iterator that is under way.
            self.read_ahead = ReadAhead.if_needed(None)
        if self.read_ahead is None:
            self.executor.commit(self.committed.positions)
            task = self._next()
        else:
            with self.read_ahead.reading(self.committed, self.executor):
                task = self._next()
        # Without workers, Ctrl-C arrives as a task's error. The state must still lead to that batch.
        if task is None or task.error is None or not is_interruption(task.error):
            self.staged = self.plan.bookmark(self._positions)
        if self._receiver and task is not None:
            self._receiver.start(self._pin_next)
        return task

    def _pin_next(self) -> list[int] | None:
        assert self._pinner is not None
        while self.plan.pending:
            if (task := self.plan.ready()) is not None:
                self._pinner.start(task)
                break
            if not self._collect(0):
                return self.executor.descriptors()
        return None

    def _next(self) -> BatchTask | None:
        if state := self._deferred:
            self._deferred = None
            try:
                self._start(state)
            finally:
                self.executor.was_waiting()  # A start that was interrupted can't be taken up again.
        plan = self.plan
        while not plan.finished:
            if plan.draws_late and (failure := self._draw()):
                return failure
            if not plan.pending:
                break
            if (task := self._take()) is None:
                return BatchTask(0, None, error=timed_out(self.settings.timeout))
            if not plan.draws_late and (failure := self._draw()):
                return failure
            self._controller.watch(time.monotonic(), plan.in_flight)
            self._dispatch()
            if not task.ended:
                return self._deliver(task)
        plan.finished = True
        self.executor.free_idle()
        return None

    def _draw(self) -> BatchTask | None:
        """Draw what is due. If the sampler raises, return a task that carries its exception to the consumer."""
        try:
            self.plan.draw() if self.plan.draws_late else self.plan.refill(self._controller.depth)
        except ordinary(Exception) as error:
            return BatchTask(0, None, error=error)
        return None

    def _dispatch(self) -> None:
        plan = self.plan
        while plan.held_back and plan.in_flight < self._controller.limits.window:
            self._submit()

    def _submit(self) -> None:
        if not (task := self.plan.held_back.popleft()).done:
            self.executor.submit(task)

    def _take(self) -> BatchTask | None:
        """Wait for the task whose turn it is, and take it from the plan. None on a timeout."""
        plan, executor = self.plan, self.executor
        self._dispatch()
        while self._is_unconfirmed and executor.is_restoring():  # What a resume has to say comes before any batch.
            if not self._collect(self.settings.timeout or None):
                return None
        self._is_unconfirmed = False
        while (task := plan.ready()) is None:
            has_more = plan.may_run_ahead and self._controller.has_room_ahead(plan.in_flight)
            if has_more and executor.is_starved():
                if not plan.held_back:
                    plan.draw()
                if plan.held_back:
                    self._submit()
            elif not self._collect(self.settings.timeout or None, has_more):
                return None
        plan.take(task)
        self._positions[task.slot] += 1
        return task

    def _collect(self, seconds: float | None, has_more: bool = False) -> bool:
        has_news = self.executor.collect(seconds, has_more)
        if self.plan.held_back:
            self._controller.watch(time.monotonic(), self.plan.in_flight)
            self._dispatch()
        return has_news

    def _deliver(self, task: BatchTask) -> BatchTask:
        self.plan.deliver(task)
        if self._pinner and task.error is None:
            self._pinner.finish(task)
            self._controller.note_pinning(task, self._pinner.batch_bytes)
        if task.failures or task.warnings:
            bad_samples.account(task, self._failed, self.settings)
        return task

    def position(self, delivered: int | None = None) -> Position:
        """Return the state of the plan and the workers as of the last delivered batch. It also works after `close`.

        Args:
            delivered: The number of batches. By default, those that a wrapper holds back aren't counted.
        """
        bookmark, slots, rngs = self.committed, None, None
        if delivered is None and self.read_ahead:
            delivered = self.read_ahead.given(bookmark.delivered)
        if delivered is not None and delivered != bookmark.delivered:
            if self.read_ahead is None or (found := self.read_ahead.since(delivered)) is None:
                raise FlatloadError(
                    "The loader's place can't be saved through this wrapper, because its current epoch wasn't read "
                    "through it. Pass the object that the training loop iterates."
                )
            (bookmark, slots, *_), rngs = found
        if self._loaded is not None and bookmark.steps is self._loaded[1]:
            return self._loaded[0]
        with self.lock:
            position = self.plan.save(bookmark, slots or self.executor.save(bookmark.positions))
        return dataclasses.replace(position, read_ahead=rngs) if rngs else position

    def usage(self) -> Usage:
        with self.lock:
            self.executor.measure()
            pids = [process.pid for process in self.executor.processes()]
            return Usage(pids, sum(task.size for task in self.plan.pending), *self.executor.shared_bytes())

    def close(self) -> None:
        if self.closed:
            return
        with deferred() if self.executor.is_concurrent else contextlib.nullcontext():
            self.closed = True
            if self._receiver:
                self._receiver.close(self._release)
            else:
                self._release()

    def abandon(self) -> object:
        """Close, and return the sampler's and the dataset's iterators, so that the caller decides where those end."""
        iterators = self.plan.schedule.iterator(), self.executor.stream()
        self.close()
        return iterators

    def _release(self) -> None:
        self.plan.close()
        self.staged, self.committed = self.staged.without_batches(), self.committed.without_batches()
        if self._pinner:
            self._pinner.close()
        self.executor.close()
