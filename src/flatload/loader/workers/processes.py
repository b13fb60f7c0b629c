"""Worker processes, and keeping their slots going when one dies or outgrows its part of the budget.

    epoch --task--> slot.unanswered --request--> worker: fetch, collate into blocks
                                                   |
    epoch <--batch-- slot.answered <---reply-------+   with a snapshot now and then
                          |
                          +--delivered--> slot.progress: the last snapshot, and the indices since

A slot outlives its workers. A replacement starts from the slot's progress and answered tasks, and is sent the
unanswered ones again. Nothing here runs in the background: replies wait in their sockets until the consumer asks.
"""

import contextlib
import dataclasses
import itertools
import pickle
import select
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from flatload import _torch
from flatload._errors import FlatloadError
from flatload.ipc.channel import ChannelClosedError
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint.progress import WorkerProgress
from flatload.loader.history import LoaderHistory
from flatload.loader.settings import LoaderSettings
from flatload.loader.tasks import BatchTask, samples_in
from flatload.loader.transport import encoding
from flatload.loader.workers import protocol, recovery
from flatload.loader.workers.child import GRACE_SECONDS
from flatload.loader.workers.group import WorkerGroup, closed_early, timed_out
from flatload.loader.workers.launcher import WorkerHandle, WorkerLauncher
from flatload.loader.workers.protocol import WorkerReply, WorkerRequest, WorkerSetup
from flatload.memory.sizes import format_size
from flatload.sharing.source import SHARING_STOPPED, DatasetSource

# A dead worker's socket normally closes. Check this often in case a process that it started holds the socket open.
_CHECK_SECONDS = 1.0
_RESTART = object()


@dataclass(eq=False)
class _WorkerSlot:
    """One of torch's worker ids, with its current process and everything that a replacement would need."""

    id: int
    progress: WorkerProgress
    handle: WorkerHandle = field(init=False)
    unanswered: deque[BatchTask] = field(default_factory=deque)
    answered: deque[BatchTask] = field(default_factory=deque)
    strikes: Counter[int] = field(default_factory=Counter)
    resumable: bool = False
    is_new: bool = True


