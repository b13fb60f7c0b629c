"""Worker processes: sending them tasks and receiving their batches.

     plan --task--> slot.unanswered --request--> worker: fetch, collate into blocks
                                                   |
     plan <--batch---------+<------------reply-----+   with a digest, and now and then a snapshot
                           |
                     slot.progress: snapshots, and the indices and digests since

Nothing here starts a thread: replies wait in their sockets until `collect` is called. `supervisor` keeps each slot
going when its worker dies or outgrows the budget.
"""

import itertools
import math
import pickle
import select
import time
from typing import Any

from flatload import _torch
from flatload._errors import FlatloadError
from flatload._signals import ordinary
from flatload.ipc.channel import ChannelClosedError
from flatload.loader.budget.controller import MemoryController
from flatload.loader.budget.peaks import Group, PeakMeter
from flatload.loader.checkpoint.progress import WorkerProgress
from flatload.loader.checkpoint.state import SlotState
from flatload.loader.events import wait_watchers
from flatload.loader.fetch.samples import POSITION
from flatload.loader.settings import LoaderSettings
from flatload.loader.stats import Statistics
from flatload.loader.tasks import BatchTask
from flatload.loader.transport import encoding
from flatload.loader.workers import protocol, recovery
from flatload.loader.workers.executor import Executor, Opening, closed_early, noted, timed_out
from flatload.loader.workers.launcher import WorkerLauncher
from flatload.loader.workers.protocol import WorkerReply
from flatload.loader.workers.slots import SlotPoller, WorkerSlot
from flatload.loader.workers.supervisor import Lessons, WorkerSupervisor
from flatload.memory.usage import shows_sharing
from flatload.sharing.source import DatasetSource

# A dead worker's socket normally closes. Check this often in case a process that it started holds the socket open.
_CHECK_SECONDS = 1.0


def _error_in(content: bytes) -> BaseException:
    captured, note = pickle.loads(content)
    return noted(_torch.rebuild_error(captured), note)


