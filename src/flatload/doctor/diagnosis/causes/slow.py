"""Diagnosing a training loop that mostly waits for its samples."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping

from flatload.doctor.diagnosis.causes import stalls
from flatload.doctor.diagnosis.fixes import loading
from flatload.doctor.diagnosis.fixes.text import join, say, set_option
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.diagnosis.waits import source_line
from flatload.doctor.record import IteratorRecord, ProcessRecord
from flatload.doctor.report import Finding
from flatload.doctor.stacks import Stack, StackFrame, responsible

MOSTLY = 0.6
_LEAST_SECONDS = 2.0
_LEAST_WAIT_PER_BATCH = 0.004
_LEAST_SAMPLES = 10
_MOST_LINES = 5
_MOST_WORKERS = 32
# Indices are worth a look only if they take this many times as long as the mean.
_OUTLIER = 8


def starved(view: RecordView) -> int | None:
    """Return the key of a trainer that mostly waits while its batches are made, if there is one."""
    profile = view.record.profile
    # If the workers are mostly idle, the time goes into starting them or into receiving their batches.
    if view.record.probed and profile.idle > 3 * sum(profile.sampled.values()) and profile.idle >= _LEAST_SAMPLES:
        return None
    for key, trainer in sorted(view.trainers.items(), key=lambda item: -item[1].waited):
        least = max(_LEAST_SECONDS, trainer.batches * _LEAST_WAIT_PER_BATCH)
        if trainer.waited > trainer.looped * MOSTLY and _seconds_lost(view, trainer) >= least:
            return key
    return None


def _seconds_lost(view: RecordView, trainer: ProcessRecord) -> float:
    """Without the probe, the trainer was timed for only a part of the run."""
    return trainer.waited if view.record.probed else trainer.waited / trainer.looped * (view.end - view.start)


def findings(view: RecordView) -> Iterator[Finding]:
    # From outside, a wait that never ends can't be told from many short ones.
    if (key := starved(view)) is None or (not view.record.probed and any(stalls.findings(view.record))):
        return
    trainer, profile = view.trainers[key], view.record.profile
    sampled = sum(profile.sampled.values())
    iterator, share = _busiest(view, key), trainer.waited / trainer.looped
    times = [process.sample_times for process in view.record.processes.values() if process.sample_times]
    timed = sum(one.seconds for one in times)
    if sampled < _LEAST_SAMPLES and timed < trainer.waited / 4:
        return
    lines, running = _by_line(profile.sampled), _by_line(profile.running)
    computing = min(running.total() / sampled, 1) if sampled >= _LEAST_SAMPLES else None
    evidence = f"The training loop waited for data {share:.0%} of the time."
    details = [
        _line(view, frame, count, running[frame], sampled)
        for frame, count in lines.most_common(_MOST_LINES)
        if count >= sampled / 20
    ]
    outliers = False
    if times:
        mean = timed / sum(one.count for one in times)
        evidence += f" A sample takes {_milliseconds(mean)} on average."
        slowest = {index: seconds for seconds, index in sorted(pair for one in times for pair in one.slowest)}
        worst = sorted(slowest.items(), key=lambda pair: -pair[1])[:_MOST_LINES]
        outliers = bool(worst) and worst[0][1] >= max(mean * _OUTLIER, 0.2)
        listed = ", ".join(f"{index} ({_milliseconds(seconds)})" for index, seconds in worst)
        details += [f"The slowest indices of {times[0].dataset}: {listed}."] if worst else []
    if computing is not None:
        kind = f"{computing:.0%} computing and {1 - computing:.0%} waiting"
        evidence += f" Making batches is {kind}."
    wanted, verdict = _workers_wanted(view, trainer, iterator.workers if iterator else _worker_count(view), computing)
    culprit = f"{times[0].dataset}.__getitem__()" if times else "the dataset"
    if computing is not None:
        (frame, most), *others = lines.most_common(3)
        culprit = ", ".join([str(frame), *(str(other) for other, count in others if count >= most / 2)])
    fix = _fix(view, iterator, wanted, computing, outliers=outliers, is_timed=timed >= trainer.waited / 4)
    yield Finding(
        "slow-samples",
        culprit,
        0,
        fix,
        f"{evidence} {verdict}".strip(),
        guess=computing is None,
        seconds=round(_seconds_lost(view, trainer), 1),
        details=tuple(details),
    )


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def _busiest(view: RecordView, trainer: int) -> IteratorRecord | None:
    """Return the iterator whose workers spent longest on samples, or the trainer's latest."""
    timed = [
        (p.sample_times.seconds, view.record.iterator_of(p)) for p in view.record.with_role("worker") if p.sample_times
    ]
    own = [(seconds, iterator) for seconds, iterator in timed if iterator and iterator.trainer == trainer]
    latest = [iterator for iterator in view.record.iterators.values() if iterator.trainer == trainer][-1:]
    return max(own, key=lambda pair: pair[0])[1] if own else next(iter(latest), None)


