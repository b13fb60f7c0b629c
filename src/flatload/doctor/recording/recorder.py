"""Watching a process tree: a cheap check of each process several times a second, and a full reading less often."""

import dataclasses
import itertools
import math
import os
import time
from collections.abc import Callable

from flatload.doctor.record import MemorySample, ProcessRecord, ProcessUsage, ResourceGauge, RunRecord
from flatload.doctor.recording import bounds, kernel
from flatload.doctor.recording.alarm import MemoryAlarm
from flatload.doctor.recording.note_socket import NoteSocket
from flatload.doctor.recording.notes import NoteReader
from flatload.doctor.recording.pauses import PauseWatcher
from flatload.doctor.recording.profiles import WorkerProfiler
from flatload.memory import pages
from flatload.memory.limits import headroom
from flatload.memory.usage import anonymous_bytes, process_tree, shared_segments, shows_sharing, stat_fields

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_BETWEEN_READINGS = 0.4
# The share of one core for each kind of work. A reading costs about 7 ms for each resident GiB of each process.
_LOOK_SHARE, _COPIES_SHARE, _READING_SHARE = 0.015, 0.005, 0.04
_SECONDS_BETWEEN_EARLY_READINGS = 1.0
_MOST_SECONDS_BETWEEN_READINGS = 2.0
_LOOKS_PER_PRUNING = 50
# A script takes a few seconds to notice that a worker was killed, and to exit.
_SECONDS_TO_DIE = 20

_MANY_FILES = 64

OnRecord = Callable[[RunRecord], None]
"""Is given the record so far."""


