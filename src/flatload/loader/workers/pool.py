"""Worker processes under sample seeding, where any of them may read any sample.

A batch goes to the worker with the least to do. While the consumer waits, a worker that is running out of
work gets the first of these:

1. the batches that are queued behind a busy worker's;
2. a part of a late batch, if it is idle. The samples pass through the training process, to a worker that collates them;
3. a batch from beyond the prefetch window, if another worker is late and batches are small.

Workers are told of the first two through their status, which they may read too late. Then two workers read the same
samples, with the same result, and the first batch to arrive is used.
"""

import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flatload.loader.fetch.samples import CUT, POSITION, reads_together
from flatload.loader.tasks import BatchTask, samples_in
from flatload.loader.workers import protocol
from flatload.loader.workers.processes import ProcessWorkers
from flatload.loader.workers.protocol import DOING, READER, REVOKED, STARTED, WorkerReply
from flatload.loader.workers.scaling import WorkerScaler
from flatload.loader.workers.slots import WorkerSlot

_LOOK_SECONDS = 0.004
_LOOK_NS = _LOOK_SECONDS * 1e9
# Splitting a batch must save more than its messages cost, and than copying its samples several times.
_SPLIT_SECONDS = 0.02
_COPIED_PER_SECOND = 100e6


@dataclass(eq=False)
class _Batch:
    task: BatchTask
    order: int
    size: int
    parts: list[bytes]
    may_split: bool = True
    jobs: int = 0
    """The jobs whose answers are still wanted."""


@dataclass(eq=False, slots=True)
class _Job(BatchTask):
    """One request to a worker: a whole batch, or a part of one."""

    of: _Batch | None = None
    is_revoked: bool = False

    def narrow(self, part: range) -> None:
        assert self.plan is not None
        self.plan = self.plan._replace(part=part)


