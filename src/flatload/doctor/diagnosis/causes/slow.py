"""Diagnosing a training loop that waits for its data: at each epoch's start, or all along."""

import math
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.causes import stalls
from flatload.doctor.diagnosis.fixes import join, say
from flatload.doctor.diagnosis.program import source_line
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import Epoch, IteratorRecord, ProcessRecord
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
# By a part of its file's path: a library that starts threads, and how to keep it to one.
_THREAD_SETTINGS = {
    "openblas": ("OpenBLAS", "export OPENBLAS_NUM_THREADS=1"),
    r"lib[gi]?omp": ("OpenMP, as in torch and MKL", "export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1"),
    "cv2|opencv": ("OpenCV", "cv2.setNumThreads(0)"),
    "tokenizers": ("tokenizers", "export TOKENIZERS_PARALLELISM=false"),
    "polars": ("Polars", "export POLARS_MAX_THREADS=1"),
    "numexpr": ("NumExpr", "export NUMEXPR_NUM_THREADS=1"),
    "numba|libtbb": ("Numba or TBB", "export NUMBA_NUM_THREADS=1"),
    "blosc": ("Blosc", "export BLOSC_NTHREADS=1"),
    "onnxruntime": ("ONNX Runtime", "options.intra_op_num_threads = 1"),
    "libav|libsw": ("FFmpeg", "stream.thread_count = 1"),
}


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
    yield from _oversubscription(view)
    starts = list(_epoch_start(view))
    yield from starts
    # What is slow only at the start of each epoch would be named a second time.
    waited = max((trainer.waited for trainer in view.trainers.values()), default=0)
    if sum(finding.seconds for finding in starts) < waited * MOSTLY:
        yield from _slow_samples(view)


def _oversubscription(view: RecordView) -> Iterator[Finding]:
    record = view.record
    pools = [(share, count, file, w) for w in record.with_role("worker") for file, (count, share) in w.pools.items()]
    if not pools or not view.trainers:
        return
    share, count, file, worker = max(pools, key=lambda pool: pool[0])
    trainer, iterator = max(view.trainers.values(), key=lambda one: one.waited), record.iterator_of(worker)
    workers = (iterator.workers if iterator else _worker_count(view)) * len(view.trainers)
    is_crowded = workers > 1 and workers * (count + 1) > record.cores and share >= 0.2
    if is_crowded and trainer.waited > trainer.looped / 4 and (lost := round(_seconds_lost(view, trainer), 1)) >= 1:
        unknown = os.path.basename(file), "threadpoolctl.threadpool_limits(1)"
        library, setting = next((one for part, one in _THREAD_SETTINGS.items() if re.search(part, file)), unknown)
        evidence = (
            f"Each of {workers} workers runs {count + 1} threads for it, on {record.cores} cores in all. The extra "
            f"ones take {share:.0%} of its CPU time, and the loop waited for data for {lost} s."
        )
        where = "before starting the script" if setting.startswith("export") else "in each worker"
        fix = say(f"Keep it to one thread, since the workers already share the cores. Set this {where}:", setting)
        fix = join(fix, "Remove any torch.set_num_threads() that the workers run." * ("OpenMP" in library))
        yield Finding("oversubscription", f"the threads of {library} in each worker", 0, fix, evidence, seconds=lost)


def _lost_at_starts(epochs: list[Epoch]) -> float:
    """Every job waits for its very first batch, and any batch may take as long as a round of the workers does."""
    lost = 0.0
    for epoch in epochs[1:]:
        rounds = (epoch.batches - 1) // max(epoch.workers, 1)
        if rounds > 0 or epoch.batches == 1:
            lost += max(epoch.first_wait - epoch.later_seconds / max(rounds, 1), 0)
    return lost


