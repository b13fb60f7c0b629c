"""The report's warnings about limits that are near, and its notes on things that only look like leaks."""

import signal
from collections.abc import Iterable, Iterator

import humanize

from flatload.doctor.diagnosis import growth
from flatload.doctor.diagnosis.causes import slow, stalls
from flatload.doctor.diagnosis.causes.native import idle_gain
from flatload.doctor.diagnosis.trend import Trend, is_nearly_full, seconds_left, smoothed, trend
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.diagnosis.waits import WaitingProcess
from flatload.doctor.record import ProcessRecord, ResourceGauge, RunRecord
from flatload.memory.sizes import format_size

_LONGEST_SECONDS = 1e12  # A timedelta can't hold much more.
_SOON_SECONDS = 600


def duration(seconds: float) -> str:
    return humanize.naturaldelta(min(max(round(seconds), 1), _LONGEST_SECONDS))


def outlook(view: RecordView, gauge: ResourceGauge) -> str | None:
    """Return None unless something is running out, and then perhaps the words that say when it will."""
    if is_nearly_full(gauge):
        return ""
    left = seconds_left(gauge, view.start, view.end)
    if left is not None and left < _SOON_SECONDS and gauge.peak >= gauge.limit / 20:
        return f", and will run out in about {duration(left)}"
    return None


def warnings(view: RecordView) -> Iterator[str]:
    record = view.record
    if (when := outlook(view, record.shm)) is not None:
        yield (
            f"/dev/shm has reached {format_size(record.shm.peak)} of {format_size(record.shm.limit)}{when}. When it "
            "is full, torch's workers die with a bus error. Enlarge it (docker run --shm-size), or use "
            "flatload.DataLoader, which needs none."
        )
    of_each = (process.files for process in record.processes.values())
    files = max(of_each, key=lambda gauge: gauge.peak / max(gauge.limit, 1), default=ResourceGauge())
    if (when := outlook(view, files)) is not None:
        yield f"A process has reached {files.peak:,} of its {files.limit:,} open files (ulimit -n){when}."
    if not record.sharing_visible:
        yield (
            "This kernel can't show which pages are shared (gVisor can't), so the footprint counts them once for each "
            "process, and copy-on-write can't be seen. Run the doctor on an ordinary Linux kernel to check for it."
        )
    if not growth.has_room_for_caches(view):
        limits = format_size(max(process.cache_limit for process in view.trainers.values()))
        yield (
            f"flatload's caches may grow to {limits}, but only {format_size(record.available)} is free. Lower "
            'max_bytes, or leave it at "auto".'
        )
    if record.stack_error and (stalls.is_unresolved(record) or (not record.profile.sampled and _waits_mostly(view))):
        yield f"Python's stacks couldn't be read, so a stall or a slow line can't be placed. {record.stack_error}."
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
    if record.ending == "running":
        return "The job is still running, and the doctor goes on watching."
    if record.ending == "stopped":
        return f"The doctor stopped the script after {duration(record.seconds)}, as asked."
    if record.ending == "interrupted":
        return f"The run was interrupted after {duration(record.seconds)}."
    if record.ending == "gone" and not record.status:
        return f"The process ended after {duration(record.seconds)} of watching."
    if record.status and record.status < 0:
        return f"The script was killed by signal {-record.status} ({signal.strsignal(-record.status)})."
    if record.status and record.error:
        return f"The script raised {record.error} and exited with status {record.status}. Its traceback is above."
    if record.error and record.status is None:
        return f"It raised {record.error}."
    return f"The script failed, with exit status {record.status}." if record.status else None


def open_pause(view: RecordView) -> str | None:
    """Describe the pause that the record ends in, if it is longer than any that the job has come out of."""
    record, pause = view.record, view.record.pause
    if pause is None or not stalls.is_unresolved(record) or (not record.probed and record.ending == "gone"):
        return None
    trainers = (WaitingProcess(record, key, state) for key, state in pause.states.items())
    where = next((f" {one.title.capitalize()} was {one.activity} in {one.place}." for one in trainers if one.stack), "")
    missing = "No batch came" if record.probed else "The job did next to nothing"
    return f"{missing} in the last {duration(record.seconds - pause.began)}, which may be a stall.{where}"


def _waits_mostly(view: RecordView) -> bool:
    return any(process.waited > process.looped * slow.MOSTLY for process in view.trainers.values())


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
    if view.record.stack_error and not view.record.probed and not stalls.is_unresolved(view.record):
        yield f"The time spent waiting for data is unknown, as stacks couldn't be read: {view.record.stack_error}."
    for part in growth.bounded(view):
        yield part.note
