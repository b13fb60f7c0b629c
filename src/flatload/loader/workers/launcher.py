"""Starting and ending worker processes, each of which sees the dataset as it was when the first ones started."""

import os
import time
from typing import Any

from flatload._errors import warn
from flatload.ipc.channel import ChannelClosedError, close_on_fork
from flatload.loader.transport.blocks import BorrowedBlocks
from flatload.loader.workers import worker
from flatload.loader.workers.child import GRACE_SECONDS, UNWIND_SECONDS, ChildHandle, wind_down
from flatload.loader.workers.fork_server import ForkServer, ForkServerChild
from flatload.loader.workers.protocol import WorkerSetup
from flatload.memory.segment import Segment
from flatload.sharing.source import DatasetSource


class WorkerHandle(ChildHandle):
    """The training process's handle on one worker process."""

    def __init__(self) -> None:
        super().__init__()
        self.borrowed = BorrowedBlocks()
        close_on_fork(self.borrowed)
        status = Segment.create("status", 8)
        self._status = status.map().array().data.cast("q")
        self.far_ends.append(status)

    @property
    def status(self) -> int:
        """The number of the task that the worker is working on, or was when it died."""
        return self._status[0]

    def close(self) -> None:
        self.channel.close()
        self.borrowed.close()
        self._status = memoryview(bytes(self._status)).cast("q")  # A copy, so that the segment is freed.


class WorkerLauncher:
    """Owns a group's processes: its workers, and under fork the server that forks their replacements."""

    def __init__(self, context: Any, source: DatasetSource) -> None:
        self._context, self._source = context, source
        self._handles: list[WorkerHandle] = []
        self._leaving: list[WorkerHandle] = []
        self._pid = os.getpid()
        # Start the server first, so that memory which the training process frees later is never one worker's alone.
        self.fork_server = ForkServer(context, source) if source.forked else None

    def start(self, setup: WorkerSetup, *, replacement: bool) -> WorkerHandle:
        handle = WorkerHandle()
        try:
            handle.process = (self._fork if replacement and self.fork_server else self._start_child)(setup, handle)
        finally:
            handle.close_far_ends()
        self._handles.append(handle)
        return handle

    def _start_child(self, setup: WorkerSetup, handle: WorkerHandle) -> Any:
        process = self._context.Process(target=worker.run, args=(self._source, setup, handle.far_ends), daemon=True)
        process.start()
        return process

    def _fork(self, setup: WorkerSetup, handle: WorkerHandle) -> Any:
        assert self.fork_server is not None
        try:
            return self.fork_server.fork(setup, handle.far_ends)
        except ChannelClosedError:
            warn(
                "The fork server, which keeps the dataset as the workers first saw it, was killed. Replacement workers "
                "see the dataset as it is now, so if you changed it during this epoch, their batches show that."
            )
            self.fork_server.kill()
            self.fork_server.process.join()
            # Start this worker first, or the new server would inherit its descriptors.
            process = self._start_child(setup, handle)
            handle.close_far_ends()
            self.fork_server = ForkServer(self._context, self._source)
            return process

    def dismiss(self, handle: WorkerHandle) -> None:
        """Release a worker that has died or is exiting by itself, without making its replacement wait for it."""
        handle.close()
        self._handles.remove(handle)
        for earlier in self._leaving:
            earlier.process.join(GRACE_SECONDS)
            earlier.kill()
            earlier.process.join(GRACE_SECONDS)
        self._leaving = [handle]

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        handles, self._handles, self._leaving = self._handles + self._leaving, [], []
        server, self.fork_server = self.fork_server, None
        children = [*handles, *([server] if server else [])]
        deadline = time.monotonic() + GRACE_SECONDS + UNWIND_SECONDS
        try:
            for child in children:
                child.channel.close()
            wind_down([handle.process for handle in handles if not isinstance(handle.process, ForkServerChild)])
            if server:  # The server winds down its own children.
                server.process.join(max(deadline - time.monotonic(), 0))
                server.kill()
                server.process.join(GRACE_SECONDS)
        finally:
            for child in children:
                child.kill()
            for handle in handles:
                handle.close()
            self._source.close()
