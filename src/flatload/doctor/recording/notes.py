"""Entering the probes' notes in the record."""

import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flatload.doctor.record import (
    Epoch,
    HeapSnapshot,
    IteratorRecord,
    MemoryHolder,
    Reading,
    RunRecord,
    SampleTimes,
    UncollectedGarbage,
)
from flatload.doctor.recording import bounds, sources

_MOST_FAULTS = 5
_MOST_EPOCHS, _MOST_READINGS = 2000, 500

SampledAddresses = dict[int, tuple[int, list[int]]]
"""For some holders, by position: the bytes that reading could copy, and sampled addresses within them."""


class NoteReader:
    def __init__(self, record: RunRecord, origin: float, find: Callable[[int], int | None]) -> None:
        """`find` maps a pid to its key in the record, and `origin` is the monotonic time at which recording began."""
        self._record, self._origin, self._find = record, origin, find
        self._keys = itertools.count()
        self._iterators: dict[tuple[int, int], int] = {}
        self.addresses: dict[int, SampledAddresses] = {}
        self.counters: dict[int, int] = {}
        """By key, the address at which each trainer counts its batches."""

    def receive(self, pid: int, note: bytes) -> None:
        try:
            self._enter(pid, json.loads(note))
        except (ValueError, TypeError, KeyError, AttributeError):
            self._add_fault("a note couldn't be read. Is another version of flatload installed in the job?")

    def _add_fault(self, text: str) -> None:
        if text not in self._record.faults and len(self._record.faults) < _MOST_FAULTS:
            self._record.faults.append(text)

    def _enter(self, pid: int, note: dict[str, Any]) -> None:
        record, key = self._record, self._find(pid)
        if key is None:
            return
        process, subject, time = record.processes[key], note.pop("subject"), note.pop("time") - self._origin
        if subject == "starting":
            process.role, self.counters[key] = "trainer", int(note["counts"])
        elif subject == "sources":
            sources.add_files(record, note["files"])
        elif subject == "iterator":
            process.role = "trainer"
            self._add_iterator(key, time, note)
        elif subject == "epoch":
            if len(record.epochs) < _MOST_EPOCHS or (pid, note["number"]) in record.epochs:
                record.epochs[pid, note["number"]] = Epoch(time=time, **note)
        elif subject == "reading":
            if len(record.readings) < _MOST_READINGS or (pid, time) in record.readings:
                record.readings[pid, time] = Reading(time, **note)
        elif subject == "failure":
            process.failure = f"{process.failure}\n{note['text']}"[-4000:]
        elif subject == "batches":
            if (iterator := record.iterators.get(self._iterators.get((key, note.pop("number")), -1))) is not None:
                vars(iterator).update(note)
        elif subject == "progress":
            process.role = "trainer"
            process.began = time - note["looped"] if process.began is None else process.began
            vars(process).update(note)
        elif subject == "fetching":
            process.role, process.began, process.base = "worker", time, note["anonymous"]
            process.fetched = time
        elif subject == "samples":
            slowest = tuple((float(seconds), str(index)) for seconds, index in note.pop("slowest"))
            process.sample_times, process.fetched = SampleTimes(slowest=slowest, **note), time
        elif subject == "snapshot":
            holdings = tuple(MemoryHolder(**fields) for fields in note.pop("holdings"))
            bounds.add_snapshot(process.snapshots, HeapSnapshot(time, holdings=holdings, **note))
        elif subject == "unchanged" and process.snapshots:
            last = process.snapshots[-1]
            # Two entries, the first and the latest, are enough to show that nothing changed.
            if len(process.snapshots) > 1 and process.snapshots[-2].holdings is last.holdings:
                process.snapshots.pop()
            bounds.add_snapshot(process.snapshots, replace(last, time=time))
        elif subject == "garbage":
            if process.garbage is None or note["size"] > process.garbage.size:
                process.garbage = UncollectedGarbage(note["size"], tuple(note["types"]), note["share"])
        elif subject == "finished":
            process.finished = time
            if pid == record.root or process.role == "trainer":  # A script may expect another program to fail.
                record.error = record.error or note["error"]
        elif subject == "fault":
            self._add_fault(note["text"])

    def _add_iterator(self, trainer: int, time: float, note: dict[str, Any]) -> None:
        key = self._iterators[trainer, note.pop("number")] = next(self._keys)
        holdings = note.pop("holdings")
        self.addresses[key] = {
            position: (fields.pop("exposed"), fields.pop("addresses"))
            for position, fields in enumerate(holdings or ())
            if "addresses" in fields
        }
        for pid in note.pop("pids"):
            if (child := self._find(pid)) is not None:
                self._record.processes[child].iterator = key
        known = None if holdings is None else tuple(MemoryHolder(**fields) for fields in holdings)
        self._record.iterators[key] = IteratorRecord(time, trainer, holdings=known, **note)

    def prune(self) -> None:
        iterators = self._record.iterators
        for key in self.counters.keys() - self._record.processes.keys():
            del self.counters[key]
        self._iterators = {name: key for name, key in self._iterators.items() if key in iterators}
        self.addresses = {key: v for key, v in self.addresses.items() if key in iterators and iterators[key].holdings}
