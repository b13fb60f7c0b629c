"""Worker slots, which outlive their workers, and the one poll over all their channels."""

import select
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from flatload.ipc.polling import SpinningPoll
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint.progress import WorkerProgress
from flatload.loader.checkpoint.restore import Attempts
from flatload.loader.tasks import BatchTask
from flatload.loader.workers import protocol
from flatload.loader.workers.launcher import WorkerHandle
from flatload.loader.workers.protocol import WorkerRequest
from flatload.loader.workers.stuck import StuckWorker


@dataclass(eq=False)
class WorkerSlot:
    """One of torch's worker ids, with its current process and everything that a replacement would need."""

    id: int
    progress: WorkerProgress
    handle: WorkerHandle = field(init=False)
    unanswered: deque[BatchTask] = field(default_factory=deque)
    strikes: Counter[int] = field(default_factory=Counter)
    is_new: bool = True
    """Whether the worker's next report of its memory is what any new worker would need."""
    attempts: Attempts | None = None
    """The ways to restore the worker, until one has been accepted."""
    event: str = ""
    """Why the worker is being restored, as a sentence."""
    crashed: bool = False
    stuck: StuckWorker | None = None
    """Where the worker was, if it has been killed for passing `sample_timeout`."""
    unproven: bool = False
    """A worker died reading a stream, and no batch yet shows that the stream can be read twice."""
    reuses_blocks: bool = False

    def filling(self) -> int:
        """How many unanswered tasks have blocks: those that were begun, or all if blocks were sent with them."""
        doing = self.handle.status[protocol.DOING]
        return sum(self.reuses_blocks or doing == protocol.IDLE or task.number <= doing for task in self.unanswered)


class SlotPoller:
    """Sends requests without waiting, since a worker may itself be waiting for us to read its replies."""

    def __init__(self, controller: MemoryController) -> None:
        self.slots: dict[int, WorkerSlot] = {}
        """By the descriptor of the channel."""
        self._controller = controller
        self._poller = SpinningPoll()
        self.wait = self._poller.wait

    def add(self, slot: WorkerSlot) -> None:
        """Listen to a slot's new worker, and send it the tasks that are unanswered."""
        self.slots[slot.handle.channel.fd] = slot
        self._poller.register(slot.handle.channel.fd, select.POLLIN | select.POLLOUT)
        for task in slot.unanswered:
            self.send(slot, task)

    def remove(self, slot: WorkerSlot) -> None:
        self._poller.unregister(slot.handle.channel.fd)
        del self.slots[slot.handle.channel.fd]

    def send(self, slot: WorkerSlot, task: BatchTask) -> None:
        if task.request != protocol.FETCH:
            self.post(slot, tuple(WorkerRequest(task.request, task.number)))
        else:
            blocks = slot.handle.borrowed.hand_back(self._controller.batch)
            slot.reuses_blocks = bool(blocks[0])
            limit, plan = self._controller.limit(slot.id), task.plan and tuple(task.plan)
            self.post(slot, (protocol.FETCH, task.number, task.index, *blocks, limit, plan))

    def post(self, slot: WorkerSlot, request: tuple[Any, ...]) -> None:
        channel = slot.handle.channel
        channel.send(request, wait=False)
        if channel.outbox:
            self._poller.modify(channel.fd, select.POLLIN | select.POLLOUT)

    def flush(self, slot: WorkerSlot) -> None:
        channel = slot.handle.channel
        channel.flush()
        if not channel.outbox:
            self._poller.modify(channel.fd, select.POLLIN)