def _epoch_start(view: RecordView) -> Iterator[Finding]:
    loaders: dict[tuple[int, str], list[Epoch]] = {}
    for (pid, _), epoch in view.record.epochs.items():
        loaders.setdefault((pid, epoch.site), []).append(epoch)
    (_, site), epochs = max(loaders.items(), key=lambda item: _lost_at_starts(item[1]), default=((0, ""), []))
    seconds, each = _lost_at_starts(epochs), _lost_at_starts(epochs) / max(len(epochs) - 1, 1)
    # Only a loader's first epochs are recorded, and forking takes a few hundredths of a second in any job.
    span = epochs[-1].time + epochs[-1].first_wait + epochs[-1].later_seconds - view.start if epochs else 0
    if span <= 0 or seconds < max(1.5, span * (0.15 if each >= 0.25 else 0.4)):
        return
    stacks = view.record.profile.starting.get(site, [])
    lines = _by_line(Counter(stack for _, stack in stacks)).most_common(1)
    frame = next((frame for frame, _ in lines if frame.origin in ("program", "library")), None)
    evidence = (
        f"Each epoch of the loader made at {site} waits {_milliseconds(each)} longer for its first batch than for "
        f"others. Over {len(epochs)} epochs, that was {min(seconds / span, 1):.0%} of the time."
    )
    fix = "Do that work once, in __init__ or beforehand, or make the epochs longer."
    in_workers = epochs[-1].workers and sum(in_worker for in_worker, _ in stacks) * 2 >= len(stacks)
    if in_workers and not epochs[-1].persistent:
        keep = "Make the loader once, and keep its workers. They will no longer see changes to the dataset. Give it:"
        fix = say(keep, "persistent_workers=True")
    if epochs[-1].iterable and any(frame.name.endswith("__iter__") for _, stack in stacks for frame in stack):
        fix = join(
            fix,
            "Even persistent workers run __iter__ in each epoch, so have it store what it sets up in an attribute, and "
            "reuse that. A shuffle buffer has to fill again anyway. For that, use a smaller one, or an endless stream "
            "from which each epoch takes a number of steps.",
        )
    culprit = f"{frame or 'starting the workers'}, in each epoch"
    yield Finding("epoch-start", culprit, 0, fix, evidence, guess=not frame, seconds=round(seconds, 1))


def _slow_samples(view: RecordView) -> Iterator[Finding]:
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
    common = [(frame, count) for frame, count in lines.most_common(_MOST_LINES) if count >= sampled / 20]
    details = [_line(view, frame, count, running[frame], sampled) for frame, count in common]
    if times:
        mean = timed / sum(one.count for one in times)
        evidence += f" A sample takes {_milliseconds(mean)} on average."
        slowest = {index: seconds for seconds, index in sorted(pair for one in times for pair in one.slowest)}
        worst = sorted(slowest.items(), key=lambda pair: -pair[1])[:_MOST_LINES]
        if worst and worst[0][1] >= max(mean * _OUTLIER, 0.2):
            evidence += " The slowest take far longer than the rest, so start with those."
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
    fix = _fix(iterator, wanted, computing, is_timed=timed >= trainer.waited / 4)
    evidence, lost = f"{evidence} {verdict}".strip(), round(_seconds_lost(view, trainer), 1)
    yield Finding("slow-samples", culprit, 0, fix, evidence, False, computing is None, lost, details=tuple(details))


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.1f} s"


def _busiest(view: RecordView, trainer: int) -> IteratorRecord | None:
    """Return the iterator whose workers spent longest on samples, or the trainer's latest."""
    workers = view.record.with_role("worker")
    timed = [(one.sample_times.seconds, view.record.iterator_of(one)) for one in workers if one.sample_times]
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


def _fix(iterator: IteratorRecord | None, wanted: int, computing: float | None, *, is_timed: bool) -> str:
    fix = "Do that line's work once, in __init__ or beforehand. For example, index a table instead of scanning it."
    if computing is not None and computing < 0.5:
        fix = "Move the data to a faster or local disk, or read several samples in each request."
    is_stream = iterator is not None and iterator.iterable
    if wanted:
        shards = ", each of which takes its own part of the stream" * is_stream
        fix = fixes.either(say(f"Give {fixes.loader_at(iterator)} more workers{shards}:", f"num_workers={wanted}"), fix)
    # If the samples weren't timed, the time goes into collating, or the dataset is unknown.
    cache = "Or, if a sample is the same in every epoch, cache it, so that only the first epoch is slow:"
    return join(fix, say(cache, "dataset = flatload.CachedDataset(dataset)") * (is_timed and not is_stream))