class WorkerPool(ProcessWorkers):
    draw_ahead: Callable[[], bool] | None = None
    """Submits one more task if there is room, and says whether it did."""

    def _start_slots(self, saved: list[dict[str, Any]]) -> None:
        self._scaler = WorkerScaler(self._settings, self._controller, self._history)
        self._wanted = 0
        self._times: deque[int] = deque(maxlen=9)
        self._usual = 0
        """The time of a whole batch in ns: the lower quartile of the latest few."""
        self._resize(self._scaler.first_count(), late=False)

    def _resize(self, wanted: int, *, late: bool) -> None:
        """Add workers now. Those that are no longer wanted go once they have answered their jobs."""
        self._wanted, count = wanted, len(self._slots)
        while len(self._slots) > wanted and _may_go(self._slots[-1]):
            self._supervisor.retire(self._slots.pop())
        if count != max(wanted, len(self._slots)):
            self._controller.resize(max(wanted, len(self._slots)))
            self._scaler.reset()
        while len(self._slots) < wanted:
            self._add_slot(None, late=late)

    def _choose(self) -> WorkerSlot:
        """The worker with the fewest jobs, of those that aren't late."""
        slots = self._slots[: self._wanted]
        return min(slots, key=lambda slot: (bool(slot.unanswered) and self._is_late(slot), len(slot.unanswered)))

    def submit(self, task: BatchTask) -> None:
        self._watch_copying()
        task.deaths = Counter()
        size = samples_in(task.index) if self._settings.spec.batched else 1
        self._assign(_Batch(task, next(self._numbers), size, []), None, self._choose())

    def _assign(self, batch: _Batch, part: range | None, slot: WorkerSlot) -> None:
        task = batch.task
        assert task.plan is not None
        plan = task.plan if part is None and not batch.parts else task.plan._replace(part=part)
        if part is None and batch.parts:
            plan, batch.may_split = plan._replace(given=tuple(batch.parts)), False
        batch.jobs += 1
        self._send(_Job(slot.id, task.index, plan, deaths=task.deaths, of=batch))

    def _accept(self, slot: WorkerSlot, reply: WorkerReply) -> BatchTask | None:
        job = slot.unanswered.popleft()
        assert isinstance(job, _Job) and job.of is not None
        batch, task = job.of, job.of.task
        batch.jobs -= not job.is_revoked
        if reply.kind != protocol.PART:
            self._unpack(slot, job, reply)
            if not batch.parts:
                self._times.append(reply.took)
                self._usual = sorted(self._times)[len(self._times) // 4]
            if task.done:
                return None
            task.done, task.batch, task.error, task.size = True, job.batch, job.error, job.size
            task.failures, task.warnings, batch.parts = job.failures, job.warnings, []
            return task
        if not task.done and not job.is_revoked:
            batch.parts.append(reply.content or b"")
            self._history.may_split &= reply.content is not None
            if not batch.jobs:
                self._assign(batch, None, self._choose())
        return None

    def _tend(self, *, is_waiting: bool) -> float:
        wanted = self._scaler.count(self._slots, self._wanted, self._waited)
        if wanted != self._wanted or wanted != len(self._slots):
            self._resize(wanted, late=True)
        longest = super()._tend(is_waiting=is_waiting)
        while is_waiting and (hungry := [slot for slot in self._slots[:wanted] if self._is_hungry(slot)]):
            idle = [slot for slot in hungry if not slot.unanswered]
            if not (self._take_queued(hungry) or self._split(idle) or self._run_ahead()):
                return min(longest, _LOOK_SECONDS) if idle else longest
        return longest

    def _is_late(self, slot: WorkerSlot) -> bool:
        """Whether a worker's present job, or its start, has taken much longer than most jobs."""
        status = slot.handle.status
        # A worker that is between two jobs is about to begin the next.
        return status[DOING] != protocol.IDLE and time.monotonic_ns() - status[STARTED] > 2 * self._usual + _LOOK_NS

    def _is_hungry(self, slot: WorkerSlot) -> bool:
        """Whether a worker has no job, or will soon have none. Waiting for the next takes a millisecond or more."""
        return slot.attempts is None and len(slot.unanswered) < 2 - self._is_late(slot)

    def _run_ahead(self) -> bool:
        is_held_up = any(slot.attempts is None and slot.unanswered and self._is_late(slot) for slot in self._slots)
        return is_held_up and self.draw_ahead is not None and self.draw_ahead()

    def _take_queued(self, hungry: list[WorkerSlot]) -> bool:
        """Give other workers the jobs that wait behind a slow one. Return whether there were any."""
        has_idle = any(not slot.unanswered for slot in hungry)
        for slot in self._slots:
            status = slot.handle.status
            if len(slot.unanswered) < 2 - (slot.attempts is not None) or (doing := status[DOING]) == protocol.IDLE:
                continue
            is_slow = self._is_late(slot) or (has_idle and time.monotonic_ns() - status[STARTED] > _LOOK_NS)
            if is_slow and (queued := [job for job in _wanted_jobs(slot) if job.number > doing]):
                status[REVOKED] = queued[-1].number
                for job in queued:
                    assert job.of is not None and job.plan is not None
                    self._assign(job.of, job.plan.part, min(hungry, key=lambda other: len(other.unanswered)))
                    job.of.jobs, job.is_revoked = job.of.jobs - 1, True
                    job.narrow(range(0))
                return True
        return False

    def _split(self, idle: list[WorkerSlot]) -> bool:
        """Share out the unread samples of the earliest job that is late, if there is one."""
        if not idle or not self._history.may_split or not self._controller.has_room_for(2):
            return False
        late = [found for slot in self._slots if (found := self._unread(slot))]
        if not late:
            return False
        job, slot, unread = min(late, key=lambda found: found[0].of.order)  # type: ignore[union-attr]
        assert job.of is not None and job.plan is not None
        # The sample that the worker is reading counts towards its share.
        shares = min(len(idle), len(unread)) + 1
        bounds = [unread.stop - (len(unread) + 1) * share // shares for share in reversed(range(shares))]
        slot.handle.status[READER + CUT] = bounds[0]
        job.narrow(range(job.plan.part.start if job.plan.part else 0, bounds[0]))
        for helper, start, stop in zip(idle, bounds, bounds[1:], strict=False):
            self._assign(job.of, range(start, stop), helper)
        return True

    def _unread(self, slot: WorkerSlot) -> tuple[_Job, WorkerSlot, range] | None:
        """Return a worker's job and the samples that it has yet to begin, if sharing them out would save time."""
        status = slot.handle.status
        doing, position = status[DOING], status[READER + POSITION]
        job = next((job for job in _wanted_jobs(slot) if job.number == doing), None)
        if job is None or job.of is None or job.plan is None or not job.of.may_split:
            return None
        part = job.plan.part or range(job.of.size)
        if position not in part or reads_together(self._settings.spec):
            return None
        unread, seconds = range(position + 1, part.stop), (time.monotonic_ns() - status[STARTED]) / 1e9
        saved = min(seconds, seconds / (position - part.start + 1) * len(unread) / 2)
        return (job, slot, unread) if saved > _SPLIT_SECONDS + self._controller.batch / _COPIED_PER_SECOND else None

    def restart(self) -> None:
        super().restart()
        self._scaler.reset()

    def save(self, positions: tuple[int, ...]) -> list[dict[str, Any]]:
        return []

    def close(self) -> None:
        self.draw_ahead = None
        super().close()


def _may_go(slot: WorkerSlot) -> bool:
    return not slot.unanswered and slot.attempts is None and not slot.handle.status[protocol.LENT_DEVICE_MEMORY]


def _wanted_jobs(slot: WorkerSlot) -> list[_Job]:
    return [job for job in slot.unanswered if isinstance(job, _Job) and not job.is_revoked]
