"""Sampling the workers' stacks, a few seconds at a time, while the training loop mostly waits for them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from flatload.doctor.record import RunRecord
from flatload.doctor.recording import kernel, py_spy, sources, threads
from flatload.doctor.recording.py_spy import SAMPLES_PER_SECOND, StackError, StackSampler
from flatload.doctor.stacks import Stack, inside_loader, is_fetching, is_in_loader

_WINDOW_SECONDS = 0.75
_LEAST_LOOPED_SECONDS = 1.75
_LEAST_WAITING = 0.5
_LEAST_WAIT_PER_BATCH = 0.004
_ROUND_SECONDS, _TIMING_SECONDS = 3, 2
# A round costs about 8% of one core, so each rest is longer than the last.
_FIRST_REST_SECONDS, _LONGEST_REST_SECONDS = 1.5, 300.0
_MOST_STACKS = 500
_MOST_ROUNDS_KEPT = 32
_INNER_FRAMES = 24
_SLOW_START_SECONDS, _MOST_START_STACKS = 0.15, 12
_SECONDS_BETWEEN_POOLS = 1.0


@dataclass
class _Round:
    key: int
    began: float
    cpu: dict[int, float]
    sampled: StackSampler
    running: StackSampler


class WorkerProfiler:
    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._round: _Round | None = None
        self._turns = itertools.count()
        self._due, self._rest = 0.0, _FIRST_REST_SECONDS
        self._before: dict[int, tuple[int, float, float]] = {}
        self._timing: tuple[int, StackSampler] | None = None
        self._timing_due = self._pools_due = _WINDOW_SECONDS
        self._ran: dict[int, int] = {}

    def look(self, now: float, alive: Mapping[int, int]) -> None:
        """Start or end a round, given the live processes' pids by key."""
        if self._round and self._round.sampled.is_done:
            self._finish_round(now)
        try:
            if not self._record.probed:
                self._time_a_trainer(now, alive)
            self._look_at_pools(now, alive)
            self._look_at_a_start(now, alive)
            trainer = self._waiting_trainer(alive)
            if trainer is not None and self._round is None and now >= self._due:
                makers = self._makers(trainer, alive)
                key = makers[next(self._turns) % len(makers)]
                samplers = [StackSampler(alive[key], _ROUND_SECONDS, only_running=only) for only in (False, True)]
                self._round = _Round(key, now, {pid: threads.cpu_seconds(pid) for pid in alive.values()}, *samplers)
        except StackError as error:
            self._record.stack_error = str(error)
            self._due = self._timing_due = now + _LONGEST_REST_SECONDS

    def finish(self, now: float) -> None:
        self._finish_round(now)
        if self._timing:
            with contextlib.suppress(StackError):
                self._timing[1].finish()

    def _look_at_pools(self, now: float, alive: Mapping[int, int]) -> None:
        processes = self._record.processes
        waiting = [key for key in alive if processes[key].waited > processes[key].looped / 4]
        if waiting and now >= self._pools_due:
            self._pools_due = now + max(_SECONDS_BETWEEN_POOLS, now / 10)
            self._record.cores = kernel.allowed_cores(alive[key] for key in alive if processes[key].role != "other")
            if processes[key := self._makers(waiting[0], alive)[0]].role == "worker":
                processes[key].pools = threads.native_pools(alive[key]) or processes[key].pools

    def _look_at_a_start(self, now: float, alive: Mapping[int, int]) -> None:
        """See what runs while a loader that has had an epoch already is slow to give the next one's first batch."""
        record = self._record
        (pid, _), epoch = next(reversed(record.epochs.items()), ((0, 0), None))
        if epoch is None or epoch.batches or now - epoch.time < _SLOW_START_SECONDS or record.stack_error:
            return
        stacks = record.profile.starting.setdefault(epoch.site, [])
        is_again = any(other.site == epoch.site and other.batches for other in record.epochs.values())
        if not is_again or len(stacks) >= _MOST_START_STACKS or pid not in alive.values():
            return
        # Until `iter()` has returned, the workers are known only as the newest processes.
        workers = epoch.pids or [alive[key] for key in alive if record.processes[key].born > epoch.time] or [pid]
        with contextlib.suppress(StackError, KeyError):  # A worker may not have started Python yet.
            if not is_in_loader(stack := py_spy.dump(pid)[pid][1]):
                epoch.batches = 1  # The program made the iterator ahead of time, and isn't waiting for it.
                return
            in_worker = not is_fetching(stack) and workers[0] != pid
            stacks.append((in_worker, _shortened(py_spy.dump(workers[0])[workers[0]][1] if in_worker else stack)))

    def _time_a_trainer(self, now: float, alive: Mapping[int, int]) -> None:
        """Without the probe, the time that a trainer waits for data is estimated from samples of its stack."""
        processes = self._record.processes
        if self._timing and self._timing[1].is_done:
            (key, sampler), self._timing = self._timing, None
            self._timing_due = now + min(now / 2, _LONGEST_REST_SECONDS)
            seen = _loading_thread(sampler.finish())
            if key in processes:
                processes[key].looped += seen.total() / SAMPLES_PER_SECOND
                processes[key].waited += sum(n for stack, n in seen.items() if is_in_loader(stack)) / SAMPLES_PER_SECOND
        elif self._timing is None and now >= self._timing_due:
            # A launcher counts as a trainer too, but it starts no worker.
            parents = [processes[key].parent for key in alive if processes[key].role == "worker"]
            chosen = [key for key in alive if key in parents] or list(alive)
            if chosen:
                self._ran = {key: threads.main_thread_nanoseconds(pid) for key, pid in alive.items()}
                self._timing = chosen[0], StackSampler(alive[chosen[0]], _TIMING_SECONDS, only_running=False)

    def _waiting_trainer(self, alive: Mapping[int, int]) -> int | None:
        """Return a trainer that has mostly waited for data since its last window of time, if there is one."""
        found = None
        for key in alive:
            process = self._record.processes[key]
            if process.looped >= _LEAST_LOOPED_SECONDS:
                batches, waited, looped = self._before.setdefault(key, (0, 0.0, 0.0))
                if process.looped - looped >= _WINDOW_SECONDS:
                    self._before[key] = process.batches, process.waited, process.looped
                    least = (process.looped - looped) * _LEAST_WAITING
                    least = max(least, (process.batches - batches) * _LEAST_WAIT_PER_BATCH)
                    found = key if process.waited - waited >= least else found
        self._before = {key: figures for key, figures in self._before.items() if key in alive}
        return found

    def _makers(self, trainer: int, alive: Mapping[int, int]) -> list[int]:
        """Return the workers that have fetched most lately for a trainer, or the trainer if it has none."""
        record = self._record
        groups: dict[int | None, list[int]] = {}
        for key in alive:
            process = record.processes[key]
            iterator = record.iterator_of(process)
            if process.role == "worker" and (iterator.trainer if iterator else process.parent) == trainer:
                groups.setdefault(process.iterator, []).append(key)
        keys = max(groups.values(), key=lambda keys: max(record.processes[k].fetched for k in keys), default=[trainer])
        if record.probed:
            return keys
        # From outside, a fork server or an old loader's worker looks like any other, except that it doesn't run.
        ran = {key: max(threads.main_thread_nanoseconds(alive[key]) - self._ran.get(key, 0), 0) for key in keys}
        return [key for key in keys if ran[key] >= max(ran.values()) / 4]

    def _finish_round(self, now: float) -> None:
        """End the current round, if there is one, and add its samples to the record."""
        if self._round is None:
            return
        done, self._round, profile = self._round, None, self._record.profile
        used = [max(threads.cpu_seconds(pid) - before, 0) for pid, before in done.cpu.items()]
        is_worker = (process := self._record.processes.get(done.key)) is not None and process.role == "worker"
        for sampler, counts in ((done.sampled, profile.sampled), (done.running, profile.running)):
            try:
                seen = _loading_thread(sampler.finish())
            except StackError as error:
                self._record.stack_error = str(error)
                continue
            for stack, count in seen.items():
                if is_fetching(stack):
                    inner = _shortened(stack)
                    if inner in counts or len(counts) < _MOST_STACKS:
                        counts[inner] = counts.get(inner, 0) + count
                elif counts is profile.sampled and is_worker:
                    profile.idle += count
        sources.add_frames(self._record, profile.sampled)
        if now - done.began >= _WINDOW_SECONDS:
            profile.cores_used = [*profile.cores_used[-_MOST_ROUNDS_KEPT:], sum(used) / (now - done.began)]
        self._due, self._rest = now + self._rest, min(self._rest * 3, _LONGEST_REST_SECONDS)


def _loading_thread(sampled: list[Counter[Stack]]) -> Counter[Stack]:
    return max(sampled, key=lambda seen: sum(n for stack, n in seen.items() if is_in_loader(stack)), default=Counter())


def _shortened(stack: Stack) -> Stack:
    """Keep the program's own frames and the one that they call, so that a library's insides don't multiply stacks."""
    inner = tuple(frame for frame in inside_loader(stack) if frame.origin != "doctor") or stack[:1]
    first = next((position for position, frame in enumerate(inner) if frame.origin == "program"), 0)
    return inner[max(first - 1, 0) :][:_INNER_FRAMES]
