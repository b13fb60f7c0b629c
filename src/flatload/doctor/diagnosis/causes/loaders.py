"""Diagnosing what loaders themselves hold: queued batches, lists of indices, and unused workers."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.causes.workers import growth
from flatload.doctor.diagnosis.fixes import join, say
from flatload.doctor.diagnosis.holders import growers, name
from flatload.doctor.diagnosis.trend import trend
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import IteratorRecord, ProcessRecord, ProcessUsage
from flatload.doctor.report import Finding
from flatload.memory.sizes import format_size

_LEAST_PILE = 4
_NEEDED_BATCHES = 2


def findings(view: RecordView) -> Iterator[Finding]:
    for iterator in view.record.iterators.values():
        if view.matters(iterator.index_bytes, growing=False):
            culprit = f"{iterator.sampler}, with {iterator.indices:,} indices"
            evidence = f"The loader made at {iterator.site} keeps them as a list of Python ints through each epoch."
            sentence = "Shuffle without a list, in another order. Give the loader this in place of its own shuffle:"
            fix = say(sentence, "sampler=flatload.ShuffleSampler(dataset)")
            if iterator.engine == "torch" and iterator.sampler in ("RandomSampler", "DistributedSampler"):
                fix = fixes.either(fixes.use_flatload(view, "which keeps the same order in 4 bytes a row"), fix)
            yield Finding("sampler", culprit, iterator.index_bytes, fix, evidence)
    for known, workers in view.worker_groups:
        if known and not known.budget:
            yield from _prefetch(view, known, workers)
    yield from _pileups(view)


def _prefetch(view: RecordView, iterator: IteratorRecord, workers: dict[int, ProcessRecord]) -> Iterator[Finding]:
    """Report queued batches as measured. The settings give only a maximum, which needs a slow consumer."""
    during = [sample for sample in view.samples if sample.usage.keys() & workers and iterator.trainer in sample.usage]
    if not during:
        return
    most = iterator.workers * iterator.depth * iterator.batch_bytes
    if iterator.engine == "torch":
        # The training process maps a batch only as it takes it from the queue.
        shared = [max(sample.shared - sample.caches - _mapped_by_trainers(view, sample.usage), 0) for sample in during]
    else:
        held = sum(holder.total for holder in iterator.holdings or ())
        shared = [max(sample.shared - sample.caches - held, 0) for sample in during]
    seen = sorted(shared)[len(shared) * 3 // 4]
    if iterator.pinned:
        waiting = view.trainers.get(iterator.trainer)
        seen = max(seen, most if waiting and waiting.waited < waiting.looped / 20 else 0)
    elif seen < iterator.batch_bytes and not any(view.trend(worker).growing for worker in workers.values()):
        # Batches that aren't tensors wait inside the workers.
        seen = sum(max(growth(view, one) - _held(one) - 2 * iterator.batch_bytes, 0) for one in workers.values())
    size = min(most, seen)
    # Each worker needs a batch to work on, so only the rest is avoidable.
    needed = max(_NEEDED_BATCHES, size / most * iterator.workers if most else 0) * iterator.batch_bytes
    if view.matters(size - needed, growing=False):
        culprit = f"{iterator.workers} workers x {iterator.depth} batches x {format_size(iterator.batch_bytes)}"
        evidence = f"About {size / iterator.batch_bytes:.0f} batches were waiting in {fixes.loader_at(iterator)}."
        budget = fixes.rounded(iterator.batch_bytes * 3 + iterator.workers * 32 * MIB)
        fix = join(
            fixes.use_flatload(view, "which bounds the queue in bytes", memory_budget=budget),
            say("Or make the queue shorter, by giving the loader:", "prefetch_factor=1") * (iterator.depth > 1),
        )
        yield Finding("prefetch", culprit, size, fix, evidence)


def _held(worker: ProcessRecord) -> int:
    kept = sum(snapshot.total(lambda holder: holder.total) for snapshot in worker.snapshots[-1:])
    return kept + (worker.garbage.size if worker.garbage else 0)


def _mapped_by_trainers(view: RecordView, usage: dict[int, ProcessUsage]) -> int:
    return sum(usage[key].mapped for key in view.trainers if key in usage)


def _pileups(view: RecordView) -> Iterator[Finding]:
    groups: dict[tuple[int | None, str], dict[int, ProcessRecord]] = defaultdict(dict)
    for key, process in view.record.processes.items():
        if (iterator := view.record.iterator_of(process)) is not None:
            groups[iterator.trainer, iterator.site][key] = process
        elif process.role == "worker":
            groups[process.parent, ""][key] = process
    for (trainer, site), workers in groups.items():
        # Group workers by their iterator, or by their start time if the iterator is unknown.
        lives: dict[float, tuple[float, float]] = {}
        for worker in workers.values():
            group = worker.born if worker.iterator is None else worker.iterator
            born, seen = lives.get(group, (worker.born, worker.seen))
            lives[group] = min(born, worker.born), max(seen, worker.seen)
        moments = sorted(born for born, _ in lives.values())
        counts = [(moment, sum(born <= moment < seen for born, seen in lives.values())) for moment in moments]
        busiest, most = max(reversed(counts), key=lambda count: count[1])
        pile = trend([*counts, (max(view.end, moments[-1]), counts[-1][1])])
        if most < _LEAST_PILE or pile.rise < _LEAST_PILE - 1 or (pile.levelled and most < 2 * _LEAST_PILE):
            continue
        idle = [key for key, worker in workers.items() if worker.born < busiest < worker.seen]
        sizes = {key: s.usage[key].private for s in view.samples for key in idle if key in s.usage}
        size = int(statistics.mean(sizes.values()) * len(idle)) if sizes else 0
        if view.matters(size, growing=not pile.levelled):
            amount = f"{most} sets of workers ({len(idle)} older processes)"
            yield _pileup(view, trainer, site, size, amount, not pile.levelled)


def _pileup(view: RecordView, trainer: int | None, site: str, size: int, amount: str, growing: bool) -> Finding:
    evidence = f"{amount} were alive at once, and their number rose as the run went on."
    process = view.trainers.get(-1 if trainer is None else trainer)
    fix = (
        "Make the loader once and use it again, and keep no unfinished iterator over it. If each round needs a new "
        "loader, give it persistent_workers=False."
    )
    if not site or process is None:
        fix = join(fix, "" if view.record.probed else fixes.LOOK_INSIDE)
        culprit = f"the workers of process {process.pid}" if process else "workers"
        return Finding("worker-pileup", culprit, size, fix, evidence, growing)
    culprit = f"the loaders made at {site}"
    if holders := growers(process.snapshots, lambda holding: holding.loaders, lambda trend: trend.rise >= 3):
        culprit += f", kept by {name(max(holders, key=lambda holder: holder.trend.rise).last)}"
    return Finding("worker-pileup", culprit, size, fix, evidence, growing)