class ProcessExecutor(Executor):
    def __init__(self, settings: LoaderSettings) -> None:
        super().__init__(settings)
        self._numbers = itertools.count(1)
        self._waited = 0.0
        """The seconds that the consumer has waited for replies."""
        self._closed = False
        self._committed: tuple[int, ...] = ()
        self._slots: list[WorkerSlot] = []
        self._launcher: WorkerLauncher | None = None

    def start(self, opening: Opening, controller: MemoryController) -> None:
        settings, lasting = self._settings, self._settings.lasting
        self._source = DatasetSource(
            settings.spec,
            workers=settings.num_workers,
            forked=settings.forks,
            share=settings.options.auto_share and lasting.of(Lessons).may_share,
            expected_samples=opening.expected_samples(),
            persistent=settings.persistent,
            losers=lasting.of(Lessons).losers,
        )
        self._meter = PeakMeter(settings, self._source, controller)
        self._controller, self._poller = controller, SlotPoller(controller)
        self._launcher = WorkerLauncher(settings.context, self._source, settings.timeout)
        self._supervisor = WorkerSupervisor(settings, opening, self._launcher, self._poller, controller)
        # New workers start from the training process's dataset, so they ignore the states of a finished epoch.
        self._start_slots(opening.slots if opening.resumes else [])
        self._committed = tuple(self.positions())
        statistics = lasting.of(Statistics)
        statistics.shared, statistics.sharing = self._source.parts(), self._source.report
        if warning := self._source.warning(None):
            lasting.warn_once("copying", warning)
        if settings.forks and settings.options.budget_bytes() and not shows_sharing():
            lasting.warn_once(
                "blind",
                "This kernel, like gVisor's, doesn't show which pages are shared. So memory_budget counts what workers "
                "allocate, but not the pages that they copy by reading the dataset. print(loader.explain()) says "
                "whether they copy any.",
            )

    def _start_slots(self, saved: list[SlotState]) -> None:
        for slot in range(self._settings.num_workers):
            self._add_slot(saved[slot] if saved else None, late=False)

    def _add_slot(self, state: SlotState | None, *, late: bool) -> None:
        slot = WorkerSlot(len(self._slots), WorkerProgress(iterable=self._settings.spec.iterable))
        if state:
            slot.progress.load(state)
        self._supervisor.start(slot, late=late)
        self._slots.append(slot)

    def submit(self, task: BatchTask) -> None:
        self._meter.tick(self._group)
        slot = self._slots[task.slot]
        task.number = next(self._numbers)
        slot.unanswered.append(task)
        self._poller.send(slot, task)
        spare = self._controller.limits.spare
        if spare < 16 * len(self._slots) * self._controller.batch and self._idle_bytes() > spare:
            self.free_idle()

    def free_idle(self) -> None:
        for slot in self._slots:
            slot.handle.borrowed.free_idle()

    def collect(self, seconds: float | None, has_more: bool = False) -> bool:
        now = heard = time.monotonic()
        silences = 0  # These are counted, since the clock goes on while the job is suspended.
        deadline = math.inf if seconds is None else now + seconds
        while True:
            wait = min(self._tend(is_waiting=seconds != 0), max(deadline - now, 0))
            self._is_waiting = True
            events = self._poller.wait(wait)
            self._is_waiting = False
            self._waited -= now - (now := time.monotonic())
            if self._closed:  # A signal handler or another thread closed it.
                raise closed_early()
            # Replacing one worker may give its descriptor's number to the next, so look them all up first.
            is_done = False
            for slot, event in [(self._poller.slots[fd], event) for fd, event in events]:
                is_done |= self._handle_event(slot, event)
            if events:
                heard = now
            elif seconds != 0 and now >= min(heard + _CHECK_SECONDS, deadline):
                heard, silences = now, silences + 1
                self._supervisor.look_after(self._slots)
                for watcher in wait_watchers:
                    watcher(silences, self._awaited)
            if is_done or (has_more and self.is_starved()):
                return True
            if seconds and now >= deadline:  # `timeout` is for one batch, and a restore makes many.
                steps = (slot.handle.status[protocol.STEPPED] for slot in self._slots if slot.attempts)
                deadline = max(steps, default=0) / 1e9 + seconds
            if now >= deadline:
                return False

    def _awaited(self) -> str:
        """Name the worker that has the oldest task, and what it is doing."""
        slot = min(self._slots, key=lambda slot: slot.unanswered[0].number if slot.unanswered else math.inf)
        doing, position = slot.handle.status[protocol.DOING], slot.handle.status[protocol.READER + POSITION]
        task = next((task for task in slot.unanswered if task.number == doing and task.request <= protocol.SKIP), None)
        work = " while starting" if slot.attempts else recovery.describe_work(task, position, self._settings)
        return f"Worker {slot.id} (pid {slot.handle.process.pid}) is held up{work}."

    def _tend(self, *, is_waiting: bool) -> float:
        """Do what is due before a wait for replies, and return the longest that it may take."""
        if self._settings.options.sample_timeout is None:
            return _CHECK_SECONDS
        return min(self._supervisor.end_stuck(self._slots), _CHECK_SECONDS)

    def _handle_event(self, slot: WorkerSlot, event: int) -> bool:
        """Return whether a task or a restore is now done."""
        if event & select.POLLOUT:
            self._poller.flush(slot)
        if not event & (select.POLLIN | select.POLLHUP):
            return False
        try:
            reply = WorkerReply._make(slot.handle.channel.receive())
        except ChannelClosedError:
            self._supervisor.recover(slot)
            return False
        is_done = False
        if reply.kind == protocol.READY:
            self._supervisor.ready(slot, reply)
            is_done = slot.attempts is None
        elif reply.kind != protocol.SHARING_FAILED or not self._supervisor.stop_sharing(slot):
            is_done = self._accept(slot, reply)
            self._supervisor.answered(slot, reply)
        return is_done

    def _accept(self, slot: WorkerSlot, reply: WorkerReply) -> bool:
        """Take the answer to a worker's oldest task. Return whether that task is now done."""
        task = slot.unanswered.popleft()
        task.done, task.ended, task.state = True, reply.kind == protocol.FINISHED, reply.state
        slot.progress.resumable = reply.resumable
        if reply.kind == protocol.RESTARTED:
            slot.progress.restart(reply.snapshot)
        elif reply.kind == protocol.REPORTED:
            task.error = _error_in(reply.error) if reply.error else None
        else:
            slot.progress.advance(task.index, reply.digest, reply.snapshot, task.ended, self._committed[slot.id])
            if task.plan and task.plan.fatal:
                slot.progress.note_fatal(task.plan.fatal)
            self._unpack(slot, task, reply)
        return True

    def _unpack(self, slot: WorkerSlot, task: BatchTask, reply: WorkerReply) -> None:
        borrowed = slot.handle.borrowed
        borrowed.kept.update(reply.kept)
        try:
            if reply.kind == protocol.BATCH:
                encoded = encoding.EncodedBatch._make(reply.batch)
                task.size = encoded.size
                task.batch = encoding.decode(encoded, borrowed)
            elif reply.error:
                task.error = _error_in(reply.error)
        except ordinary(Exception) as error:  # Unpickling runs the user's code.
            task.error = error.with_traceback(None)
        borrowed.forget(reply.forgotten)
        first, slot.is_new = slot.is_new, False
        self._controller.note(task, reply.memory, first=first)
        task.failures, task.warnings = reply.failures, reply.warnings

    def restart(self) -> None:
        if self._settings.spec.iterable:
            self._ask_all(protocol.RESTART)

    def positions(self) -> list[int]:
        return [slot.progress.position for slot in self._slots]

    def commit(self, positions: tuple[int, ...]) -> None:
        self._committed = positions or self._committed

    def is_restoring(self) -> bool:
        return any(slot.attempts is not None for slot in self._slots)

    def report(self) -> list[bytes]:
        """Return each worker's pickled `Snapshotter.own_states`. No task may be under way."""
        tasks = self._ask_all(protocol.REPORT)
        if error := next((task.error for task in tasks if task.error), None):
            raise error
        return [task.state for task in tasks if task.state]

    def _ask_all(self, request: int) -> list[BatchTask]:
        tasks = [BatchTask(slot.id, None, request=request) for slot in self._slots]
        for task in tasks:
            self.submit(task)
        while not all(task.done for task in tasks):
            if not self.collect(self._settings.timeout or None):
                raise timed_out(self._settings.timeout)
        return tasks

    def save(self, positions: tuple[int, ...]) -> list[SlotState]:
        for slot in self._slots:
            slot.progress.took_from_queue |= bool(slot.handle.status[protocol.TOOK_FROM_QUEUE])
        saved = [slot.progress.save(position) for slot, position in zip(self._slots, positions, strict=True)]
        for state in saved:
            if error := state.snapshot and dict(state.snapshot).get("error"):
                raise FlatloadError(
                    f"The dataset's state can't be saved: {error}. Make its state_dict() return something that can be "
                    f"pickled."
                )
        return saved

    def descriptors(self) -> list[int]:
        return list(self._poller.slots)

    def processes(self) -> list[Any]:
        return [slot.handle.process for slot in self._slots]

    def shared_bytes(self) -> tuple[int, int, int]:
        packed = self._source.packed_bytes() if self._slots else 0
        return packed, sum(slot.handle.borrowed.leased_bytes() for slot in self._slots), self._idle_bytes()

    def measure(self) -> None:
        if self._slots and not self._closed:
            self._meter.look_as_asked(self._group())

    def _group(self) -> Group:
        server = self._launcher.fork_server if self._launcher else None
        pids, filling = [one.pid for one in self.processes()], sum(slot.filling() for slot in self._slots)
        return Group(pids, server.process.pid if server else None, filling, *self.shared_bytes()[1:])

    def _idle_bytes(self) -> int:
        return sum(slot.handle.borrowed.idle_bytes() for slot in self._slots)

    def close(self) -> None:
        try:
            if self._slots and not self._closed and not any(slot.unanswered for slot in self._slots):
                self._supervisor.note_whole_epoch()
            if self._slots and not self._closed:
                self._meter.close(self._group)
        finally:
            self._closed = True
            for slot in self._slots:
                slot.unanswered.clear()
                slot.attempts = None
            if self._launcher:
                self._launcher.close()
