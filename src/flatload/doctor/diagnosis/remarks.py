"""The report's warnings about limits that are near, and its notes on things that only look like leaks."""

import signal
from collections.abc import Iterable, Iterator

import humanize

from flatload.doctor.diagnosis.holders import growers, name
from flatload.doctor.diagnosis.native import idle_gain
from flatload.doctor.diagnosis.training import is_filling
from flatload.doctor.diagnosis.trend import Trend, slope, smoothed, trend
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import ProcessRecord, ResourceGauge, RunRecord
from flatload.memory.sizes import format_size

_LONGEST_SECONDS = 1e12  # A timedelta can't hold much more.
_NEARLY_FULL = 0.8
_SOON_SECONDS = 600


def duration(seconds: float) -> str:
    return humanize.naturaldelta(min(max(round(seconds), 1), _LONGEST_SECONDS))


def _outlook(view: RecordView, gauge: ResourceGauge) -> str | None:
    if not gauge.limit:
        return None
    if gauge.peak >= gauge.limit * _NEARLY_FULL:
        return ""
    curve = [point for point in gauge.curve if view.start <= point[0] <= view.end]
    rate = slope(curve)
    if rate > 0 and trend(smoothed(curve)).growing and (left := (gauge.limit - gauge.peak) / rate) < _SOON_SECONDS:
        return f", and will run out in about {duration(left)}" if gauge.peak >= gauge.limit / 20 else None
    return None


def warnings(view: RecordView) -> Iterator[str]:
    record = view.record
    if (outlook := _outlook(view, record.shm)) is not None:
        yield (
            f"/dev/shm has reached {format_size(record.shm.peak)} of {format_size(record.shm.limit)}{outlook}. When it "
            "is full, torch's workers die with a bus error. Enlarge it (docker run --shm-size), or use "
            "flatload.DataLoader, which needs none."
        )
    if (outlook := _outlook(view, record.files)) is not None:
        yield (
            f"A process has reached {record.files.peak:,} of its {record.files.limit:,} open files{outlook}. Each "
            "tensor kept from one of torch's workers holds one: keep a .clone() of it, or raise `ulimit -n`."
        )
    if not record.sharing_visible:
        yield (
            "This kernel can't show which pages are shared (gVisor can't), so the footprint counts them once for each "
            "process, and copy-on-write can't be seen. Run the doctor on an ordinary Linux kernel to check for it."
        )
    for fault in record.faults:
        yield f"An inspection of the program failed, so a culprit may be missing: {fault}"


def ending(record: RunRecord) -> str | None:
    if record.ending == "out-of-memory":
        return f"It ended after {duration(record.seconds)}, as the kernel killed a process for running out of memory."
    if record.ending == "nearly-full":
        return (
            f"Only {format_size(record.available)} of memory is free after {duration(record.seconds)}. This report "
            f"comes early, because running out may end the doctor too."
        )
    if record.ending == "stopped":
        return f"The doctor stopped the script after {duration(record.seconds)}, as asked."
    if record.ending == "interrupted":
        return f"The run was interrupted after {duration(record.seconds)}."
    if record.ending == "gone":
        return f"The process ended after {duration(record.seconds)} of watching."
    if record.status and record.status < 0:
        return f"The script was killed by signal {-record.status} ({signal.strsignal(-record.status)})."
    if record.status and record.error:
        return f"The script raised {record.error} and exited with status {record.status}. Its traceback is above."
    return f"The script failed, with exit status {record.status}." if record.status else None


def filling(view: RecordView) -> Iterator[tuple[str, float]]:
    for process in view.trainers.values():
        for holder in growers(process.snapshots, lambda h: h.total, lambda t: t.rise >= view.least_growth):
            if is_filling(holder):
                yield name(holder.last), holder.trend.rise


def freed(view: RecordView) -> float:
    """Return the rise in freed memory that the C allocator holds, in the trainers and the largest worker group."""

    def gain(processes: Iterable[ProcessRecord]) -> float:
        return sum(map(idle_gain, processes))

    return gain(view.trainers.values()) + max((gain(workers.values()) for _, workers in view.worker_groups), default=0)


def afterwards(view: RecordView) -> Trend:
    """Return the footprint's trend after the last batch."""
    later = [sample for sample in view.record.samples if sample.time > view.end]
    return trend([(sample.time, sample.footprint) for sample in [*view.samples[-1:], *later]])


def look_alikes(view: RecordView) -> Iterator[str]:
    if not view.samples:
        return
    fullest = max(view.samples, key=lambda sample: sample.summed_rss)
    if view.record.sharing_visible and fullest.summed_rss > 1.5 * (fullest.footprint + fullest.file_cache):
        yield (
            f"Summed RSS, as in top, reaches {format_size(fullest.summed_rss)}, but counts a shared page once for each "
            f"process. The real footprint then was {format_size(fullest.footprint)}."
        )
    cache = trend([(sample.time, sample.file_cache) for sample in view.samples])
    if cache.rise >= 2 * view.least_growth:
        yield f"Mapped files rose by {format_size(cache.rise)}. That is file cache, which the kernel drops as needed."
    footprint = trend(smoothed([(sample.time, sample.footprint) for sample in view.samples]))
    if footprint.levelled and footprint.rise >= view.least_growth:
        yield f"The footprint rose by {format_size(footprint.rise)} and then levelled off. A warm-up is not a leak."
    if (idle := freed(view)) >= 2 * view.least_growth:
        yield (
            f"The C allocator holds on to {format_size(idle)} that has been freed. That usually levels off. If it "
            "doesn't, set MALLOC_MMAP_THRESHOLD_=65536 in the environment."
        )
    if (later := afterwards(view).rise) >= view.least_waste:
        yield f"The footprint rose by {format_size(later)} after the last batch, where the doctor doesn't look inside."
    for culprit, size in filling(view):
        yield f"{format_size(size)} of the rise is {culprit} being filled in. It was allocated whole, so that will end."
