"""Diagnosing memory that workers allocate and keep."""

from collections.abc import Iterator

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.causes import native
from flatload.doctor.diagnosis.causes.training import cycles, is_mostly_unused, kept_views
from flatload.doctor.diagnosis.growth import is_within_budget, size_when_full
from flatload.doctor.diagnosis.holders import GrowingHolder, growers, name
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import HeapSnapshot, IteratorRecord, ProcessRecord
from flatload.doctor.report import Finding
from flatload.memory.sizes import format_size

# What a worker allocates as it starts, and for the samples in hand.
_USUAL_GROWTH = 16 * MIB


def findings(view: RecordView) -> Iterator[Finding]:
    for iterator, workers in view.worker_groups:
        if not is_within_budget(view, iterator, workers):
            yield from _group(view, iterator, workers)


def growth(view: RecordView, worker: ProcessRecord) -> int:
    sizes = [size for _, size in view.curve(worker)] + [snapshot.anonymous for snapshot in worker.snapshots]
    return max(max(sizes) - (sizes[0] if worker.base is None else worker.base), 0) if sizes else 0


def _shares(iterator: IteratorRecord | None, worker: ProcessRecord) -> list[tuple[GrowingHolder, float]]:
    """Return each holder that grew, with its share of the worker's growth up to the last snapshots."""
    snapshots = worker.snapshots
    if not snapshots or worker.base is None:
        return []
    if iterator and iterator.start_method == "fork" and iterator.holdings is not None:
        snapshots = [HeapSnapshot(iterator.time, worker.base, iterator.holdings), *snapshots]
    gained = max(max(snapshot.anonymous for snapshot in snapshots) - worker.base, 1)
    found = growers(snapshots, lambda holding: holding.total, lambda trend: trend.rise >= max(gained / 10, 4 * MIB))
    claimed = max(sum(grower.trend.rise for grower in found), gained)
    return [(grower, grower.trend.rise / claimed) for grower in found]


def _group(view: RecordView, iterator: IteratorRecord | None, workers: dict[int, ProcessRecord]) -> Iterator[Finding]:
    total = sum(growth(view, worker) for worker in workers.values())
    if not view.matters(total, growing=not view.is_renewed(iterator)):
        return
    key, lead = max(workers.items(), key=lambda item: growth(view, item[1]))
    growing, count = view.trend(lead).growing, len(workers)
    where = f"{count} workers" if count > 1 else "the worker"
    explained = 0.0

    for grower, share in _shares(iterator, lead):
        explained += share
        size = share * total
        full = size_when_full(view, grower.last, count)
        rising = growing and full is None
        if is_mostly_unused(grower.last):
            if view.matters(size, growing=rising):
                yield kept_views(view, grower.last, size, where, growing=rising)
        # A cache that has stopped growing, or soon will, is fine unless its copies are a large part of the footprint.
        elif view.matters(size if rising else (full or size) * (count - 1) / count / 1.5, growing=rising):
            evidence = f"It grew by about {format_size(size)} in {where}, each of which has its own."
            fix = fixes.either(
                fixes.worker_growth(view, grower.last, grower.first), fixes.recycle(view, count, iterator)
            )
            yield Finding("worker-growth", name(grower.last), int(size), fix, evidence, rising)

    if with_garbage := [(one.garbage.size, one.garbage.share, one) for one in workers.values() if one.garbage]:
        found, share, worker = max(with_garbage, key=lambda item: item[0])
        # Only one worker is searched thoroughly, and not until the end, so extrapolate from it.
        share = (1 - explained) * share if share >= 0.4 else min(found / max(growth(view, worker), 1), 1 - explained)
        explained += share
        if view.matters(share * total, growing=growing):
            yield cycles(worker, share * total, where, growing=growing)

    # Batches that aren't tensors wait inside the worker that made them.
    queued = iterator.depth * iterator.batch_bytes if iterator else 0
    left = sum(max(view.trend(worker).rise - queued, 0) for worker in workers.values()) * (1 - explained)
    if explained >= 0.15:  # Kept objects pin the freed memory around them, so don't report that separately.
        left -= sum(map(native.idle_gain, workers.values()))
    large = view.matters(left, growing=not view.is_renewed(iterator)) and left >= count * 8 * MIB
    if growing and large and explained < 0.4:
        yield from native.unexplained(view, key, lead, left, workers=count)
    elif explained < 0.4:
        # Native caches may fill in a worker's first moments, and then stay as large.
        held = total * (1 - explained) - count * (queued + _USUAL_GROWTH) - sum(map(native.idle_gain, workers.values()))
        if view.matters(held, growing=False):
            yield from filter(None, [native.reader_caches(view, lead, held, workers=count, growing=growing)])
