"""From a record to a report. Everything here is a pure function of plain data."""

import dataclasses
from collections.abc import Iterable

from flatload.doctor.diagnosis import copies, loaders, remarks, training, workers
from flatload.doctor.diagnosis.timeline import timeline
from flatload.doctor.diagnosis.trend import slope, smoothed, trend
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import RunRecord
from flatload.doctor.report import Finding, Report, Verdict
from flatload.memory.sizes import format_size

_LEAST_SECONDS = 2.0
_LEAST_BATCHES = 5


def diagnose(record: RunRecord) -> Report:
    view = RecordView(record)
    findings = _ranked(view) if view.trainers else ()
    verdict, summary = _judge(view, findings)
    rate = _rate(view, verdict)
    looped = sum(process.looped for process in view.trainers.values())
    return Report(
        verdict=verdict,
        summary=" ".join(filter(None, [summary, remarks.ending(record)])),
        findings=findings,
        warnings=tuple(remarks.warnings(view)),
        notes=tuple(remarks.look_alikes(view)) if view.trainers else (),
        target=record.target,
        seconds=round(record.seconds, 2),
        exit_status=record.status if record.status is None or record.status >= 0 else 128 - record.status,
        peak_bytes=view.peak,
        limit_bytes=record.limit,
        growth_bytes_per_minute=None if rate is None else int(rate * 60),
        seconds_to_limit=round(record.available / rate) if verdict == "growing" and rate and rate > 0 else None,
        waiting_share=round(sum(p.waited for p in view.trainers.values()) / looped, 3) if looped else None,
        timeline=timeline(record),
    )


def _ranked(view: RecordView) -> tuple[Finding, ...]:
    # A loader's workers repeat a finding in each epoch, so keep the largest. Trainers run together, so add theirs.
    in_turn = [*workers.findings(view), *copies.findings(view), *loaders.findings(view)]
    merged = _merge(in_turn, add=False) + _merge(training.findings(view), add=True)
    return tuple(sorted(merged, key=lambda finding: -finding.bytes))


def _merge(findings: Iterable[Finding], *, add: bool) -> list[Finding]:
    merged: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.bytes):
        several = finding.guess or finding.cause in ("copy-on-write", "pickled-dataset", "uncollected-cycles")
        key = finding.cause, finding.fix if several else finding.culprit
        if (first := merged.setdefault(key, finding)) is not finding and add:
            merged[key] = dataclasses.replace(first, bytes=first.bytes + finding.bytes)
    return list(merged.values())


def _footprints(view: RecordView) -> list[tuple[float, int]]:
    return [(sample.time, sample.footprint) for sample in view.samples]


def _rate(view: RecordView, verdict: Verdict) -> float | None:
    points = _footprints(view)
    if len(points) < 2 or not view.trainers:
        return None
    recent = slope(points[len(points) // 2 :] if len(points) >= 12 else points)
    # If memory is freed at the end of each epoch, the latest samples alone may show a fall.
    return max(recent, slope(points)) if verdict == "growing" else recent


def _judge(view: RecordView, findings: tuple[Finding, ...]) -> tuple[Verdict, str]:
    record = view.record
    if findings:
        top = findings[0]
        largest = f"The largest cause is {top.cause}, with {format_size(top.bytes)}: {top.culprit}."
        if any(finding.growing for finding in findings):
            return "growing", f"Memory is growing. {largest}"
        return "wasteful", f"Memory is higher than it needs to be. {largest}"
    if not view.trainers:
        return "inconclusive", (
            "No DataLoader delivered a batch, so there was no data loading to examine. The footprint peaked at "
            f"{format_size(view.peak)}."
        )
    batches = sum(process.batches for process in view.trainers.values())
    seconds = view.end - view.start
    if seconds < _LEAST_SECONDS or not view.samples or (record.probed and batches < _LEAST_BATCHES):
        seen = f"{seconds:.1f} s" + (f" and {batches:,} batches" if record.probed else "")
        return "inconclusive", f"The evidence is too thin: only {seen}. Let it run for ten seconds or more."
    if not record.sharing_visible:
        return "inconclusive", "No cause was found, but this kernel can't show whether workers are copying pages."
    overall = trend(smoothed(_footprints(view)))
    rise = overall.rise - sum(size for _, size in remarks.filling(view)) - remarks.freed(view)
    if overall.growing and view.matters(rise, growing=False):
        return "inconclusive", (
            f"The footprint rose by {format_size(rise)}, but no one cause stands out. Let it run longer, to see "
            "whether it levels off."
        )
    if (later := remarks.afterwards(view)).steady and view.matters(later.rise, growing=False):
        return "inconclusive", "Nothing grew while batches were being loaded, but memory kept growing afterwards."
    if record.ending == "out-of-memory":
        return (
            "inconclusive",
            "No steady growth came before the kill. One large allocation, or another job, may be why.",
        )
    if record.ending == "nearly-full":
        return "inconclusive", "No steady growth has been seen yet."
    return "healthy", "Nothing is leaking, and nothing large is held twice."
