"""From a record to a report. Everything here is a pure function of plain data."""

import dataclasses
from collections.abc import Iterable

from flatload.doctor.diagnosis import growth, remarks
from flatload.doctor.diagnosis.causes import copies, limits, loaders, slow, stalls, training, workers, wrong_data
from flatload.doctor.diagnosis.timeline import timeline
from flatload.doctor.diagnosis.verdict import judge
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import RunRecord
from flatload.doctor.report import Finding, Report

# Their culprits name processes, or several things in an order that varies.
_TOLD_BY_FIX = ("copy-on-write", "pickled-dataset", "uncollected-cycles", "native-growth")


def diagnose(record: RunRecord) -> Report:
    view = RecordView(record)
    findings = _ranked(view)
    verdict, summary = judge(view, findings)
    rate = growth.rate(view, findings)
    runs_out = verdict != "healthy" and not growth.must_end(view, findings)
    stuck = stalls.seconds_in_loaders(record)
    waited = sum(process.waited for process in view.trainers.values()) + stuck
    looped = sum(process.looped for process in view.trainers.values()) + stuck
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
        seconds_to_limit=round(record.available / rate) if runs_out and rate and rate > 0 else None,
        waiting_share=round(waited / looped, 3) if looped else None,
        timeline=timeline(record),
    )


def _ranked(view: RecordView) -> tuple[Finding, ...]:
    """Put wrong data first, then what stopped the job, then memory by size, and then what only costs time."""
    memory, descriptors = _memory(view) if view.trainers else [], list(limits.open_files(view))
    stalled = list(stalls.findings(view.record))
    fatal = descriptors if any(map(limits.is_exhausted, view.record.processes.values())) else []
    if any(finding.cause == "worker-pileup" for finding in memory):  # Each worker has its pipes.
        descriptors = []
    died = list(limits.deaths(view))
    # Growth explains why a worker was killed for lack of memory.
    fatal = [*fatal, *([] if memory and view.record.ending == "out-of-memory" else died)]
    stopped = [*fatal, *(stalled if stalls.is_unresolved(view.record) else ())]
    ranked = [*wrong_data.findings(view), *stopped, *memory, *died, *descriptors]
    return tuple(dict.fromkeys([*ranked, *slow.findings(view), *stalled]))


def _memory(view: RecordView) -> list[Finding]:
    # A loader's workers repeat a finding in each epoch, so keep the largest. Trainers run together, so add theirs.
    in_turn = [*workers.findings(view), *copies.findings(view), *loaders.findings(view)]
    merged = _merge(in_turn, add=False) + _merge(training.findings(view), add=True)
    return sorted(merged, key=lambda finding: -finding.bytes)


def _merge(findings: Iterable[Finding], *, add: bool) -> list[Finding]:
    merged: dict[tuple[str, str], Finding] = {}
    for finding in sorted(findings, key=lambda finding: -finding.bytes):
        key = finding.cause, finding.fix if finding.guess or finding.cause in _TOLD_BY_FIX else finding.culprit
        if (first := merged.setdefault(key, finding)) is not finding and add:
            merged[key] = dataclasses.replace(first, bytes=first.bytes + finding.bytes)
    return list(merged.values())
