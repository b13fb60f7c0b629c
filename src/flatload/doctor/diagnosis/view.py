"""The parts of a record that every diagnosis needs, and how large a finding must be."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property

from flatload.doctor.diagnosis.trend import Trend, smoothed, trend
from flatload.doctor.record import Pool, Process, Record, Sample, Usage

MIB = 1 << 20


class View:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.peak = max((sample.footprint for sample in record.samples), default=0)
        # A healthy job's allocator and caches wander by a few tens of MiB, and a large job's by more.
        self.least_growth = max(32 * MIB, self.peak // 100)
        # What is level has to be worth changing code for.
        self.least_waste = max(96 * MIB, self.peak // 10)
        self.trainers = {key: p for key, p in record.processes.items() if p.role == "trainer" and p.began is not None}
        self.start = min((process.began or 0.0 for process in self.trainers.values()), default=0.0)
        self.end = max(map(self._end_of, self.trainers.values()), default=record.seconds)

    @staticmethod
    def _end_of(trainer: Process) -> float:
        """What follows the last batch counts only in a process that didn't live to finish."""
        if trainer.finished is None or trainer.began is None:
            return trainer.seen
        return min(trainer.began + trainer.looped, trainer.finished)

    @cached_property
    def samples(self) -> list[Sample]:
        """Those from the first batch to the end of training."""
        return [sample for sample in self.record.samples if self.start <= sample.time <= self.end]

    @cached_property
    def crews(self) -> list[tuple[Pool | None, dict[int, Process]]]:
        """Workers that ran side by side, by key, with their pool if it is known."""
        groups: dict[tuple[int | None, ...], dict[int, Process]] = defaultdict(dict)
        for key, process in self.record.processes.items():
            if process.role == "worker" and process.curve:
                groups[(None, process.parent) if process.pool is None else (process.pool,)][key] = process
        crews = []
        for name, workers in groups.items():
            pool = None if name[0] is None else self.record.pools.get(name[0])
            # Of workers that replaced one another, those at the middle of the longest life.
            longest = max(workers.values(), key=lambda worker: worker.seen - worker.born)
            moment = (longest.born + longest.seen) / 2
            if pool is None or len(workers) > pool.workers:
                workers = {key: worker for key, worker in workers.items() if worker.born <= moment <= worker.seen}
            crews.append((pool, workers))
        return crews

    def is_renewed(self, pool: Pool | None) -> bool:
        """Whether its workers keep being replaced, epoch after epoch or by a budget, which bounds what they gain."""
        if pool is None:
            return False
        workers = self._workers_by_site[pool.trainer, pool.site]
        return sum(worker.seen < self.end - 0.5 for worker in workers) >= 2 * pool.workers

    @cached_property
    def _workers_by_site(self) -> dict[tuple[int, str], list[Process]]:
        workers = defaultdict(list)
        for process in self.record.with_role("worker"):
            if pool := self.record.pool_of(process):
                workers[pool.trainer, pool.site].append(process)
        return workers

    def curve(self, process: Process) -> list[tuple[float, int]]:
        """Its anonymous memory while it was at work."""
        start = self.start if process.began is None else process.began
        end = min(process.finished or self.end, self.end)
        return [point for point in process.curve if start <= point[0] <= end]

    def trend(self, process: Process) -> Trend:
        return trend(smoothed(self.curve(process)))

    def series(self, key: int, measure: Callable[[Usage], int]) -> list[tuple[float, int]]:
        return [(sample.time, measure(sample.usage[key])) for sample in self.samples if key in sample.usage]

    def matters(self, size: float, *, growing: bool) -> bool:
        return size >= (self.least_growth if growing else self.least_waste)
