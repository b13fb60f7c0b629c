"""Worker processes, and keeping their lanes going when one dies or outgrows its part of the budget.

    epoch --Task--> lane.unanswered --Request--> worker: fetch, collate into blocks
                                                   |
    epoch <--batch-- lane.answered <---Reply-------+   with a snapshot now and then
                          |
                          +--delivered--> lane.progress: the last snapshot, and the indices since

A lane outlives its workers. A replacement starts from the lane's progress and answered tasks, and is sent the
unanswered ones again. Nothing here runs in the background: replies wait in their sockets until the consumer asks.
"""

import itertools
import pickle
import select
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from flatload import _torch
from flatload._errors import FlatloadError
from flatload.loader import recovery, transport, worker
from flatload.loader.governor import Governor
from flatload.loader.history import History
from flatload.loader.launcher import Launcher, WorkerHandle
from flatload.loader.link import GRACE_SECONDS
from flatload.loader.settings import Settings
from flatload.loader.snapshots import Progress
from flatload.loader.tasks import Pool, Task, closed_early, samples_in, timed_out
from flatload.loader.worker import Reply, Request, Role
from flatload.memory.sizes import format_size
from flatload.sharing.channel import ClosedError

# A death normally closes the socket. This finds one whose socket lives on in a process that it started.
_CHECK_SECONDS = 1.0
_RESTART = object()


@dataclass(eq=False)
class _Lane:
    id: int
    progress: Progress
    handle: WorkerHandle = field(init=False)
    unanswered: deque[Task] = field(default_factory=deque)
    answered: deque[Task] = field(default_factory=deque)
    strikes: Counter[int] = field(default_factory=Counter)
    resumable: bool = False
    is_new: bool = True


