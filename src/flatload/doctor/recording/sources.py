"""Keeping the text of the program's own files as they were run, so that a report can quote their lines."""

import contextlib
import os
import tokenize
from collections.abc import Iterable

from flatload.doctor.record import RunRecord
from flatload.doctor.stacks import Stack

_LARGEST_FILE = 400_000
_MOST_TEXT = 4_000_000


def add_files(record: RunRecord, files: Iterable[str]) -> None:
    room = _MOST_TEXT - sum(map(len, record.sources.values()))
    for file in files:
        with contextlib.suppress(OSError, SyntaxError, ValueError):
            is_new = file not in record.sources and os.path.isfile(file)
            if is_new and os.path.getsize(file) <= min(_LARGEST_FILE, room):
                with tokenize.open(file) as text:
                    record.sources[file] = text.read()
                room -= len(record.sources[file])


def add_frames(record: RunRecord, stacks: Iterable[Stack]) -> None:
    frames = {frame for stack in stacks for frame in stack}
    add_files(record, {frame.file for frame in frames if frame.origin == "program" and os.path.isabs(frame.file)})
