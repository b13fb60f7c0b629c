"""Noticing that batches have stopped coming, and recording what every process is doing meanwhile."""

import dataclasses
from collections.abc import Mapping

from flatload.doctor.record import Pause, ProcessState, RunRecord, ThreadState
from flatload.doctor.recording import py_spy, sources, threads
from flatload.doctor.stacks import Stack, is_asking

_BASELINE_SECONDS = 1.0
_LEAST_SECONDS, _MOST_SECONDS = 2.5, 20.0
_MOST_SECONDS_BETWEEN_CAPTURES = 30.0
# Reading one process's stacks takes about 25 ms, and all of that should take about 3% of the pause.
_SECONDS_PER_PROCESS = 0.8
_MOST_PROCESSES = 64
_MOST_THREADS = 16
# Without the probe, a trainer that runs for longer between two looks counts as having had a batch. Waking up to see
# whether its workers are alive takes less, but that grows with their number.
_STEP_NANOSECONDS, _NANOSECONDS_PER_PROCESS = 500_000, 50_000


class PauseWatcher:
    def __init__(self, record: RunRecord, counters: Mapping[int, int]) -> None:
        """`counters` has, by key, the address at which each trainer counts its batches."""
        self._record, self._counters = record, counters
        self._progress: dict[int, int] = {}
        self._since = 0.0
        self._longest_gap = 0.0
        self._due = 0.0
        self._times: dict[int, tuple[float, float, int]] = {}

    def look(self, now: float, alive: Mapping[int, int], *, last: bool = False) -> bool:
        """Update the record, given the live processes' pids by key. Return whether it has new stacks."""
        record = self._record
        if self._has_progressed(alive):
            self._end_pause(now)
            return False
        quiet = now - self._since
        if quiet < _BASELINE_SECONDS:
            return False
        if not self._times:
            self._times = {key: _times_of(pid, now) for key, pid in alive.items()}
            self._due = self._since + min(max(_LEAST_SECONDS, 3 * self._longest_gap), _MOST_SECONDS)
        if now < self._due and not (last and quiet >= _LEAST_SECONDS):
            return False
        usual = max((trainer.longest_wait for trainer in record.with_role("trainer")), default=0.0)
        chosen = sorted(alive, key=lambda key: ("trainer", "worker", "other").index(record.processes[key].role))
        states = {key: self._state(key, alive, now) for key in chosen[:_MOST_PROCESSES]}
        sources.add_frames(record, (thread.stack for state in states.values() for thread in state.threads))
        if record.pause and self._is_waiting(record.pause.states) and not self._is_waiting(states):
            self._keep(record.pause)  # The loader has given up, as it does after a timeout.
        record.pause = Pause(self._since, quiet, usual, states)
        self._due = now + min(max(quiet * 0.6, len(states) * _SECONDS_PER_PROCESS), _MOST_SECONDS_BETWEEN_CAPTURES)
        return True

    def _has_progressed(self, alive: Mapping[int, int]) -> bool:
        trainers = {key: pid for key, pid in alive.items() if self._record.processes[key].role == "trainer"}
        before = self._progress
        if self._record.probed:
            self._progress = {key: self._record.processes[key].batches for key in trainers}
        else:
            self._progress = {key: threads.main_thread_nanoseconds(pid) for key, pid in trainers.items()}
        if self._record.probed and self._times and trainers.keys() <= before.keys():
            # A trainer that gives up sends one last count, of batches that came before the pause.
            latest = (self._record.processes[key] for key in trainers)
            after = self._since + _BASELINE_SECONDS / 2
            return not trainers or any((one.began or 0) + one.looped > after for one in latest)
        least = 1 if self._record.probed else _STEP_NANOSECONDS + _NANOSECONDS_PER_PROCESS * len(alive)
        return not trainers or any(key not in before or n - before[key] >= least for key, n in self._progress.items())

    def _end_pause(self, now: float) -> None:
        record = self._record
        if self._progress:
            self._longest_gap = max(self._longest_gap, now - self._since) if self._since else 0.0
            if record.pause and self._is_waiting(record.pause.states, between_epochs=False):
                self._keep(dataclasses.replace(record.pause, over=True))
            record.pause = None
        self._since, self._times = now if self._progress else 0.0, {}

    def _is_waiting(self, states: Mapping[int, ProcessState], *, between_epochs: bool = True) -> bool:
        trainers = (state for key, state in states.items() if self._record.processes[key].role == "trainer")
        return any(is_asking(one.threads[0].stack) and (between_epochs or not one.between_epochs) for one in trainers)

    def _keep(self, pause: Pause) -> None:
        earlier = self._record.earlier_pause
        if earlier is None or pause.seconds > earlier.seconds or not pause.over:
            self._record.earlier_pause = pause

    def _state(self, key: int, alive: Mapping[int, int], now: float) -> ProcessState:
        process, pid = self._record.processes[key], alive[key]
        stacks: dict[int, tuple[str, Stack]] = {pid: ("MainThread", ())}
        try:
            stacks |= py_spy.dump(pid)
        except py_spy.StackError as error:
            if process.role == "trainer":  # Other processes needn't be Python's, and a worker may just have ended.
                self._record.stack_error = str(error)
        states = tuple(
            ThreadState(name, stack, *threads.wait_of(pid, thread, alive.values()))
            for thread, (name, stack) in list(stacks.items())[:_MOST_THREADS]
        )
        then, cpu, ran = self._times.get(key) or (process.born, 0.0, 0)
        self._times[key] = _, cpu_now, ran_now = _times_of(pid, now)
        counts = threads.batch_counts(pid, self._counters[key]) if key in self._counters else None
        batches, at_change = counts or (process.batches, 0)
        busy, is_between = (cpu_now - cpu) / max(now - then, 0.1), self._record.probed and batches == at_change
        return ProcessState(states, busy, moved=ran_now != ran, batches=batches, between_epochs=is_between)


def _times_of(pid: int, now: float) -> tuple[float, float, int]:
    return now, threads.cpu_seconds(pid), threads.main_thread_nanoseconds(pid)