def _worker_count(view: RecordView) -> int:
    return max((len(workers) for _, workers in view.worker_groups), default=0)


def _by_line(stacks: Mapping[Stack, int]) -> Counter[StackFrame]:
    lines: Counter[StackFrame] = Counter()
    for stack, count in stacks.items():
        if frame := responsible(stack):
            lines[StackFrame(frame.name, frame.file, frame.line)] += count
    return lines


def _line(view: RecordView, frame: StackFrame, count: int, running: int, total: int) -> str:
    # The two counts come from separate samples, so only a clear difference means anything.
    kind = "computing" if running >= count * 0.6 else "waiting" if running <= count * 0.3 else "computing and waiting"
    code = source_line(view.record, frame)
    return f"{count / total:.0%} {kind} in {frame}" + (f": {code}" if code else "")


def _workers_wanted(view: RecordView, trainer: ProcessRecord, workers: int, computing: float | None) -> tuple[int, str]:
    """Return a number of workers that would be faster, or 0, and a sentence that says why."""
    record = view.record
    if computing is None or not record.profile.cores_used:
        return 0, ""
    now, cores, ranks = max(workers, 1), record.cores, len(view.trainers)
    used = statistics.median(record.profile.cores_used)
    enough = math.ceil(now * trainer.looped / max(trainer.looped - trainer.waited, 1e-3))
    # A worker that is ready to run counts as computing, so this holds even if other jobs compete for the cores.
    affordable = now + int((cores - max(used, now * ranks * computing)) / ranks / max(computing, 0.01) + 0.25)
    wanted = min(enough, affordable, max(_MOST_WORKERS, now), 4 * now)
    if wanted <= workers or (not workers and cores < 2 and computing > 0.5):
        available = "its only core" if cores == 1 else f"its {cores} cores"
        return 0, f"More workers wouldn't help: the job already keeps {available} busy."
    if computing < 0.5:
        return wanted, "More workers would help, since they mostly wait, unless the storage is at its limit."
    return wanted, f"More workers would help: the job uses {used:.1f} of its {cores} cores."


def _fix(
    view: RecordView,
    iterator: IteratorRecord | None,
    wanted: int,
    computing: float | None,
    *,
    outliers: bool,
    is_timed: bool,
) -> str:
    if computing is not None and computing < 0.5:
        advice = "move the data to a faster or local disk, or read several samples in each request."
    else:
        advice = (
            "do that line's work once, in __init__ or beforehand. For example, index a table instead of scanning it."
        )
    advice += " Start with the slowest indices, which take far longer than the rest." * outliers
    parts = [say(advice[0].upper() + advice[1:])]
    if wanted:
        change = set_option(view.program, iterator, "num_workers", str(wanted))
        parts = [
            say("Use more workers." if change else f"Give the loader num_workers={wanted}."),
            change,
            say(f"Or {advice}"),
        ]
    if iterator and iterator.iterable:
        shards = "With more workers, see that each picks its own share of the stream, with get_worker_info()."
        return join(*parts, say(shards) if wanted else "")
    if not is_timed:  # The time goes into collating, or the dataset is unknown.
        return join(*parts)
    cache = "Or, if a sample is the same in every epoch, cache it, so that only the first epoch is slow"
    return join(*parts, loading.cache_dataset(view, iterator, cache))
