"""Starting and ending worker processes, each of which sees the dataset as it was when the first ones started."""

import contextlib
import os
import time
from multiprocessing import forkserver
from typing import Any

from flatload._errors import WorkerCrashError, warn
from flatload._signals import deferred
from flatload.ipc.channel import ChannelClosedError, close_on_fork
from flatload.loader.transport.blocks import BorrowedBlocks
from flatload.loader.workers import protocol, worker
from flatload.loader.workers.child import GRACE_SECONDS, UNWIND_SECONDS, ChildHandle, ChildProcess, wind_down
from flatload.loader.workers.executor import timed_out
from flatload.loader.workers.fork_server import ForkServer, ForkServerChild
from flatload.loader.workers.protocol import WorkerSetup
from flatload.loader.workers.stuck import STACK_BYTES
from flatload.memory.segment import Segment
from flatload.memory.usage import is_stopped
from flatload.sharing.source import DatasetSource

_ATTEMPTS = 5
_DYING_SECONDS = 10.0  # Freeing tens of gigabytes takes the kernel a while.


class WorkerHandle(ChildHandle):
    """The training process's handle on one worker process."""

    def __init__(self, setup: WorkerSetup) -> None:
        super().__init__()
        self.borrowed = BorrowedBlocks()
        close_on_fork(self.borrowed)
        status = Segment.create(
            "status", protocol.STATUS_BYTES + (STACK_BYTES if setup.reading.options.sample_timeout else 0)
        )
        self.status = status.map().array().data.cast("q")
        """See `protocol`. It can still be read after the worker has died."""
        self.far_ends.append(status)
        # As an argument of the process, it could fill a pipe that a spawned worker, killed early, would never empty.
        self.channel.send(setup, wait=False)

    def close(self) -> None:
        self.status[protocol.RECYCLING] = protocol.EXIT
        self.channel.close()
        self.borrowed.close()
        self.status = memoryview(bytearray(self.status)).cast("q")  # A copy, so that the segment is freed.


class WorkerLauncher:
    """Owns a group's processes: its workers, and under fork the server that forks their replacements."""

    def __init__(self, context: Any, source: DatasetSource, timeout: float) -> None:
        self._context, self._source, self._timeout = context, source, timeout
        self._handles: list[WorkerHandle] = []
        self._pid = os.getpid()
        self.fork_server: ForkServer | None = None

    def start_fork_server(self) -> None:
        """Call it before any worker starts, so that memory which this process frees later is never one worker's."""
        if self._source.forked:
            with deferred():
                self.fork_server = ForkServer(self._context, self._source, self._timeout)

    def start(self, setup: WorkerSetup, *, replacement: bool) -> WorkerHandle:
        """Start a worker. If whatever forks it is killed meanwhile, it may or may not exist, so start another."""
        if replacement and self._source.forked and not self.fork_server:
            self._start_late_server("This loader's epochs are too brief to keep a copy of the dataset for replacements")
        for _ in range(_ATTEMPTS):
            handle = WorkerHandle(setup)
            try:
                self._start_process(handle, setup.id, replacement=replacement)
                return handle
            except BaseException as error:
                if handle not in self._handles:
                    handle.kill()
                    handle.close()
                if not isinstance(error, ChannelClosedError | EOFError | ConnectionError):
                    raise
            finally:
                handle.close_far_ends()
            if replacement and self.fork_server:
                self.fork_server.kill()
                self.fork_server.process.join()
                self._start_late_server("The fork server, which keeps the dataset for replacements, was killed")
        raise WorkerCrashError(
            f"DataLoader worker {setup.id} could not be started: it, or the process that forks it, died {_ATTEMPTS} "
            f"times. See any output above. If there is none, memory has probably run out: lower num_workers."
        )

    def _start_process(self, handle: WorkerHandle, slot: int, *, replacement: bool) -> None:
        if replacement and self.fork_server:
            handle.process = self.fork_server.fork(handle.far_ends)
            self._handles.append(handle)
            return
        self._wait_for_forkserver()
        # Another start method runs no fork hooks, and may wait long for its server.
        with deferred() if self._source.forked else contextlib.nullcontext():
            handle.process = ChildProcess(self._context, worker.run, self._source.for_worker(slot), handle.far_ends)
            self._handles.append(handle)

    def _wait_for_forkserver(self) -> None:
        """Apply `timeout` to multiprocessing's own server, which it would wait for without end."""
        pid, deadline = forkserver._forkserver._forkserver_pid, time.monotonic() + self._timeout  # type: ignore[attr-defined]
        while self._timeout and pid and self._context.get_start_method() == "forkserver" and is_stopped(pid):
            if time.monotonic() > deadline:
                raise timed_out(self._timeout, waiting_for=f"multiprocessing's fork server (pid {pid})")
            time.sleep(0.01)

    def _start_late_server(self, why: str) -> None:
        self.start_fork_server()
        warn(
            f"{why}. Replacement workers see the dataset as it is now, so if you changed it during this epoch, their "
            f"batches show that. The same goes for a mode that is now on, such as torch.autocast."
        )

    def dismiss(self, handle: WorkerHandle) -> None:
        """Wait for a worker to end. Its replacement may need what it holds, such as a file's lock, and its memory."""
        handle.close()
        self._wait_for_forkserver()
        wind_down([handle.process])
        handle.kill()
        handle.process.join(_DYING_SECONDS)
        self._handles.remove(handle)

    def close(self) -> None:
        if self._pid != os.getpid():
            return
        handles, self._handles = self._handles, []
        server, self.fork_server = self.fork_server, None
        children = [*handles, *([server] if server else [])]
        deadline = time.monotonic() + GRACE_SECONDS + UNWIND_SECONDS
        try:
            for child in children:
                child.channel.close()
            for handle in handles:
                handle.status[protocol.RECYCLING] = protocol.EXIT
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