class Recorder:
    def __init__(
        self,
        record: RunRecord,
        note_socket: NoteSocket | None,
        on_alarm: OnRecord | None = None,
        on_reading: OnRecord | None = None,
    ) -> None:
        """`on_alarm` is called when memory is about to run out, and whenever there are new stacks of a pause."""
        self.record = record
        self._on_alarm, self._on_reading, self._alarm = on_alarm, on_reading, MemoryAlarm()
        self._note_socket = note_socket
        self._origin = time.monotonic()
        self._notes = NoteReader(record, self._origin, self._find)
        self._pauses, self._profiler = PauseWatcher(record, self._notes.counters), WorkerProfiler(record)
        self._keys = itertools.count()
        self._alive: dict[int, tuple[int, kernel.ProcessIdentity]] = {}
        self._just_ended: dict[int, int] = {}
        self._torn = False
        self._kills, self._killed_at = kernel.oom_kills(), -math.inf
        self._last_reading = self._reading_due = 0.0

    def now(self) -> float:
        return time.monotonic() - self._origin

    def ran_out(self) -> bool:
        """Whether there was a recent out-of-memory kill. The kernel counts those only for the whole machine."""
        if (kills := kernel.oom_kills()) > self._kills:
            self._kills, self._killed_at = kills, self.now()
        return self.now() - self._killed_at < _SECONDS_TO_DIE

    def survivors(self) -> list[int]:
        """The pids of the watched processes that are still running, even if their parent isn't."""
        return [pid for pid, (_, known) in self._alive.items() if kernel.is_running(pid, known)]

    def follow(self, pid: int, done: Callable[[], bool]) -> None:
        self.record.root = pid
        self.record.sharing_visible = shows_sharing()
        look_due = copies_due = 0.0
        looks = itertools.count(1)
        while not done():
            if self.now() >= look_due:
                look_due = self._paced(self._look, _SECONDS_BETWEEN_LOOKS, _LOOK_SHARE)
                if self.now() >= copies_due:
                    copies_due = self._paced(self._read_copies, _SECONDS_BETWEEN_READINGS, _COPIES_SHARE)
                self._consider_reading()
                self._consider_alarm()
                self._profiler.look(self.now(), self._pids())
                if self._pauses.look(self.now(), self._pids()) and self._on_alarm:
                    self._on_alarm(self._so_far())
                if not next(looks) % _LOOKS_PER_PRUNING:
                    bounds.prune(self.record, {key for key, _ in self._alive.values()})
                    self._notes.prune()
            self._receive(min(look_due - self.now(), 0.05))
        self._receive(0)
        self.record.seconds = self.now()
        self._profiler.finish(self.now())

    def _pids(self) -> dict[int, int]:
        return {key: pid for pid, (key, _) in self._alive.items()}

    def _so_far(self) -> RunRecord:
        return dataclasses.replace(self.record, seconds=self.now())

    def take_last_reading(self) -> None:
        """Measure once more at the end of a recording, while the watched process is still running."""
        self._torn = True
        self._look()
        self._read_copies()
        self._read()
        self._pauses.look(self.now(), self._pids(), last=True)

    def _consider_alarm(self) -> None:
        record = self.record
        if self._on_alarm and record.with_role("trainer") and self._alarm.rings(self.now(), headroom(self.record.root)):
            self._torn = True
            self._read_copies()
            self._read()
            self._on_alarm(dataclasses.replace(self._so_far(), ending="nearly-full"))

    def _consider_reading(self) -> None:
        """Take a full reading if one is due. One is always due just after the first batch, whatever it costs."""
        began = [process.began for process in self.record.with_role("trainer") if process.began is not None]
        first = bool(began) and self._last_reading < min(began) <= self.now() - _SECONDS_BETWEEN_READINGS
        if first or self.now() >= self._reading_due:
            self._last_reading = self.now()
            # A reading also delays the process's own allocations, so take fewer as the run goes on.
            least = _SECONDS_BETWEEN_EARLY_READINGS
            if began:
                least = max(_SECONDS_BETWEEN_READINGS, (self.now() - min(began)) / 5)
                least = min(least, _MOST_SECONDS_BETWEEN_READINGS)
            self._reading_due = self._paced(self._read, least, _READING_SHARE)
            if self._on_reading:
                self._on_reading(self._so_far())

    def _paced(self, work: Callable[[], None], least: float, share: float) -> float:
        """Do the work, and return when it is next due, given a least interval and a share of the CPU."""
        started = time.thread_time()
        work()
        return self.now() + max(least, (time.thread_time() - started) / share)

    def _receive(self, seconds: float) -> None:
        if self._note_socket is None:
            time.sleep(max(seconds, 0))
            return
        for pid, note in self._note_socket.notes(seconds):
            self._notes.receive(pid, note)

    def _find(self, pid: int) -> int | None:
        if pid in self._alive:
            return self._alive[pid][0]
        if (identity := kernel.identify(pid)) is None:
            return self._just_ended.get(pid)
        parent = self._alive[identity.parent][0] if identity.parent in self._alive else None
        key, now = next(self._keys), self.now()
        self._alive[pid] = key, identity
        self.record.processes[key] = process = ProcessRecord(pid, parent, now, now, forked=identity.forked)
        if not self.record.probed:
            # Without the probe, a forked or spawned child counts as a worker, and its parent as a trainer.
            process.began = now
            if parent is None:
                process.role = "trainer"
            elif identity.forked or kernel.is_spawned(pid):
                process.role, self.record.processes[parent].role = "worker", "trainer"
        return key

    def _tree(self) -> list[int]:
        """List the watched pids, without the recorder and its profiler, which under `watch()` descend from the job."""
        pids = process_tree(self.record.root)
        if os.getpid() not in pids:
            return pids
        others = (pid for pid in pids if pid != os.getpid())
        return [pid for pid in others if pid in self._alive or stat_fields(pid)[1:2] != [str(os.getpid())]]

    def _look(self) -> None:
        record, now = self.record, self.now()
        self.ran_out()
        running = set(self.survivors())
        self._just_ended = {pid: key for pid, (key, _) in self._alive.items() if pid not in running}
        self._alive = {pid: known for pid, known in self._alive.items() if pid in running}
        for pid in self._tree():
            self._find(pid)
        for pid, (key, _) in self._alive.items():
            process = record.processes[key]
            if size := anonymous_bytes(pid):
                process.seen = max(now, process.born)
                bounds.add_point(process.curve, now, size)
            if process.iterator is None and process.role == "worker" and process.parent in record.processes:
                process.iterator = record.processes[process.parent].iterator  # A child of the fork server.
            count, limit = kernel.open_files(pid)
            if count:
                _note(process.files, now, count, limit)
            if count >= max(_MANY_FILES, 1.25 * sum(count for _, count in process.open_files)):
                process.open_files = kernel.open_files_by_kind(pid) or process.open_files
        _note(record.shm, now, *kernel.shm_space(self.record.root))

    def _read(self) -> None:
        record, now = self.record, self.now()
        pids = list(self._alive)
        usages: dict[int, ProcessUsage] = {}
        file_cache = summed_rss = 0
        with_caches = []
        for pid in pids:
            self._receive(0)  # The socket may hold only ten notes, and a reading can take seconds.
            key = self._alive[pid][0]
            usage, fields, maps = kernel.read_usage(pid, forked=record.processes[key].forked)
            if fields and maps:
                usages[key], process = usage, record.processes[key]
                with_caches += [pid] * (kernel.CACHE_FILE in maps)
                file_cache += fields.get("Pss_File", 0)
                summed_rss += fields.get("Rss", fields.get("VmRSS", 0))
                process.uses_cuda = "/libcuda.so" in maps
        shared = sum(shared_segments(pids).values())
        caches = min(kernel.cache_bytes(with_caches), shared)
        sample = MemorySample(now, usages, shared, file_cache, summed_rss, caches)
        # Drop a sample if a process ended during it, since the shares don't add up. But never drop two in a row.
        self._torn = not self._torn and len(usages) < len(pids)
        if usages and not self._torn:
            bounds.append(record.samples, sample, bounds.MOST_SAMPLES, lambda sample: sample.time)
            room = headroom(self.record.root)
            if kernel.identify(self.record.root):
                record.limit, record.available = room.limit, room.available

    def _read_copies(self) -> None:
        for key, _ in self._alive.values():
            self._read_copies_of(self.record.processes[key], self.now())

    def _read_copies_of(self, process: ProcessRecord, now: float) -> None:
        iterator = self.record.iterator_of(process)
        if process.iterator is None or iterator is None or iterator.start_method != "fork" or process.role != "worker":
            return
        # A worker whose parent has died is the last holder of everything that it inherited.
        if all(key != iterator.trainer for key, _ in self._alive.values()):
            return
        copied = 0.0
        for position, (exposed, addresses) in self._notes.addresses.get(process.iterator, {}).items():
            if not (flags := pages.page_flags(process.pid, addresses)):
                return
            size = sum(map(pages.are_copies, flags)) / len(flags) * exposed
            process.copied[position] = max(int(size), process.copied.get(position, 0))
            copied += process.copied[position]
        if copied or process.copying:
            bounds.add_point(process.copying, now, int(copied))


def _note(gauge: ResourceGauge, now: float, used: int, limit: int) -> None:
    if limit > 0:
        if used * max(gauge.limit, 1) >= gauge.peak * limit:
            gauge.limit, gauge.peak = limit, used
        bounds.add_point(gauge.curve, now, used)