class ProcessWorkers(WorkerGroup):
    def __init__(
        self,
        settings: LoaderSettings,
        saved: list[dict[str, Any]],
        base_seed: int,
        controller: MemoryController,
        history: LoaderHistory,
        expected_samples: int | None,
    ) -> None:
        self._settings, self._base_seed, self._controller, self._history = settings, base_seed, controller, history
        self._iterable = settings.spec.iterable
        self._numbers = itertools.count(1)
        self._samples = 0
        self._closed = False
        self._poller = select.poll()
        self._by_fd: dict[int, _WorkerSlot] = {}
        self._slots = [
            _WorkerSlot(i, WorkerProgress.load(saved[i]) if saved else WorkerProgress())
            for i in range(settings.num_workers)
        ]
        self._source = DatasetSource(
            dataclasses.replace(settings.spec),  # A copy, since sharing may replace its fields.
            settings.spec.dataset,
            workers=settings.num_workers,
            forked=settings.forks,
            share=settings.options.auto_share and history.may_share,
            expected_samples=expected_samples,
        )
        self._launcher = WorkerLauncher(settings.context, self._source)
        try:
            for slot in self._slots:
                self._start(slot, slot.progress.copy(), replacement=False)
        except BaseException:
            self._launcher.close()
            raise
        self._note_sharing()

    def _note_sharing(self) -> None:
        self._history.shared, self._history.sharing = self._source.parts(), self._source.report()

    def _start(self, slot: _WorkerSlot, progress: WorkerProgress, *, replacement: bool) -> None:
        settings = self._settings
        setup = WorkerSetup(
            slot.id, settings.num_workers, self._base_seed, settings.prefetch_factor, progress, self._history.may_share
        )
        slot.handle = self._launcher.start(setup, replacement=replacement)
        # A worker that replays batches may grow meanwhile, so its first report is not used as a baseline.
        slot.is_new = not progress.count
        self._by_fd[slot.handle.channel.fd] = slot
        self._poller.register(slot.handle.channel.fd, select.POLLIN)

    def submit(self, task: BatchTask) -> None:
        if self._source.update_after is not None:
            self._samples += samples_in(task.index)
            if self._samples > self._source.update_after:
                self._update_datasets()
        self._watch_copying()
        slot = self._slots[task.slot]
        task.number = next(self._numbers)
        slot.unanswered.append(task)
        self._send(slot, task)
        spare = self._controller.limits.spare
        if spare < 16 * len(self._slots) * self._controller.batch and self.block_bytes()[1] > spare:
            for other in self._slots:
                other.handle.borrowed.free_idle()

    def _send(self, slot: _WorkerSlot, task: BatchTask) -> None:
        if task.index is _RESTART:
            request = tuple(WorkerRequest(protocol.RESTART, task.number))
        else:
            blocks = slot.handle.borrowed.hand_back(self._controller.batch)
            request = (protocol.FETCH, task.number, task.index, *blocks, self._controller.limit(slot.id))
        self._post(slot, request)

    def _post(self, slot: _WorkerSlot, request: tuple[Any, ...]) -> None:
        # Never wait: the worker may itself be waiting for us to read its replies.
        channel = slot.handle.channel
        channel.send(request, wait=False)
        if channel.outbox:
            self._poller.modify(channel.fd, select.POLLIN | select.POLLOUT)

    def _update_datasets(self) -> None:
        assert self._launcher.fork_server is not None
        self._source.update_after = None
        with contextlib.suppress(ChannelClosedError):  # The workers can run without the update.
            update = self._launcher.fork_server.make_update()
            self._source.apply_update(update)
            self._note_sharing()
            for slot in self._slots:
                self._post(slot, tuple(WorkerRequest(protocol.UPDATE, content=update)))

    def collect(self, seconds: float | None) -> list[BatchTask]:
        deadline = None if seconds is None else time.monotonic() + seconds
        done: list[BatchTask] = []
        while True:
            wait = _CHECK_SECONDS if deadline is None else min(max(deadline - time.monotonic(), 0), _CHECK_SECONDS)
            self.waiting = True
            events = self._poller.poll(wait * 1000)
            self.waiting = False
            if self._closed:  # A signal handler or another thread closed it.
                raise closed_early()
            # Replacing one worker may give its descriptor's number to the next, so look them all up first.
            for slot, event in [(self._by_fd[fd], event) for fd, event in events]:
                self._handle_event(slot, event, done)
            if not events and wait:
                for slot in self._slots:
                    if not slot.handle.process.is_alive() and not slot.handle.channel.readable():
                        self._recover(slot)
            if done or (deadline is not None and time.monotonic() >= deadline):
                return done

    def _handle_event(self, slot: _WorkerSlot, event: int, done: list[BatchTask]) -> None:
        channel = slot.handle.channel
        if event & select.POLLOUT:
            channel.flush()
            if not channel.outbox:
                self._poller.modify(channel.fd, select.POLLIN)
        if not event & (select.POLLIN | select.POLLHUP):
            return
        try:
            reply = WorkerReply._make(channel.receive())
        except ChannelClosedError:
            self._recover(slot)
            return
        if reply.kind == protocol.SHARING_FAILED and self._is_replayable(slot):
            self._stop_sharing(slot)
        else:
            done.append(self._accept(slot, reply))

    def _is_replayable(self, slot: _WorkerSlot) -> bool:
        return not self._iterable or slot.resumable or not self._answered_progress(slot).count

    def _stop_sharing(self, slot: _WorkerSlot) -> None:
        """Replace the worker with one whose dataset isn't shared, which makes the batch again."""
        self._history.may_share, self._history.sharing = False, None
        self._replace(slot)
        self._history.warn_once("unshared", SHARING_STOPPED)

    def _accept(self, slot: _WorkerSlot, reply: WorkerReply) -> BatchTask:
        task, borrowed = slot.unanswered.popleft(), slot.handle.borrowed
        slot.answered.append(task)
        task.done, task.snapshot, task.ended = True, reply.snapshot, reply.kind == protocol.FINISHED
        slot.resumable = reply.resumable
        if slot.strikes:
            slot.strikes.clear()
        borrowed.kept.update(reply.kept)
        try:
            if reply.kind == protocol.BATCH:
                encoded = encoding.EncodedBatch._make(reply.content)
                task.size = encoded.size
                task.batch = encoding.decode(encoded, borrowed)
            elif reply.kind in (protocol.FAILED, protocol.SHARING_FAILED):
                task.error = _torch.rebuild_error(pickle.loads(reply.content))
        except Exception as error:  # Unpickling runs the user's code.
            task.error = error.with_traceback(None)
        borrowed.forget(reply.forgotten)
        if reply.kind != protocol.RESTARTED:
            first, slot.is_new = slot.is_new, False
            self._controller.note(task, reply.memory, first=first)
        if reply.outgrown:
            self._outgrown(slot, reply.memory or 0)
        return task

    def _outgrown(self, slot: _WorkerSlot, memory: int) -> None:
        grown = f"DataLoader worker {slot.id} has grown to {format_size(memory)}, the most that memory_budget allows it"
        if not slot.resumable:
            self._history.warn_once(
                "irreplaceable",
                f"{grown}, but can't be replaced, because the iterable dataset can't save its place. Give the dataset "
                f"state_dict() and load_state_dict(), or find what it keeps.",
            )
            return
        self._replace(slot)
        self._history.replacements += 1
        self._history.warn_once(
            "replaced", f"{grown}, and was replaced. {recovery.FORGETS} Look for a leak, or raise memory_budget."
        )

    def _recover(self, slot: _WorkerSlot) -> None:
        handle = slot.handle
        handle.process.join(GRACE_SECONDS)
        index = next((task.index for task in slot.unanswered if task.number == handle.status), _RESTART)
        # It may have died between answering a task and saying that it was idle.
        status = handle.status if index is not _RESTART or handle.status == protocol.STARTING else protocol.IDLE
        memory = self._controller.memory(slot.id)
        death = recovery.WorkerDeath(slot.id, handle.process.pid, handle.process.exitcode, status, index, memory)
        recovery.judge(death, slot.strikes, replayable=self._is_replayable(slot))
        recovery.check_locks(death, self._settings.spec)
        self._replace(slot)
        self._history.crashes += 1
        self._history.warn_once(
            "crashed", f"{death} It was replaced, and its batches are fetched again. {recovery.FORGETS}"
        )

    def _answered_progress(self, slot: _WorkerSlot) -> WorkerProgress:
        progress = slot.progress.copy()
        for task in slot.answered:
            self._advance(progress, task)
        return progress

    def _advance(self, progress: WorkerProgress, task: BatchTask) -> None:
        if task.index is not _RESTART or task.snapshot is not None:
            progress.advance(task.index, task.snapshot, iterable=self._iterable)

    def _replace(self, slot: _WorkerSlot) -> None:
        self._poller.unregister(slot.handle.channel.fd)
        del self._by_fd[slot.handle.channel.fd]
        self._launcher.dismiss(slot.handle)
        self._controller.replaced(slot.id)
        self._start(slot, self._answered_progress(slot), replacement=True)
        for task in slot.unanswered:
            self._send(slot, task)

    def delivered(self, task: BatchTask) -> None:
        slot = self._slots[task.slot]
        slot.answered.popleft()
        self._advance(slot.progress, task)

    def _watch_copying(self) -> None:
        watch = self._source.watch
        if watch.is_due() and (warning := watch.look([process.pid for process in self.processes()])):
            self._history.warn_once("copying", warning)

    def end_epoch(self) -> None:
        self._source.end_epoch()

    def restart(self) -> None:
        self._source.begin_epoch()
        if not self._iterable:
            return
        tasks = [BatchTask(slot.id, _RESTART) for slot in self._slots]
        for task in tasks:
            self.submit(task)
        while not all(task.done for task in tasks):
            if not self.collect(self._settings.timeout or None):
                raise timed_out(self._settings.timeout)
        for task in tasks:
            self.delivered(task)

    def save(self) -> list[dict[str, Any]]:
        saved = [slot.progress.save() for slot in self._slots]
        for state in saved:
            if state["snapshot"] and "error" in state["snapshot"]:
                raise FlatloadError(
                    f"The dataset's state can't be saved: {state['snapshot']['error']}. "
                    f"Make its state_dict() return something that can be pickled."
                )
        return [{**state, "resumable": slot.resumable} for state, slot in zip(saved, self._slots, strict=True)]

    def processes(self) -> list[Any]:
        return [slot.handle.process for slot in self._slots]

    def packed_bytes(self) -> int:
        return self._source.packed_bytes()

    def block_bytes(self) -> tuple[int, int]:
        borrowed = [slot.handle.borrowed for slot in self._slots]
        return sum(sum(blocks.leased.copy().values()) for blocks in borrowed), sum(b.idle_bytes() for b in borrowed)

    def close(self) -> None:
        self._closed = True
        for slot in self._slots:
            slot.unanswered.clear()
            slot.answered.clear()
        self._launcher.close()
