"""The summary that ends `flatload run`. A process of its own writes it, so that it comes even if the job is killed."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import humanize

from flatload._errors import printable
from flatload.doctor.recording.note_socket import NoteSocket
from flatload.memory import usage
from flatload.memory.sizes import format_size

_TIME_SHARE = 0.02
_SHORTEST_PAUSE = 0.2
_MOST_LOADERS = 12
_MOST_PARTS = 3


def start_monitor() -> str:
    """Start the process that watches this one, and return the address to which loaders report."""
    notes, script = NoteSocket(), os.getpid()
    # It forks twice, because the script mustn't find a child that it didn't start.
    if middle := os.fork():
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored.
            os.waitpid(middle, 0)
        notes.close()
        return notes.address
    try:
        if not os.fork():
            for number in (
                signal.SIGINT,
                signal.SIGTERM,
                signal.SIGQUIT,
                signal.SIGTTOU,
                signal.SIGUSR1,
                signal.SIGUSR2,
            ):
                signal.signal(number, signal.SIG_IGN)
            os.closerange(0, 2)
            print(*_lines(*_watch(notes, script)), sep="\n", file=sys.stderr, flush=True)
    finally:
        os._exit(0)


def _watch(notes: NoteSocket, script: int) -> tuple[dict[tuple[int, int], Any], int, bool]:
    """Return each loader's last note by process and number, the peak footprint, and whether Python exited in order."""
    loaders: dict[tuple[int, int], Any] = {}
    peak, due, started_at = 0, 0.0, usage.stat_fields(script)[19:20]
    while True:
        fields = usage.stat_fields(script)
        has_ended = not fields or fields[19:20] != started_at or fields[0] == "Z"
        if not has_ended and (now := time.monotonic()) >= due:
            cost, measured = time.thread_time(), usage.footprint(script)
            peak = max(peak, measured.total - measured.anonymous.get(os.getpid(), 0))
            due = now + max(_SHORTEST_PAUSE, (time.thread_time() - cost) / _TIME_SHARE)
        for pid, data in notes.notes(0 if has_ended else _SHORTEST_PAUSE / 2):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if (note := json.loads(data))["subject"] == "exit":
                    return loaders, peak, True
                loaders[pid, note["number"]] = note
        if has_ended:
            return loaders, peak, False


def _lines(loaders: dict[tuple[int, int], Any], peak: int, exited: bool) -> Iterator[str]:
    alike: dict[tuple[Any, ...], list[tuple[int, Any]]] = {}
    for (pid, _), note in loaders.items():
        alike.setdefault((note["name"], note["workers"], note["unserved"]), []).append((pid, note))
    ending = "" if exited else " The script ended abruptly: if that was for lack of memory, try flatload doctor."
    yield f"flatload: the peak footprint was {format_size(peak)}.{ending}"
    if not alike:
        yield "  No torch DataLoader was iterated."
    # Those that we didn't serve come first, so that they are never among those left out.
    groups = sorted(alike.items(), key=lambda group: (group[0][2] is None, not group[0][1]))
    for (name, workers, unserved), members in groups[:_MOST_LOADERS]:
        processes = len({pid for pid, _ in members})
        times = f", in {processes} processes" if processes > 1 else f", {len(members)} of them" * (len(members) > 1)
        sentences = [f"not served. {unserved}."] if unserved else _outcome([note for _, note in members], workers)
        yield printable(f"  {name} with {_count(workers, 'worker')}{times}: {' '.join(sentences)}")
    if len(groups) > _MOST_LOADERS:
        yield f"  And {_count(len(groups) - _MOST_LOADERS, 'other loader')}."


def _outcome(notes: list[Any], workers: int) -> Iterator[str]:
    yield "served."
    held = {path: (size, reason) for note in notes for path, size, reason in note["held"]}
    if shared := [f"{path} ({format_size(size)})" for path, (size, reason) in held.items() if not reason]:
        yield f"Shared {_listed(shared)}."
    if copied := [f"{path} ({format_size(size)})" for path, (size, reason) in held.items() if reason]:
        yield f"Couldn't share {_listed(copied)}: flatload.explain(loader) says why."
    if workers and not held:
        yield "Nothing needed sharing."
    grown, died, errors = (sum(note[name] for note in notes) for name in ("grown", "died", "errors"))
    if workers:
        causes = f": {grown} outgrew the budget, and {died} died or hung" if grown or died else ""
        yield f"{_count(grown + died, 'worker').capitalize()} replaced{causes}."
    if errors:
        yield f"{_count(errors, 'bad sample').capitalize()} skipped or replaced."


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"


def _listed(parts: Iterable[str]) -> str:
    parts = list(parts)
    rest = [f"{len(parts) - _MOST_PARTS} more"] if len(parts) > _MOST_PARTS else []
    return humanize.natural_list([*parts[:_MOST_PARTS], *rest])
