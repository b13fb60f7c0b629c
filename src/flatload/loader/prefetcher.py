"""Moving tasks from an epoch to a group of workers and back, as far ahead as the budget allows."""

import contextlib
import functools
import time
import weakref
from typing import Any

import torch

from flatload._errors import FlatloadError
from flatload._lifetime import clean_up_after
from flatload._signals import deferred, is_interruption, ordinary, suppress
from flatload.distributed import ranks
from flatload.loader import bad_samples
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.epoch import Epoch
from flatload.loader.fetch.direct import DirectIndexer
from flatload.loader.fetch.samples import ReadOptions
from flatload.loader.history import LoaderHistory
from flatload.loader.read_ahead import ReadAhead
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, samples_in, without_batches
from flatload.loader.transport.pinning import BatchPinner
from flatload.loader.transport.receiver import BackgroundReceiver
from flatload.loader.workers.group import WorkerGroup, timed_out
from flatload.loader.workers.local import InlineWorkers, ThreadWorkers
from flatload.loader.workers.processes import ProcessWorkers


class Prefetcher:
    """Connects a group of `workers` to its current `epoch`. Persistent workers run several epochs in turn.

    `next` leaves a bookmark in `staged`. The iterator moves it to `committed` as the very last thing before it returns
    the batch, and a saved state describes that one.
    """

    def __init__(
        self,
        settings: LoaderSettings,
        history: LoaderHistory,
        state: dict[str, Any] | None,
        *,
        reseeds: bool = True,
        confirms: bool = False,
    ) -> None:
        """Start the workers and an epoch, from a saved state if there is one.

        Args:
            reseeds: Whether to draw a base seed.
            confirms: Whether to wait until the restore has been checked, and so raise here if it fails.
        """
        self._reseeds, self.read_ahead = reseeds, ReadAhead.if_needed(state)
        self.settings, self._history = settings, history
        self.closed = False
        self._depth = settings.depth
        direct = DirectIndexer.of(settings.spec)
        self._inline = not settings.num_workers
        self._has_processes = not self._inline and not settings.options.threaded
        self._controller = MemoryController(settings, history)
        # Rows of arrays are the same whatever was read before them, so nothing would read those again from the start.
        may_replay = self._has_processes and not settings.options.seeded and not (direct and direct.is_pure)
        logs_indices = may_replay and settings.in_order and not settings.spec.iterable
        self._schedule = ResumableSchedule(settings, history, as_arrays=direct is not None, logs_indices=logs_indices)
        self._pinner = BatchPinner.for_loader(settings)
        self._receiver = BackgroundReceiver() if self._pinner and not self._inline else None
        self.lock = self._receiver.lock if self._receiver else contextlib.nullcontext()
        """Hold it to read the epoch or the workers between two calls of `next`."""
        self.epoch = Epoch(settings, self._schedule)
        self.workers = WorkerGroup()
        self.committed = self.staged = self.epoch.bookmark([])
        # Lightning calls iter() before set_epoch(), so after a finished state the new epoch starts only at next().
        self._deferred = state if state and state["finished"] and self._schedule.has_epochs and not confirms else None
        try:
            if self._deferred is None:
                self._start(state)
                self._start_pinning()
            if confirms:
                self.workers.wait_until_restored()
        except BaseException:
            self.close()
            raise
        self.committed = self.staged = self.epoch.bookmark(self.workers.positions)
        is_unchanged = state and (self._deferred or (not state["finished"] and state["rank"] == ranks.rank()))
        self._loaded = state if is_unchanged and (self._deferred or not settings.options.seeded) else None
        """The loaded state, which is the one to save until another bookmark is committed."""
        self._loaded_at = self.committed.steps

    def _start(self, state: dict[str, Any] | None) -> None:
        if state is None:
            self._start_afresh([])
        elif state["rank"] != ranks.rank():
            self._start_at_position(state)
        elif not state["finished"]:
            self._schedule.resume(state["schedule"])
            self._start_workers(state["base_seed"], state["lanes"], afresh=False)
            self.epoch.restore(state)
            self._dispatch()
        else:
            go_on = self.settings.persistent and state["base_seed"] is not None
            self._schedule.resume_after(state["schedule"], run_forward=go_on and self._schedule.log.is_whole)
            if go_on:
                self._start_workers(state["base_seed"], state["lanes"], afresh=True)
                self._begin_next_epoch()
            else:
                # New worker processes start from the training process's dataset, so they ignore the saved states.
                self._start_afresh([] if self._has_processes else state["lanes"])

    def _start_pinning(self) -> None:
        """Call it once the workers have been forked, since asking for the current device starts CUDA."""
        if self._pinner and self._receiver:
            self._receiver.device = torch.accelerator.current_device_index()
            self._pinner.pin_in_thread(self._receiver.device)

    def _start_afresh(self, slots: list[dict[str, Any]]) -> None:
        if self._depth:
            self._schedule.begin_unused()  # torch calls iter() on the sampler twice.
        else:
            self._schedule.begin()
        self._start_workers(self._schedule.draw_base_seed() if self._reseeds else 0, slots, afresh=True)
        if self._depth:
            self._schedule.begin()
            self._fill()

    def _start_at_position(self, state: dict[str, Any]) -> None:
        """Start at the position in another rank's state, without using that rank's indices or RNG states."""
        position = 0 if state["finished"] else state["delivered"]
        if not position or self.settings.spec.iterable:
            self._schedule.follow_epoch(state["schedule"], finished=state["finished"])
            self._start_afresh([])
            while self.epoch.delivered < position and (task := self._next()) is not None:
                if is_interruption(task.error):
                    raise task.error
            return
        self._start_workers(self._schedule.draw_base_seed(), [], afresh=True)
        self._schedule.follow_epoch(state["schedule"], finished=False)
        self.epoch.skip(position)
        self._fill()

    def _start_workers(self, base_seed: int, slots: list[dict[str, Any]], *, afresh: bool) -> None:
        settings, self._base_seed = self.settings, base_seed
        reading = ReadOptions.of(settings)
        if self._inline:
            self.workers = InlineWorkers(settings, reading, slots, self._history, afresh=afresh)
        elif settings.options.threaded:
            self.workers = threads = ThreadWorkers(settings, reading, slots, self._controller)
            # Unlike processes, threads wouldn't end by themselves if an interrupt kept us from getting an iterator.
            # The reference is weak because the dataset may lead back to us.
            clean_up_after(self, functools.partial(_close_if_alive, weakref.ref(threads)))
            threads.start()
        else:
            shared = self._controller, self._history, self._schedule.log
            self.workers = ProcessWorkers(settings, reading, slots, base_seed, *shared, self._expected_samples())

    def _expected_samples(self) -> int | None:
        guesses = (self._history.samples_read, self._schedule.known_samples())
        return min((guess for guess in guesses if guess is not None), default=None)

    def restart(self) -> None:
        """Begin the next epoch with the same workers."""
        if self._receiver:
            self._receiver.stop()
        if self.read_ahead:
            self.read_ahead.forget()
        if not self._deferred:
            self._begin_next_epoch()
            self.committed = self.staged = self.epoch.bookmark(self.workers.positions)

    def _begin_next_epoch(self) -> None:
        self._schedule.begin()
        self._finish_pending()  # torch's workers make them even if they are unwanted, which advances their RNGs.
        self.workers.restart()
        self.epoch = Epoch(self.settings, self._schedule)
        self._fill()

    def _finish_pending(self) -> None:
        while self.epoch.pending and not self._inline:
            if self._take() is None:
                raise timed_out(self.settings.timeout)
        if self._pinner:
            self._pinner.forget()

    def next(self) -> BatchTask | None:
        """Return the next task, or None at the end. If it raises, the caller must `close` unless `workers.waiting`."""
        if self._receiver:
            self._receiver.stop()
        if self.read_ahead is None:
            self.workers.committed = self.committed.positions or self.workers.committed
            task = self._next()
        else:
            task = self._next_ahead(self.read_ahead)
        # Without workers, Ctrl-C arrives as a task's error. The state must still lead to that batch.
        if task is None or task.error is None or not is_interruption(task.error):
            self.staged = self.epoch.bookmark(self.workers.positions)
        if self._receiver and task is not None:
            self._receiver.start(self._pin_next)
        return task

    def _next_ahead(self, ahead: ReadAhead) -> BatchTask | None:
        slots = None
        if self._inline and not self.settings.spec.iterable:  # Such a dataset is restored from its latest state only.
            with suppress(Exception):
                slots = self.workers.save(self.committed.positions)
        with ahead.reading(self.committed, slots):
            self.workers.committed = ahead.moments[0].bookmark.positions or self.workers.committed
            return self._next()

    def _pin_next(self) -> list[int] | None:
        assert self._pinner is not None
        while self.epoch.pending:
            if (task := self.epoch.ready()) is not None:
                self._pinner.start(task)
                break
            if not self._collect(0):
                return self.workers.descriptors()
        return None

    def _next(self) -> BatchTask | None:
        if state := self._deferred:
            self._deferred = None
            try:
                self._start(state)
                self._start_pinning()
            finally:
                self.workers.waiting = False  # A start that was interrupted can't be taken up again.
        epoch = self.epoch
        while not epoch.finished:
            if not self._depth and (failure := self._try_draw()):
                return failure
            if not epoch.pending:
                break
            task = self._take()
            if task is None:
                return BatchTask(0, None, error=timed_out(self.settings.timeout))
            # torch draws once for each batch, and once when it first hears that a worker's stream has run out.
            if (not task.ended or epoch.end_slot(task.slot)) and self._depth and (failure := self._try_draw()):
                return failure
            self._controller.watch(time.monotonic(), epoch.in_flight)
            self._dispatch()
            if not task.ended:
                return self._deliver(task)
        epoch.finished = True
        return None

    def _fill(self) -> None:
        for _ in range(self._depth):
            self._draw()
        self._dispatch()

    def _draw(self) -> None:
        self.epoch.draw()

    def _try_draw(self) -> BatchTask | None:
        """Draw a task. If the sampler raises, return a task that carries its exception to the consumer."""
        try:
            self._draw()
        except ordinary(Exception) as error:
            return BatchTask(0, None, error=error)
        return None

    def _dispatch(self) -> None:
        epoch = self.epoch
        while epoch.held_back and epoch.in_flight < self._controller.limits.window:
            self.workers.submit(epoch.held_back.popleft())

    def _take(self) -> BatchTask | None:
        """Wait for the task whose turn it is, and remove it from the epoch. None on a timeout."""
        self._dispatch()
        while (task := self.epoch.ready()) is None:
            if not self._collect(self.settings.timeout or None):
                return None
        self.epoch.remove(task)
        self.workers.positions[task.slot] += 1
        return task

    def _collect(self, seconds: float | None) -> bool:
        done = self.workers.collect(seconds)
        if self.epoch.held_back:
            self._controller.watch(time.monotonic(), self.epoch.in_flight)
            self._dispatch()
        return bool(done)

    def _deliver(self, task: BatchTask) -> BatchTask:
        self.epoch.delivered += 1
        self.epoch.samples += samples_in(task.index)
        self._history.samples_read = self.epoch.samples
        if self._pinner and task.error is None:
            self._pinner.finish(task)
            self._controller.note_pinning(task, self._pinner.batch_bytes)
        if task.failures or task.warnings:
            bad_samples.account(task, self.epoch.failed, self.settings.options, self._history)
        return task

    def position(self, delivered: int | None = None) -> dict[str, Any]:
        """Return the state of the epoch and workers as of the last delivered batch. It also works after `close`.

        Args:
            delivered: The number of batches. By default, those that a wrapper holds back aren't counted.
        """
        bookmark, slots, extras = self.committed, None, {}
        if delivered is None and self.read_ahead and not bookmark.finished:
            delivered = bookmark.delivered - self.read_ahead.held
        if delivered is not None and delivered != bookmark.delivered:
            if self.read_ahead is None or (found := self.read_ahead.since(delivered)) is None:
                raise FlatloadError(
                    "The loader's place can't be saved through this wrapper, because its current epoch wasn't read "
                    "through it. Pass the object that the training loop iterates."
                )
            (bookmark, slots, _), extras["read ahead"] = found
        if self._loaded is not None and bookmark.steps is self._loaded_at:
            return self._loaded
        with self.lock:
            slots = slots or self.workers.save(bookmark.positions)
            return {**self.epoch.save(bookmark), "base_seed": self._base_seed, "lanes": slots, **extras}

    def close(self) -> None:
        if self.closed:
            return
        with contextlib.nullcontext() if self._inline else deferred():
            self.closed = True
            if self._receiver:
                self._receiver.close(self._release)
            else:
                self._release()

    def abandon(self) -> Any:
        """Close, and return the sampler's and the dataset's iterators, so that the caller decides where those end."""
        iterators = self._schedule.iterator(), self.workers.stream()
        self.close()
        return iterators

    def _release(self) -> None:
        self._schedule.close()
        self.epoch.drop_batches()
        self.staged = self.staged._replace(pending=without_batches(self.staged.pending))
        self.committed = self.committed._replace(pending=without_batches(self.committed.pending))
        if self._pinner:
            self._pinner.close()
        self.workers.close()


def _close_if_alive(group: "weakref.ref[ThreadWorkers]") -> None:
    if threads := group():
        threads.close()
