"""The parts of a record that every diagnosis needs, and how large a finding must be."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from flatload.doctor.diagnosis.trend import Trend, smoothed, trend
from flatload.doctor.record import IteratorRecord, MemorySample, ProcessRecord, ProcessUsage, RunRecord

MIB = 1 << 20


class RecordView:
    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.peak = max((sample.footprint for sample in record.samples), default=0)
        # A healthy job's allocator and caches vary by a few tens of MiB, and a large job's by more.
        self.least_growth = max(32 * MIB, self.peak // 100)
        # Memory that isn't growing is reported only if it is large enough to justify a code change.
        self.least_waste = max(96 * MIB, self.peak // 10)
        self.trainers = {key: p for key, p in record.processes.items() if p.role == "trainer" and p.began is not None}
        self.start = min((process.began or 0.0 for process in self.trainers.values()), default=0.0)
        self.end = max(map(self._end_of, self.trainers.values()), default=record.seconds)

    @staticmethod
    def _end_of(trainer: ProcessRecord) -> float:
        """Return when training ended: at the last batch, or when the process was last seen if it never finished."""
        if trainer.finished is None or trainer.began is None:
            return trainer.seen
        return min(trainer.began + trainer.looped, trainer.finished)

    @cached_property
    def samples(self) -> list[MemorySample]:
        """The memory samples from the first batch to the end of training."""
        return [sample for sample in self.record.samples if self.start <= sample.time <= self.end]

    @property
    def baseline(self) -> int:
        """The footprint at the first batch."""
        return self.samples[0].footprint if self.samples else 0

    @cached_property
    def worker_groups(self) -> list[tuple[IteratorRecord | None, dict[int, ProcessRecord]]]:
        """Each group of workers that ran at the same time, by key, with its iterator if that is known."""
        groups: dict[tuple[int | None, ...], dict[int, ProcessRecord]] = defaultdict(dict)
        for key, process in self.record.processes.items():
            if process.role == "worker" and process.curve:
                groups[(None, process.parent) if process.iterator is None else (process.iterator,)][key] = process
        worker_groups = []
        for name, workers in groups.items():
            iterator = None if name[0] is None else self.record.iterators.get(name[0])
            # If workers were replaced, keep those that were alive halfway through the longest-lived one's life.
            longest = max(workers.values(), key=lambda worker: worker.seen - worker.born)
            moment = (longest.born + longest.seen) / 2
            if iterator is None or len(workers) > iterator.workers:
                workers = {key: worker for key, worker in workers.items() if worker.born <= moment <= worker.seen}
            worker_groups.append((iterator, workers))
        return worker_groups

    def is_renewed(self, iterator: IteratorRecord | None) -> bool:
        """Whether an iterator's workers keep being replaced, by new epochs or a budget, which bounds their growth."""
        if iterator is None:
            return False
        workers = self.workers_of_site(iterator).values()
        return sum(worker.seen < self.end - 0.5 for worker in workers) >= 2 * iterator.workers

    def workers_of_site(self, iterator: IteratorRecord) -> dict[int, ProcessRecord]:
        """Return, by key, the workers of all the iterators of loaders that were made where this one's was."""
        return self._workers_by_site[iterator.trainer, iterator.site]

    @cached_property
    def _workers_by_site(self) -> dict[tuple[int, str], dict[int, ProcessRecord]]:
        workers: dict[tuple[int, str], dict[int, ProcessRecord]] = defaultdict(dict)
        for key, process in self.record.processes.items():
            if process.role == "worker" and (iterator := self.record.iterator_of(process)):
                workers[iterator.trainer, iterator.site][key] = process
        return workers

    def curve(self, process: ProcessRecord) -> list[tuple[float, int]]:
        """Return a process's anonymous memory over time, while it was loading or training."""
        start = self.start if process.began is None else process.began
        end = min(process.finished or self.end, self.end)
        return [point for point in process.curve if start <= point[0] <= end]

    def trend(self, process: ProcessRecord) -> Trend:
        return trend(smoothed(self.curve(process)))

    def series(self, key: int, measure: Callable[[ProcessUsage], int]) -> list[tuple[float, int]]:
        return [(sample.time, measure(sample.usage[key])) for sample in self.samples if key in sample.usage]

    def matters(self, size: float, *, growing: bool) -> bool:
        return size >= (self.least_growth if growing else self.least_waste)
