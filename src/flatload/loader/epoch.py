"""The bookkeeping of one epoch: what is drawn, pending and delivered. It touches no worker."""

from collections import deque
from typing import Any, NamedTuple

from flatload.loader.checkpoint.sampler import ResumableSchedule
from flatload.loader.sampling.schedule import EXHAUSTED
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, without_batches
from flatload.objects.state import from_portable, to_portable


class Bookmark(NamedTuple):
    """An epoch between two batches. It never changes, so it stays true whenever Ctrl-C stops the next batch."""

    finished: bool
    delivered: int
    pending: tuple[BatchTask, ...]
    next_slot: int
    ended: frozenset[int]
    steps: tuple[int, int, bool]
    positions: tuple[int, ...]
    """The number of tasks that have been taken from each worker slot."""
    rest: Any = None
    """What a subclass adds."""


class Epoch:
    """Draws tasks from the sampler, and assigns and orders them as torch's loader would.

    A task is *pending* from its drawing to its delivery. At first it is *held back*, and once it has been dispatched to
    a worker it is *in flight*. Drawing follows the requested workers and prefetch whatever the budget, since a sampler
    may share the global RNGs with the model. Only dispatch is ever delayed.
    """

    def __init__(self, settings: LoaderSettings, schedule: ResumableSchedule) -> None:
        self.pending: deque[BatchTask] = deque()
        self.held_back: deque[BatchTask] = deque()
        self.delivered = 0
        self.samples = 0
        """The number of samples in the batches that this process has delivered."""
        self.failed: set[str] = set()
        """The indices of the samples that were skipped or replaced, as text."""
        self.finished = False
        self._schedule = schedule
        self._depth, self._in_order = settings.depth, settings.in_order
        self._slots = max(settings.num_workers, 1)
        self._next_slot = 0
        self._ended: frozenset[int] = frozenset()
        """The worker slots whose copies of an iterable dataset have run out."""
        self._load = [0] * self._slots

    @property
    def in_flight(self) -> int:
        return len(self.pending) - len(self.held_back)

    def draw(self) -> None:
        """Add the next task, if there is one."""
        if len(self._ended) == self._slots or (index := self._schedule.draw()) is EXHAUSTED:
            return
        # A sampler may go on to change the list that it gave us.
        self._add(BatchTask(self._choose_slot(), index.copy() if self._depth and type(index) is list else index))

    def _choose_slot(self) -> int:
        fair_load = self._depth // (self._slots - len(self._ended))
        fallback = None
        for _ in range(self._slots):
            slot, self._next_slot = self._next_slot, (self._next_slot + 1) % self._slots
            if slot not in self._ended:
                if self._in_order or self._load[slot] < fair_load:
                    return slot
                fallback = slot
        assert fallback is not None
        return fallback

    def _add(self, task: BatchTask) -> None:
        self.pending.append(task)
        self.held_back.append(task)
        self._load[task.slot] += 1

    def ready(self) -> BatchTask | None:
        """The task to deliver next, if it is done."""
        if self._in_order:
            return self.pending[0] if self.pending[0].done else None
        return next((task for task in self.pending if task.done), None)

    def remove(self, task: BatchTask) -> None:
        self.pending.remove(task)
        self._load[task.slot] -= 1

    def end_slot(self, slot: int) -> bool:
        """Give a worker slot no more tasks. Return False if it had ended already."""
        known = slot in self._ended
        self._ended |= {slot}
        return not known

    def drop_batches(self) -> None:
        """Free the batches that were never delivered."""
        self.pending = deque(without_batches(self.pending))
        self.held_back.clear()

    def bookmark(self, positions: list[int]) -> Bookmark:
        place = self._next_slot, self._ended, self._schedule.steps, tuple(positions)
        return Bookmark(self.finished, self.delivered, tuple(self.pending), *place)

    def save(self, bookmark: Bookmark) -> dict[str, Any]:
        """Return the epoch's part of a saved state."""
        _, drawn, exhausted = bookmark.steps
        # A framework that knows the length never reaches StopIteration, so the last delivery counts as the end.
        over = not bookmark.pending and (exhausted or (not self._depth and self._schedule.is_last(drawn)))
        return {
            "finished": bookmark.finished or over,
            "delivered": bookmark.delivered,
            "schedule": self._schedule.save(*bookmark.steps),
            "pending": [(task.slot, to_portable(task.index)) for task in bookmark.pending],
            "next_lane": bookmark.next_slot,
            "ended": sorted(bookmark.ended),
        }

    def restore(self, state: dict[str, Any]) -> None:
        """Restore a saved state's tasks. The schedule is restored separately, before the workers start."""
        self.delivered, self._next_slot, self._ended = state["delivered"], state["next_lane"], frozenset(state["ended"])
        for slot, index in state["pending"]:
            self._add(BatchTask(slot, from_portable(index)))

    def skip(self, batches: int) -> None:
        """Begin as if this many batches had been delivered."""
        self._schedule.begin_at(batches)
        self.begin_at(batches, batches)

    def begin_at(self, delivered: int, next_slot: int) -> None:
        self.delivered, self._next_slot = delivered, next_slot % self._slots
