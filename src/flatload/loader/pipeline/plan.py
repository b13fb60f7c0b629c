"""A plan draws an epoch's tasks, and saves and restores its place. It touches no worker."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np

from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.checkpoint.state import Position, SavedState, SlotState
from flatload.loader.sampling import plain_indices
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, samples_in, without_batches
from flatload.loader.workers.executor import Opening

_READ_TWICE = (int, str, list, tuple, np.ndarray, np.integer)


class Bookmark(NamedTuple):
    """An epoch between two batches. It never changes, so it stays true whenever Ctrl-C stops the next batch."""

    finished: bool
    delivered: int
    pending: tuple[BatchTask, ...]
    steps: tuple[int, int, bool]
    positions: tuple[int, ...]
    """The number of tasks that have been taken from each worker slot."""
    place: Any
    """Whatever else the kind of plan needs."""

    def without_batches(self) -> "Bookmark":
        return self._replace(pending=without_batches(self.pending))


class _LatestEpoch:
    samples: int | None = None
    """The number of samples that it has delivered."""


class Plan:
    """A task is *pending* from its drawing to its delivery. It is *held back* at first, and then *in flight*.

    An epoch is opened by `restore` or `leave`, then the workers start or restart, and then comes `begin`.
    """

    draws_late = False
    """Whether each task is drawn only when its batch is asked for."""
    may_run_ahead = False
    """Whether a task may be drawn before it is due, for a worker that would otherwise wait."""

    def __init__(self, settings: LoaderSettings, schedule: ResumableSchedule) -> None:
        self.schedule = schedule
        self.pending: deque[BatchTask] = deque()
        self.held_back: deque[BatchTask] = deque()
        self.delivered = self.base_seed = self._samples = 0
        self.finished = False
        self._spot_check: Any = None
        self._settings, self._latest = settings, settings.lasting.of(_LatestEpoch)

    def restore(self, state: SavedState | None) -> Opening:
        """Go to a saved state, or else to a new epoch, and return what the workers are to start with."""
        raise NotImplementedError

    def leave(self) -> None:
        """End the epoch, perhaps early. Its pending tasks may still be taken."""
        raise NotImplementedError

    def begin(self) -> None:
        raise NotImplementedError

    def draw(self) -> None:
        """Add the next task, if there is one."""
        raise NotImplementedError

    def refill(self, depth: int) -> None:
        """Draw the tasks that are due. `depth` is how many the running workers would prefetch."""
        raise NotImplementedError

    def bookmark(self, positions: list[int]) -> Bookmark:
        raise NotImplementedError

    def save(self, bookmark: Bookmark, slots: list[SlotState]) -> Position:
        raise NotImplementedError

    @property
    def in_flight(self) -> int:
        return len(self.pending) - len(self.held_back)

    def ready(self) -> BatchTask | None:
        """The task to deliver next, if it is done."""
        if self._settings.in_order:
            return self.pending[0] if self.pending[0].done else None
        return next((task for task in self.pending if task.done), None)

    def take(self, task: BatchTask) -> None:
        self.pending.remove(task)

    def deliver(self, task: BatchTask) -> None:
        self.delivered += 1
        if task.digest and task.error is None and not task.failures and isinstance(task.index, _READ_TWICE):
            self._spot_check = task.index, task.plan and task.plan.seed, task.digest
        self._latest.samples = self._samples = self._samples + samples_in(task.index)

    def close(self) -> None:
        """Free the sampler's pass, and the batches that were never delivered."""
        self.schedule.close()
        self.pending = deque(without_batches(self.pending))
        self.held_back.clear()

    def _add(self, task: BatchTask) -> None:
        self.pending.append(task)
        self.held_back.append(task)

    def _clear(self, delivered: int = 0) -> None:
        self.pending, self.held_back = deque(), deque()
        self.delivered, self._samples, self.finished = delivered, 0, False
        self._spot_check = None

    def _opening(self, base_seed: int, slots: list[SlotState], **how: Any) -> Opening:
        self.base_seed = base_seed
        return Opening(base_seed, slots, self.schedule.log, self._expected_samples, **how)

    def _expected_samples(self) -> int | None:
        guesses = (self._latest.samples, self.schedule.known_samples())
        return min((guess for guess in guesses if guess is not None), default=None)

    def _saved_spot_check(self) -> Any:
        if self._spot_check is None or plain_indices.why_unsaved(index := plain_indices.encode(self._spot_check[0])):
            return None
        return index, *self._spot_check[1:]

    def _position(self, bookmark: Bookmark, **parts: Any) -> Position:
        # A framework that knows the length never reaches StopIteration, so the last delivery counts as the end.
        _, drawn, exhausted = bookmark.steps
        is_over = not bookmark.pending and (exhausted or (self.draws_late and self.schedule.is_last(drawn)))
        return Position(
            finished=bookmark.finished or is_over,
            delivered=bookmark.delivered,
            base_seed=self.base_seed,
            schedule=self.schedule.save(*bookmark.steps),
            pending=[(task.slot, plain_indices.encode(task.index)) for task in bookmark.pending],
            spot_check=self._saved_spot_check(),
            **parts,
        )
