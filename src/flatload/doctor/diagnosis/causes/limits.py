"""Diagnosing descriptors that pile up, and a job that has died for lack of them, of shared memory or of a worker."""

import re
import textwrap
from collections.abc import Iterator
from typing import get_args

import humanize

from flatload.doctor.diagnosis import fixes
from flatload.doctor.diagnosis.causes.stalls import is_unresolved
from flatload.doctor.diagnosis.holders import main_holders, names
from flatload.doctor.diagnosis.trend import is_nearly_full, seconds_left
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.record import ProcessRecord, Role
from flatload.doctor.report import Finding
from flatload.memory.sizes import format_size

_EXHAUSTED = 0.95
_LEAST_RISE = 100
_SOON_SECONDS = 24 * 3600
_SHARED_MEMORY = re.compile(r".*(?:(?:shared memory|/torch_|/dev/shm).*No space|\(shm\)|out of shared memory).*")
_KILLED = re.compile(r".*(?i:worker).*(?:killed by|exited unexpectedly).*")


def is_exhausted(process: ProcessRecord) -> bool:
    return process.out_of_files or process.files.peak >= process.files.limit * _EXHAUSTED > 0


def open_files(view: RecordView) -> Iterator[Finding]:
    troubled = []
    for process in view.record.processes.values():
        least_rise = min(_LEAST_RISE, process.files.limit / 10)
        left = seconds_left(process.files, process.began or view.start, view.end, least_rise=least_rise)
        # A worker's descriptors end with it, so they matter only if they can run out in one worker's life.
        soon = (process.seen - process.born) if view.is_renewed(view.record.iterator_of(process)) else _SOON_SECONDS
        if is_nearly_full(process.files) or process.out_of_files or (left is not None and left < soon):
            troubled.append((process, left))
    for role in get_args(Role):
        if alike := [(process, left) for process, left in troubled if process.role == role]:
            yield _finding(view, *max(alike, key=lambda pair: pair[0].files.peak), len(alike))


def _finding(view: RecordView, process: ProcessRecord, left: float | None, count: int) -> Finding:
    who = process.title + (f" and {count - 1} like it" if count > 1 else "")
    gauge = process.files
    fullest = max(process.snapshots, key=lambda one: one.total(lambda holder: holder.descriptors), default=None)
    holders = main_holders(fullest.holdings, lambda holder: holder.descriptors, least=16) if fullest else []
    if process.out_of_files or gauge.peak >= gauge.limit:
        evidence = f"It ran out of its {gauge.limit:,} open files."
    else:
        outlook = f", and will run out in about {humanize.naturaldelta(max(left, 1))}" if left is not None else ""
        evidence = f"It has reached {gauge.peak:,} of its {gauge.limit:,} open files{outlook}."
    kind, count = process.open_files[0] if process.open_files else ("something", 0)
    evidence += f" {count / sum(n for _, n in process.open_files):.0%} of them are {kind}." if count else ""
    tensors = [holder for holder in holders if holder.tensor_descriptors >= holder.descriptors / 2]
    others = [holder for holder in holders if holder not in tensors]
    parts = [fixes.close_some(view, holder) for holder in others]
    if tensors or (not holders and kind.startswith("tensors")):
        evidence += " Each tensor that one of torch's workers sends holds a descriptor for as long as it is kept."
        by_torch = all(iterator.engine == "torch" for iterator in view.record.iterators.values())
        if by_torch and not others and process.role == "trainer":
            parts.append(fixes.use_flatload(view, "whose batches hold no descriptor"))
        copy = f"{'Or keep' if parts and not others else 'Keep'} a .clone() of each tensor, which holds none."
        parts += [] if tensors else [copy]
        for holder in tensors:
            is_cycle = holder.kind == "itertools.cycle"
            parts.append(fixes.keep_less(view, holder, copy) if is_cycle else fixes.call_on_each(view, holder, copy))
            copy = "Do the same for the next."
    parts = parts or ["Close each file once it has been read, or raise the limit with `ulimit -n`."]
    fix = fixes.join(*parts, "" if view.record.probed else fixes.LOOK_INSIDE)
    culprit = f"{names(holders)}, in {who}" if holders else f"{kind} in {who}"
    size = sum(holder.total for holder in holders)
    return Finding("open-files", culprit, size, fix, evidence, left is not None or process.out_of_files, not holders)


def deaths(view: RecordView) -> Iterator[Finding]:
    """Read the error that ended the job, or that left it waiting."""
    record, shm = view.record, view.record.shm
    if not (record.error or is_unresolved(record) or (record.status and record.ending != "stopped")):
        return
    if any(process.out_of_files for process in record.processes.values()):
        return
    errors = "\n".join(process.failure for process in record.processes.values())
    full = _SHARED_MEMORY.search(errors)
    # torch blames shared memory for any bus error, which reading a mapped file that has shrunk also gives.
    if full and ("No space" in full[0] or shm.limit <= 1024 * MIB or shm.peak >= shm.limit / 2):
        queued = max((one.workers * one.depth * one.batch_bytes for one in record.iterators.values()), default=0)
        evidence = (
            f'The error was "{textwrap.shorten(full[0], 300)}" torch\'s workers send every batch through /dev/shm.'
        )
        evidence += f" Their queues take up to {format_size(queued)}." * bool(queued)
        by_torch = all(iterator.engine == "torch" for iterator in record.iterators.values())
        fix = "Enlarge it with docker run --shm-size=8g, or in Kubernetes with an emptyDir of `medium: Memory`."
        fix = fixes.either(fixes.use_flatload(view, "whose batches don't go through /dev/shm") * by_torch, fix)
        yield Finding("shared-memory-full", f"/dev/shm, which has {format_size(shm.limit)}", shm.peak, fix, evidence)
    elif killed := _KILLED.search(errors):
        evidence = f'The error was "{textwrap.shorten(killed[0], 300)}"'
        culprit = "a worker that crashed or was killed"
        fix = "Run it with num_workers=0 and PYTHONFAULTHANDLER=1, to see the line at which a library crashes."
        if record.ending == "out-of-memory":
            culprit = "a worker that the kernel killed for lack of memory"
            fix = "Use fewer workers, smaller batches or a lower prefetch_factor, or give the job more memory."
        elif re.search("Killed|SIGKILL", killed[0]):
            culprit, fix = "a worker that was killed", "See in the kernel's log, or the scheduler's, who sent SIGKILL."
        yield Finding("worker-killed", culprit, 0, fix, evidence)
