"""The footprint's rate of growth, without the parts that are known to be bounded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flatload.doctor.diagnosis.holders import GrowingHolder, growers, name
from flatload.doctor.diagnosis.trend import Points, slope, value_at
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import IteratorRecord, MemoryHolder, ProcessRecord
from flatload.doctor.report import Finding
from flatload.memory.sizes import format_size

# Over a few seconds a healthy job's allocators gain a few MiB, which a shorter rise can't be told from.
_LEAST_LATE_RISE = 3 * MIB


@dataclass(frozen=True)
class BoundedGrowth:
    note: str
    curve: Points


def is_filling(holder: GrowingHolder) -> bool:
    """Whether the holder was allocated in full at the start, and only becomes resident as it is written to."""
    return holder.first is not None and holder.first.reserved - holder.last.reserved >= holder.trend.rise / 2


def size_when_full(view: RecordView, holder: MemoryHolder, copies: int = 1) -> float | None:
    """Return the size at which a bounded deque or cache will stop, if there is ample room for that."""
    if not holder.capacity or not holder.length:
        return None
    size = holder.total * holder.capacity / holder.length * copies
    return size if size <= min(view.record.available / 4, 2 * view.peak) else None


def is_within_budget(view: RecordView, iterator: IteratorRecord | None, workers: dict[int, ProcessRecord]) -> bool:
    """Whether a `memory_budget` bounds these workers. The loader measures between batches, so they overshoot."""
    if iterator is None or not iterator.budget:
        return False
    used = (sum(usage.private for key, usage in sample.usage.items() if key in workers) for sample in view.samples)
    return max(used, default=0) <= iterator.budget * 1.5


def has_room_for_caches(view: RecordView) -> bool:
    limits = max((process.cache_limit for process in view.trainers.values()), default=0)
    return limits - max((sample.caches for sample in view.samples), default=0) <= view.record.available


def bounded(view: RecordView) -> Iterator[BoundedGrowth]:
    caches = [(sample.time, sample.caches) for sample in view.samples]
    if (size := max((size for _, size in caches), default=0)) >= 4 * MIB and has_room_for_caches(view):
        yield BoundedGrowth(f"flatload's caches hold {format_size(size)}, and stop at their limits.", caches)
    for process in view.trainers.values():
        yield from _bounded_holders(view, process, view.curve(process), 1)
    sites = set()
    for iterator, workers in view.worker_groups:
        if iterator and is_within_budget(view, iterator, workers):
            if (iterator.trainer, iterator.site) not in sites:
                sites.add((iterator.trainer, iterator.site))
                keys = view.workers_of_site(iterator)
                curve = [(s.time, sum(u.private for key, u in s.usage.items() if key in keys)) for s in view.samples]
                budget = format_size(iterator.budget)
                yield BoundedGrowth(f"The workers made at {iterator.site} stay within their budget of {budget}.", curve)
        elif all(worker.seen >= view.end - 1 for worker in workers.values()):
            lead = max(workers.values(), key=lambda worker: len(worker.snapshots))
            yield from _bounded_holders(view, lead, view.curve(lead), len(workers))
            yield from _small_copies(view, iterator, list(workers.values()))


def _small_copies(
    view: RecordView, iterator: IteratorRecord | None, workers: list[ProcessRecord]
) -> Iterator[BoundedGrowth]:
    holdings = iterator.holdings if iterator and iterator.holdings else ()
    most = sum(holdings[position].size for w in workers for position, size in w.copied.items() if size and holdings)
    copied = sum(size for worker in workers for _, size in worker.copying[-1:])
    if copied >= MIB and not view.matters(most, growing=False):
        times = [sample.time for sample in view.samples]
        curve = [(time, sum(value_at(worker.copying, time) for worker in workers)) for time in times]
        yield BoundedGrowth(f"The workers copy the dataset, which is small: that ends at {format_size(most)}.", curve)


def _bounded_holders(view: RecordView, process: ProcessRecord, curve: Points, copies: int) -> Iterator[BoundedGrowth]:
    """Snapshots are too few for a curve, so a holder is taken to be a fixed share of its process's growth."""
    snapshots = process.snapshots
    for holder in growers(snapshots, lambda h: h.total, lambda t: t.rise * copies >= view.least_growth / 4):
        share = min(holder.trend.rise / max(snapshots[-1].anonymous - snapshots[0].anonymous, 1) * 1.2, 1)
        part = [(time, size * share * copies) for time, size in curve]
        if is_filling(holder):
            filled = f"{format_size(holder.trend.rise * copies)} of the rise is {name(holder.last)} being filled in."
            yield BoundedGrowth(f"{filled} It was allocated whole, so that will end.", part)
        elif holder.trend.growing and (full := size_when_full(view, holder.last, copies)):
            yield BoundedGrowth(f"{name(holder.last)} is filling, and will stop at about {format_size(full)}.", part)


def unbounded(view: RecordView) -> list[tuple[float, float]]:
    """Return the footprint over time, less what is bounded."""
    curves = [part.curve for part in bounded(view)]
    return [(s.time, s.footprint - sum(value_at(curve, s.time) for curve in curves)) for s in view.samples]


def rate(view: RecordView, findings: Sequence[Finding]) -> float | None:
    """Return the bytes gained each second, or None if there are too few readings to tell."""
    points = unbounded(view)
    if len(points) < 2 or not view.trainers:
        return None
    if not (growing := [finding.bytes for finding in findings if finding.growing and finding.cause != "open-files"]):
        return lasting_rate(points)
    # If memory is freed at the end of each epoch, the latest samples alone may show a fall, and even all of them.
    measured = max(slope(points[len(points) // 2 :] if len(points) >= 12 else points), slope(points))
    return measured if measured > 0 else sum(growing) / (view.end - view.start)


def must_end(view: RecordView, findings: Sequence[Finding]) -> bool:
    """Whether all that grows is copying, and there is room for the workers to copy all that they still can."""
    if {finding.cause for finding in findings if finding.growing} != {"copy-on-write"}:
        return False
    for iterator, workers in view.worker_groups:
        holdings = iterator.holdings if iterator and iterator.holdings else ()
        copied = [item for worker in workers.values() for item in worker.copied.items() if holdings]
        left = [holdings[position].size - size for position, size in copied if size]
        if sum(left or [worker.curve[0][1] for worker in workers.values()]) > view.record.available:
            return False
    return True


def lasting_rate(points: Points) -> float:
    """Return the bytes gained each second up to the end of the run, or 0 if its last three fifths show no climb."""
    if len(points) < 3:
        return 0.0
    start = points[0][0] + (points[-1][0] - points[0][0]) * 0.4
    late = [point for point in points if point[0] >= start]
    late = late if len(late) >= 3 else list(points[-3:])
    edges = [round(len(late) * third / 3) for third in range(4)]
    # Each part's lowest point leaves out batches and workers that come and go.
    lows = [min(late[edges[third] : edges[third + 1]], key=lambda point: point[1]) for third in range(3)]
    early, latest, whole = slope(lows[:2]), slope(lows[1:]), slope(lows)
    if lows[2][1] - lows[0][1] < _LEAST_LATE_RISE or min(early, latest) <= whole / 5:
        return 0.0
    return min(whole, max(slope(late), 0))