class ProcessPool(Pool):
    def __init__(
        self,
        settings: Settings,
        saved: list[dict[str, Any]],
        base_seed: int,
        governor: Governor,
        history: History,
        expected_samples: int | None,
    ) -> None:
        self._settings, self._base_seed, self._governor, self._history = settings, base_seed, governor, history
        self._iterable = settings.work.iterable
        self._numbers = itertools.count(1)
        self._samples = 0
        self._closed = False
        self._poller = select.poll()
        self._by_fd: dict[int, _Lane] = {}
        self._lanes = [_Lane(i, Progress.load(saved[i]) if saved else Progress()) for i in range(settings.num_workers)]
        self._launcher = Launcher(settings, expected_samples, share=settings.options.auto_share and history.stand_ins)
        try:
            for lane in self._lanes:
                self._start(lane, lane.progress.copy(), replacement=False)
        except BaseException:
            self._launcher.close()
            raise
        history.shared = self._launcher.sharing.parts() if self._launcher.sharing else ()

    def _start(self, lane: _Lane, progress: Progress, *, replacement: bool) -> None:
        settings = self._settings
        role = Role(
            lane.id, settings.num_workers, self._base_seed, settings.prefetch_factor, progress, self._history.stand_ins
        )
        lane.handle = self._launcher.start(role, replacement=replacement)
        # What a worker has after fetching batches again is more than any worker needs.
        lane.is_new = not progress.count
        self._by_fd[lane.handle.channel.fd] = lane
        self._poller.register(lane.handle.channel.fd, select.POLLIN)

    def submit(self, task: Task) -> None:
        if self._launcher.pack_after is not None:
            self._samples += samples_in(task.index)
            if self._samples > self._launcher.pack_after:
                self._share_late()
        lane = self._lanes[task.lane]
        task.number = next(self._numbers)
        lane.unanswered.append(task)
        self._send(lane, task)
        spare = self._governor.allotment.spare
        if spare < 16 * len(self._lanes) * self._governor.batch and self.block_bytes()[1] > spare:
            for other in self._lanes:
                other.handle.borrowed.free_idle()

    def _send(self, lane: _Lane, task: Task) -> None:
        if task.index is _RESTART:
            request = tuple(Request(worker.RESTART, task.number))
        else:
            blocks = lane.handle.borrowed.hand_back(self._governor.batch)
            request = (worker.FETCH, task.number, task.index, *blocks, self._governor.limit(lane.id))
        self._post(lane, request)

    def _post(self, lane: _Lane, request: tuple[Any, ...], enclosed: Any = ()) -> None:
        # Never wait: the worker may itself be waiting for us to read its replies.
        channel = lane.handle.channel
        channel.send(request, enclosed, wait=False)
        if channel.outbox:
            self._poller.modify(channel.fd, select.POLLIN | select.POLLOUT)

    def _share_late(self) -> None:
        if (parcel := self._launcher.pack_late()) and self._launcher.sharing:
            self._history.shared = self._launcher.sharing.parts()
            for lane in self._lanes:
                self._post(lane, tuple(Request(worker.ADOPT)), parcel.handles)

    def collect(self, seconds: float | None) -> list[Task]:
        deadline = None if seconds is None else time.monotonic() + seconds
        done: list[Task] = []
        while True:
            wait = _CHECK_SECONDS if deadline is None else min(max(deadline - time.monotonic(), 0), _CHECK_SECONDS)
            self.waiting = True
            events = self._poller.poll(wait * 1000)
            self.waiting = False
            if self._closed:  # By a signal handler or another thread.
                raise closed_early()
            # Replacing one worker may give its descriptor's number to the next, so look them all up first.
            for lane, event in [(self._by_fd[fd], event) for fd, event in events]:
                self._attend(lane, event, done)
            if not events and wait:
                for lane in self._lanes:
                    if not lane.handle.process.is_alive() and not lane.handle.channel.readable():
                        self._recover(lane)
            if done or (deadline is not None and time.monotonic() >= deadline):
                return done

    def _attend(self, lane: _Lane, event: int, done: list[Task]) -> None:
        channel = lane.handle.channel
        if event & select.POLLOUT:
            channel.flush()
            if not channel.outbox:
                self._poller.modify(channel.fd, select.POLLIN)
        if not event & (select.POLLIN | select.POLLHUP):
            return
        try:
            message, enclosed = channel.receive()
        except ClosedError:
            self._recover(lane)
            return
        reply = Reply._make(message)
        if reply.kind == worker.REFUSED and self._is_replayable(lane):
            self._stop_sharing(lane)
        else:
            done.append(self._accept(lane, reply, enclosed))

    def _is_replayable(self, lane: _Lane) -> bool:
        return not self._iterable or lane.resumable or not self._front(lane).count

    def _stop_sharing(self, lane: _Lane) -> None:
        """Have a worker with the real containers make the batch again."""
        self._history.stand_ins = False
        self._replace(lane)
        self._history.warn_once(
            "refused",
            "The dataset passes a large container to code that needs a real list or dict, such as json.dumps. So this "
            "loader's workers no longer share its containers, and their memory may grow. To keep it flat, pass that "
            "code only the items that it needs. To silence this, pass auto_share=False.",
        )

    def _accept(self, lane: _Lane, reply: Reply, enclosed: list[Any]) -> Task:
        task, borrowed = lane.unanswered.popleft(), lane.handle.borrowed
        lane.answered.append(task)
        task.done, task.snapshot, task.ended = True, reply.snapshot, reply.kind == worker.FINISHED
        lane.resumable = reply.resumable
        if lane.strikes:
            lane.strikes.clear()
        borrowed.kept.update(reply.kept)
        try:
            if reply.kind == worker.BATCH:
                wire = transport.Wire._make(reply.content)
                task.size = wire.size
                task.batch = transport.decode(wire, enclosed, borrowed)
            elif reply.kind in (worker.FAILED, worker.REFUSED):
                task.error = _torch.rebuild_error(pickle.loads(reply.content))
        except Exception as error:  # Unpickling runs the user's code.
            task.error = error.with_traceback(None)
        borrowed.forget(reply.forgotten)
        if reply.kind != worker.RESTARTED:
            first, lane.is_new = lane.is_new, False
            self._governor.note(task, reply.memory, first=first)
        if reply.outgrown:
            self._outgrown(lane, reply.memory or 0)
        return task

    def _outgrown(self, lane: _Lane, memory: int) -> None:
        grown = f"DataLoader worker {lane.id} has grown to {format_size(memory)}, the most that memory_budget allows it"
        if not lane.resumable:
            self._history.warn_once(
                "irreplaceable",
                f"{grown}, but can't be replaced, because the iterable dataset can't save its place. Give the dataset "
                f"state_dict() and load_state_dict(), or find what it keeps.",
            )
            return
        self._replace(lane)
        self._history.replacements += 1
        self._history.warn_once(
            "replaced", f"{grown}, and was replaced. {recovery.FORGETS} Look for a leak, or raise memory_budget."
        )

    def _recover(self, lane: _Lane) -> None:
        handle = lane.handle
        handle.process.join(GRACE_SECONDS)
        index = next((task.index for task in lane.unanswered if task.number == handle.status), _RESTART)
        # It may have died between answering a task and saying that it was idle.
        status = handle.status if index is not _RESTART or handle.status == worker.STARTING else worker.IDLE
        memory = self._governor.memory(lane.id)
        death = recovery.Death(lane.id, handle.process.pid, handle.process.exitcode, status, index, memory)
        recovery.judge(death, lane.strikes, replayable=self._is_replayable(lane))
        recovery.check_locks(death, self._settings.work)
        self._replace(lane)
        self._history.crashes += 1
        self._history.warn_once(
            "crashed", f"{death} It was replaced, and its batches are fetched again. {recovery.FORGETS}"
        )

    def _front(self, lane: _Lane) -> Progress:
        progress = lane.progress.copy()
        for task in lane.answered:
            self._advance(progress, task)
        return progress

    def _advance(self, progress: Progress, task: Task) -> None:
        if task.index is not _RESTART or task.snapshot is not None:
            progress.advance(task.index, task.snapshot, iterable=self._iterable)

    def _replace(self, lane: _Lane) -> None:
        self._poller.unregister(lane.handle.channel.fd)
        del self._by_fd[lane.handle.channel.fd]
        self._launcher.dismiss(lane.handle)
        self._governor.replaced(lane.id)
        self._start(lane, self._front(lane), replacement=True)
        for task in lane.unanswered:
            self._send(lane, task)

    def delivered(self, task: Task) -> None:
        lane = self._lanes[task.lane]
        lane.answered.popleft()
        self._advance(lane.progress, task)

    def rest(self) -> None:
        self._launcher.thaw()

    def restart(self) -> None:
        self._launcher.freeze()
        if not self._iterable:
            return
        tasks = [Task(lane.id, _RESTART) for lane in self._lanes]
        for task in tasks:
            self.submit(task)
        while not all(task.done for task in tasks):
            if not self.collect(self._settings.timeout or None):
                raise timed_out(self._settings.timeout)
        for task in tasks:
            self.delivered(task)

    def save(self) -> list[dict[str, Any]]:
        saved = [lane.progress.save() for lane in self._lanes]
        for state in saved:
            if state["snapshot"] and "error" in state["snapshot"]:
                raise FlatloadError(
                    f"The dataset's state can't be saved: {state['snapshot']['error']}. "
                    f"Make its state_dict() return something that can be pickled."
                )
        return [{**state, "resumable": lane.resumable} for state, lane in zip(saved, self._lanes, strict=True)]

    def processes(self) -> list[Any]:
        return [lane.handle.process for lane in self._lanes]

    def packed_bytes(self) -> int:
        sharing = self._launcher.sharing
        return sharing.pack.arena.size if sharing and sharing.pack else 0

    def block_bytes(self) -> tuple[int, int]:
        borrowed = [lane.handle.borrowed for lane in self._lanes]
        return sum(sum(blocks.leased.copy().values()) for blocks in borrowed), sum(b.idle_bytes() for b in borrowed)

    def close(self) -> None:
        self._closed = True
        for lane in self._lanes:
            lane.unanswered.clear()
            lane.answered.clear()
        self._launcher.close()
