"""Keeping the record to a fixed size, however long the run and however many workers come and go."""

from collections.abc import Callable, Container
from typing import TypeVar

from flatload.doctor.record import HeapSnapshot, RunRecord

T = TypeVar("T")

MOST_SAMPLES = 240
MOST_POINTS = 96
MOST_SNAPSHOTS = 24
_ENDED_IN_DETAIL = 64
_ITERATORS_IN_DETAIL = 16


def append(series: list[T], item: T, most: int, time: Callable[[T], float]) -> None:
    """Past `most` items, drop the one whose neighbours are closest, so that the rest still cover the whole run."""
    series.append(item)
    if len(series) > most:
        times = [time(item) for item in series]
        del series[min(range(1, len(series) - 1), key=lambda i: times[i + 1] - times[i - 1])]


def add_point(curve: list[tuple[float, int]], time: float, value: int) -> None:
    append(curve, (time, value), MOST_POINTS, lambda point: point[0])


def add_snapshot(snapshots: list[HeapSnapshot], snapshot: HeapSnapshot) -> None:
    append(snapshots, snapshot, MOST_SNAPSHOTS, lambda snapshot: snapshot.time)


def prune(record: RunRecord, alive: Container[int]) -> None:
    """Drop the details of ended processes, except for the latest and the longest-lived, which show the most."""
    processes = record.processes
    ended = [key for key in processes if key not in alive]
    longest = sorted(ended, key=lambda key: processes[key].seen - processes[key].born)
    detailed = {*ended[-_ENDED_IN_DETAIL // 2 :], *longest[-_ENDED_IN_DETAIL // 2 :]}
    sampled = {key for sample in record.samples for key in sample.usage}
    sampled |= {key for pause in (record.pause, record.earlier_pause) if pause for key in pause.states}
    for key in ended:
        if key not in sampled and key not in detailed:
            del processes[key]
        elif key not in detailed:
            process = processes[key]
            process.curve, process.snapshots, process.copying, process.copied = [], [], [], {}
            process.files.curve, process.open_files, process.sample_times = [], (), None
    latest = set(list(record.iterators)[-_ITERATORS_IN_DETAIL:])
    named = {process.iterator for process in processes.values()}
    needed = {process.iterator for process in processes.values() if process.curve}
    for key in set(record.iterators) - latest - needed:
        if key in named:
            record.iterators[key].holdings = None
        else:
            del record.iterators[key]
