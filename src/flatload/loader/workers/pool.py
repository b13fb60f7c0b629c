"""Worker processes under sample seeding, where any of them may read any sample.

A batch goes to the worker with the least to do. While the consumer waits, a worker that is running out of work gets the
batches that are queued behind a slow worker's, or else a batch from beyond the prefetch window.

The slow worker is told through its status, which it may read too late. Then two workers make the same batch, with the
same result, and the first to arrive is used.
"""

import time
from collections import Counter, deque
from dataclasses import dataclass

from flatload.loader.budget.scaling import WorkerScaler
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.tasks import BatchTask
from flatload.loader.workers import protocol
from flatload.loader.workers.processes import ProcessExecutor
from flatload.loader.workers.protocol import BUSY, DOING, REVOKED, STARTED, WorkerReply
from flatload.loader.workers.slots import WorkerSlot

_LOOK_SECONDS = 0.004
_LOOK_NS = _LOOK_SECONDS * 1e9


@dataclass(eq=False, slots=True, kw_only=True)
class _Job(BatchTask):
    """One worker's attempt at a task."""

    of: BatchTask


class PoolExecutor(ProcessExecutor):
    def _start_slots(self, saved: list[SlotState]) -> None:
        self._scaler = WorkerScaler(self._settings, self._controller)
        self._wanted = self._batches = 0
        self._times: deque[int] = deque(maxlen=9)
        self._usual = 0
        """The time of a batch in ns: the lower quartile of the latest few."""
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

    def submit(self, task: BatchTask) -> None:
        task.deaths = Counter()
        self._assign(task, self._slots[: self._wanted])

    def _assign(self, task: BatchTask, slots: list[WorkerSlot]) -> None:
        """Send a task to the worker with the fewest jobs, of those that aren't late."""
        slot = min(slots, key=lambda slot: (bool(slot.unanswered) and self._is_late(slot), len(slot.unanswered)))
        super().submit(_Job(slot.id, task.index, task.plan, deaths=task.deaths, of=task))

    def _accept(self, slot: WorkerSlot, reply: WorkerReply) -> bool:
        job = slot.unanswered.popleft()
        assert isinstance(job, _Job)
        task = job.of
        if reply.kind == protocol.SKIPPED:
            if job.request != protocol.SKIP and not task.done:  # It was about to be begun as later jobs were revoked.
                self._assign(task, self._slots[: self._wanted])
            return False
        self._unpack(slot, job, reply)
        self._times.append(reply.took)
        self._usual = sorted(self._times)[len(self._times) // 4]
        if task.done:
            return False
        task.done, task.batch, task.error, task.size = True, job.batch, job.error, job.size
        task.digest = reply.digest
        task.failures, task.warnings, self._batches = job.failures, job.warnings, self._batches + 1
        return True

    def _tend(self, *, is_waiting: bool) -> float:
        if self._scaler.is_due():
            # Waiting for a worker to start says nothing of its speed.
            is_starting = any(slot.attempts for slot in self._slots)
            busy = {} if is_starting else {slot.handle.process.pid: _busy_seconds(slot) for slot in self._slots}
            self._resize(self._scaler.count(self._wanted, busy, self._batches, self._waited), late=True)
        longest = super()._tend(is_waiting=is_waiting)
        while is_waiting and (hungry := self._hungry()):
            if not self._take_queued(hungry):
                return longest if all(slot.unanswered for slot in hungry) else min(longest, _LOOK_SECONDS)
        return longest

    def _is_late(self, slot: WorkerSlot) -> bool:
        """Whether a worker's present job, or its start, has taken much longer than most jobs."""
        status = slot.handle.status
        # A worker that is between two jobs is about to begin the next.
        return status[DOING] != protocol.IDLE and time.monotonic_ns() - status[STARTED] > 2 * self._usual + _LOOK_NS

    def _hungry(self) -> list[WorkerSlot]:
        """Return the workers that have no job, or will soon have none. Waiting for the next takes a millisecond."""
        started = (slot for slot in self._slots[: self._wanted] if slot.attempts is None)
        return [slot for slot in started if len(slot.unanswered) < 2 - self._is_late(slot)]

    def is_starved(self) -> bool:
        is_held_up = any(slot.attempts is None and slot.unanswered and self._is_late(slot) for slot in self._slots)
        return is_held_up and bool(hungry := self._hungry()) and not self._take_queued(hungry)

    def _take_queued(self, hungry: list[WorkerSlot]) -> bool:
        """Give other workers the jobs that wait behind a slow one. Return whether there were any."""
        has_idle = any(not slot.unanswered for slot in hungry)
        for slot in self._slots:
            status = slot.handle.status
            if len(slot.unanswered) < 2 - (slot.attempts is not None) or (doing := status[DOING]) == protocol.IDLE:
                continue
            is_slow = self._is_late(slot) or (has_idle and time.monotonic_ns() - status[STARTED] > _LOOK_NS)
            queued = [job for job in slot.unanswered if is_slow and job.number > doing and job.request != protocol.SKIP]
            for job in queued:
                assert isinstance(job, _Job)
                status[REVOKED], job.request = queued[-1].number, protocol.SKIP
                self._assign(job.of, hungry)
            if queued:
                return True
        return False

    def restart(self) -> None:
        self._scaler.reset()

    def positions(self) -> list[int]:
        return [0]

    def save(self, positions: tuple[int, ...]) -> list[SlotState]:
        return []


def _may_go(slot: WorkerSlot) -> bool:
    return not slot.unanswered and slot.attempts is None and not slot.handle.status[protocol.LENT_DEVICE_MEMORY]


def _busy_seconds(slot: WorkerSlot) -> float:
    status = slot.handle.status
    return (status[BUSY] + (time.monotonic_ns() - status[STARTED] if status[DOING] > 0 else 0)) / 1e9
