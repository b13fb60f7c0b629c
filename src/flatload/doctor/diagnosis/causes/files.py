"""Diagnosing descriptors that pile up."""

from collections.abc import Iterator
from typing import get_args

import humanize

from flatload.doctor.diagnosis import gauges
from flatload.doctor.diagnosis.fixes import keeping, loading
from flatload.doctor.diagnosis.fixes.text import join
from flatload.doctor.diagnosis.holders import main_holders, names
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import ProcessRecord, Role
from flatload.doctor.report import Finding

_EXHAUSTED = 0.95
_LEAST_RISE = 100
_SOON_SECONDS = 24 * 3600


def is_exhausted(process: ProcessRecord) -> bool:
    return process.out_of_files or process.files.peak >= process.files.limit * _EXHAUSTED > 0


def findings(view: RecordView) -> Iterator[Finding]:
    troubled = []
    for process in view.record.processes.values():
        least_rise = min(_LEAST_RISE, process.files.limit / 10)
        left = gauges.seconds_left(process.files, process.began or view.start, view.end, least_rise=least_rise)
        # A worker's descriptors end with it, so they matter only if they can run out in one worker's life.
        soon = (process.seen - process.born) if view.is_renewed(view.record.iterator_of(process)) else _SOON_SECONDS
        if gauges.is_nearly_full(process.files) or process.out_of_files or (left is not None and left < soon):
            troubled.append((process, left))
    for role in get_args(Role):
        if alike := [(process, left) for process, left in troubled if process.role == role]:
            yield _finding(view, *max(alike, key=lambda pair: pair[0].files.peak), len(alike))


def _finding(view: RecordView, process: ProcessRecord, left: float | None, count: int) -> Finding:
    who = process.title + (f" and {count - 1} like it" if count > 1 else "")
    gauge = process.files
    fullest = max(
        process.snapshots, key=lambda s: sum(h.descriptors for h in s.holdings if h.parent is None), default=None
    )
    holders = main_holders(fullest.holdings, lambda holder: holder.descriptors, least=16) if fullest else []
    if process.out_of_files:
        evidence = f"It ran out of its {gauge.limit:,} open files."
    else:
        outlook = f", and will run out in about {humanize.naturaldelta(max(left, 1))}" if left is not None else ""
        evidence = f"It has reached {gauge.peak:,} of its {gauge.limit:,} open files{outlook}."
    kinds = process.open_files
    if kinds:
        example = f", such as {kinds[0].example}" if kinds[0].example else ""
        evidence += f" {kinds[0].count / sum(kind.count for kind in kinds):.0%} of them are {kinds[0].kind}{example}."
    tensors = [holder for holder in holders if holder.tensor_descriptors >= holder.descriptors / 2]
    others = [holder for holder in holders if holder not in tensors]
    fixes = []
    if tensors or (not holders and kinds and kinds[0].kind.startswith("tensors")):
        evidence += " Each tensor that one of torch's workers sends holds a descriptor for as long as it is kept."
        by_torch = all(iterator.engine == "torch" for iterator in view.record.iterators.values())
        fixes.append(
            keeping.kept_tensors(view, tensors, by_torch=by_torch and not others and process.role == "trainer")
        )
    if others or not fixes:
        fixes.append(keeping.kept_files(view, others))
    fix = join(*fixes, "" if view.record.probed else loading.LOOK_INSIDE)
    culprit = f"{names(holders)}, in {who}" if holders else f"{kinds[0].kind if kinds else 'something'} in {who}"
    size = sum(holder.total for holder in holders)
    return Finding("open-files", culprit, size, fix, evidence, left is not None or process.out_of_files, not holders)
