"""The fork server: an idle process, forked with the workers, that keeps the dataset as they first saw it.

The training process may change the dataset at any time, so replacement workers are forked from here instead.
"""

import contextlib
import multiprocessing
import signal
from collections.abc import Sequence
from typing import Any

from flatload._signals import ordinary, suppress
from flatload.ipc.channel import ChannelClosedError
from flatload.loader.workers import worker
from flatload.loader.workers.child import GRACE_SECONDS, ChildHandle, ChildProcess, connect, send_signal, wind_down
from flatload.loader.workers.executor import timed_out
from flatload.memory.segment import FileDescriptor
from flatload.sharing.source import DatasetSource

_FORK, _EXIT_CODE = range(2)


class ForkServer(ChildHandle):
    """The training process's handle. Its methods raise ChannelClosedError if the server has been killed."""

    def __init__(self, context: Any, source: DatasetSource, timeout: float) -> None:
        """`timeout` is the loader's."""
        super().__init__()
        self._timeout = timeout
        try:
            self.process = ChildProcess(context, _serve, context, source, self.far_ends)
        finally:
            self.close_far_ends()

    def _ask(self, *request: Any, takes: float = 0) -> Any:
        """`takes` is the longest that the answer should take."""
        self.channel.send(request)
        if self._timeout and not self.channel.readable(self._timeout + takes):
            self.kill()  # Its answer would be taken for that to the next request.
            raise timed_out(self._timeout, waiting_for=f"the fork server (pid {self.process.pid})")
        return self.channel.receive()

    def fork(self, ends: Sequence[FileDescriptor]) -> "ForkServerChild":
        pid = self._ask(_FORK, ends)
        if isinstance(pid, OSError):
            raise pid
        return ForkServerChild(self, pid)

    def exit_code(self, pid: int, seconds: float) -> int | None:
        return self._ask(_EXIT_CODE, pid, seconds, takes=seconds)  # type: ignore[no-any-return]


class ForkServerChild:
    """A worker that the server forked, with as much of `multiprocessing.Process` as its users need."""

    def __init__(self, server: ForkServer, pid: int) -> None:
        self.pid = pid
        self.exitcode: int | None = None
        self._server = server

    def join(self, timeout: float = GRACE_SECONDS) -> None:
        if self.exitcode is None:
            with suppress(ChannelClosedError, OSError):
                self.exitcode = self._server.exit_code(self.pid, timeout)

    def is_alive(self) -> bool:
        """False too if the server has died, since nothing then says whether the pid is still this worker's."""
        self.join(0)
        return self.exitcode is None and not self._server.channel.closed

    def terminate(self) -> None:
        send_signal(self, signal.SIGTERM)


def _serve(context: Any, source: DatasetSource, ends: Sequence[FileDescriptor]) -> None:
    source.after_fork()
    channel = connect(ends)
    multiprocessing.current_process().daemon = False  # A daemon process may not have children.
    children: dict[int, Any] = {}

    def fork(worker_ends: Sequence[FileDescriptor]) -> int | OSError:
        child = context.Process(target=worker.run, args=(source, worker_ends), daemon=True)
        try:
            child.start()
        except ordinary(OSError) as error:
            return error
        finally:
            for end in worker_ends:
                end.close()
        children[child.pid] = child
        return int(child.pid)

    def exit_code(pid: int, seconds: float) -> int | None:
        children[pid].join(seconds)
        code: int | None = children[pid].exitcode
        if code is not None:
            children.pop(pid).close()
        return code

    answers: dict[int, Any] = {_FORK: fork, _EXIT_CODE: exit_code}
    with contextlib.suppress(ChannelClosedError):
        while True:
            kind, *arguments = channel.receive()
            channel.send(answers[kind](*arguments))
    wind_down(list(children.values()))
