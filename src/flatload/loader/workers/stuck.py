"""Ending a worker that has spent longer than `sample_timeout` on a sample, and finding out where it was."""

import faulthandler
import os
import signal
import time
from dataclasses import dataclass

from flatload._errors import printable
from flatload._signals import suppress
from flatload.loader.workers.protocol import DOING, READER, STATUS_BYTES
from flatload.memory.segment import Segment
from flatload.memory.usage import process_tree

STACK_BYTES = 64 * 1024
_DUMP = signal.SIGRTMIN + 10
_DUMP_SECONDS = 1.0
_WORKERS = os.path.dirname(__file__) + os.sep
_LOADER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MOST_LINES = 40


@dataclass(frozen=True)
class StuckWorker:
    doing: int
    position: int
    stack: str


def dump_on_request(status: Segment) -> None:
    """In a worker: write the stacks after the status when asked. That works inside C code that holds the GIL too."""
    os.lseek(status.fd, STATUS_BYTES, os.SEEK_SET)
    faulthandler.register(_DUMP, status.detach())


def end(pid: int, status: memoryview) -> StuckWorker:
    """Kill a worker, with any program that it is waiting for."""
    doing, position = status[DOING], status[READER]
    with suppress(OSError):
        os.kill(pid, _DUMP)
        _wait_for_dump(status)
    for process in process_tree(pid):
        with suppress(OSError):
            os.kill(process, signal.SIGKILL)
    return StuckWorker(doing, position, _users_part(_dump(status)))


def _dump(status: memoryview) -> str:
    return status.tobytes()[STATUS_BYTES:].partition(b"\0")[0].decode(errors="replace")


def _wait_for_dump(status: memoryview) -> None:
    deadline, text = time.monotonic() + _DUMP_SECONDS, ""
    while time.monotonic() < deadline:
        time.sleep(0.02)
        if text == (text := _dump(status)) and text:
            return


def _users_part(dump: str) -> str:
    """Return the stack of the thread that reads samples, down to where flatload called the dataset."""
    for thread in dump.split("\n\n"):
        lines = thread.splitlines()[1:]
        if any(_WORKERS in line for line in lines):
            ours = (place for place, line in enumerate(lines) if _LOADER in line)
            return "\n".join(map(printable, lines[: min(next(ours) or len(lines), _MOST_LINES)]))
    return "\n".join(map(printable, dump.splitlines()[:_MOST_LINES]))
