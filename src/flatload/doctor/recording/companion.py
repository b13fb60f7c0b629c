"""The recorder for `watch()`, as a program: it watches its parent, until told to stop on its standard input.

It writes its socket's address on a line, and then the pickled record. If the parent dies, stalls or is about to
run out of memory, it prints the report.
"""

import contextlib
import functools
import os
import pickle
import select
import sys

from flatload.doctor.early import EarlyNews
from flatload.doctor.record import RunRecord
from flatload.doctor.recording.note_socket import NoteSocket
from flatload.doctor.recording.recorder import Recorder


def _show(record: RunRecord) -> None:
    from flatload.doctor.diagnosis import diagnose
    from flatload.doctor.rendering.terminal import show

    with contextlib.suppress(OSError):
        show(diagnose(record), sys.stderr)


def _show_early(news: EarlyNews, record: RunRecord) -> None:
    if news.is_urgent(record):
        _show(record)


def main(parent: int) -> None:
    record = RunRecord("the watched block")
    with contextlib.closing(NoteSocket()) as note_socket:
        recorder = Recorder(record, note_socket, functools.partial(_show_early, EarlyNews()))
        print(note_socket.address, flush=True)
        # Forked workers inherit the pipe, so it may stay open after the parent has died.
        recorder.follow(parent, lambda: os.getppid() != parent or bool(select.select([0], [], [], 0)[0]))
        if os.getppid() == parent and os.read(0, 1):
            recorder.take_last_reading()
            record.ending = "exited"
            pickle.dump(record, sys.stdout.buffer)
            return
    record.ending = "out-of-memory" if recorder.ran_out() else "gone"
    _show(record)


if __name__ == "__main__":
    main(int(sys.argv[1]))
