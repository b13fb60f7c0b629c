"""The verdict, and the sentence that explains it. A job is healthy only if nothing speaks against that."""

from flatload.doctor.diagnosis import growth, remarks
from flatload.doctor.diagnosis.causes import slow, wrong_data
from flatload.doctor.diagnosis.trend import smoothed, trend
from flatload.doctor.diagnosis.view import MIB, RecordView
from flatload.doctor.report import Finding, Verdict
from flatload.memory.sizes import format_size

_LEAST_SECONDS = 2.0
_LEAST_BATCHES = 5
_MOST_HEALTHY_RATE = 20 * MIB / 60
_TROUBLES = {
    "stalled": "The job stalled",
    "slow-samples": "The training loop mostly waits for data",
    "epoch-start": "The training loop waits at the start of each epoch",
    "oversubscription": "The workers' threads compete for the cores",
    "shared-memory-full": "The job ran out of shared memory",
    "worker-killed": "The job lost a worker",
}


def judge(view: RecordView, findings: tuple[Finding, ...]) -> tuple[Verdict, str]:
    if findings and findings[0].cause in wrong_data.CAUSES:
        return "wrong-data", f"The batches are wrong. The cause is {findings[0].cause}: {findings[0].culprit}."
    if findings:
        rate = growth.lasting_rate(growth.unbounded(view))
        is_rising = view.matters(rate * (view.end - view.start), growing=False)
        is_growing = is_rising or any(finding.growing for finding in findings)
        summary = _summary(findings[0], is_growing=is_growing)
        if rate >= _MOST_HEALTHY_RATE and not any(finding.growing for finding in findings):
            summary += f" The footprint is also rising by {format_size(rate * 60)} a minute."
        return "growing" if is_growing else "wasteful", summary
    if doubt := _doubt(view):
        return "inconclusive", doubt
    return "healthy", "Nothing is leaking, stalled or repeated, and nothing large is held twice."


def _summary(top: Finding, *, is_growing: bool) -> str:
    if top.cause in _TROUBLES:
        return f"{_TROUBLES[top.cause]}. The cause is {top.culprit}."
    if top.cause == "open-files":
        return f"Open files are {'piling up' if top.growing else 'near their limit'}. The cause is {top.culprit}."
    state = "growing" if is_growing else "higher than it needs to be"
    return f"Memory is {state}. The largest cause is {top.cause}, with {format_size(top.bytes)}: {top.culprit}."


def _doubt(view: RecordView) -> str | None:
    """Return the first reason not to call a job without findings healthy."""
    record = view.record
    if not view.trainers:
        nothing = "No DataLoader delivered a batch, so there was no data loading to examine."
        return remarks.open_pause(view) or f"{nothing} The footprint peaked at {format_size(view.peak)}."
    if record.ending == "out-of-memory":
        return "No steady growth came before the kill. One large allocation, or another job, may be why."
    was_stopped = record.ending in ("stopped", "interrupted")
    if (record.status and not was_stopped) or record.error not in ("", "KeyboardInterrupt", "SystemExit"):
        unfinished = "No cause was found in its memory or its loading, but the job didn't finish."
        return " ".join(filter(None, [unfinished, remarks.open_pause(view)]))
    batches = sum(process.batches for process in view.trainers.values())
    seconds = view.end - view.start
    if seconds < _LEAST_SECONDS or not view.samples or (record.probed and batches < _LEAST_BATCHES):
        seen = f"{seconds:.1f} s" + (f" and {batches:,} batches" if record.probed else "")
        return f"The evidence is too thin: only {seen}. Let it run for ten seconds or more."
    if not record.sharing_visible:
        return "No cause was found, but this kernel can't show whether workers are copying pages."
    if doubt := _unexplained_growth(view) or remarks.open_pause(view):
        return doubt
    if record.ending == "nearly-full":
        return "No steady growth has been seen yet."
    if remarks.outlook(view, record.shm) is not None:
        return "No cause was found, but /dev/shm is running out."
    if not growth.has_room_for_caches(view):
        return "No leak was found, but the limits of flatload's caches add up to more memory than is free."
    if slow.starved(view) is not None:
        return "The training loop mostly waits for data, but too little was seen of where that time goes."
    if record.ending == "gone" and record.status is None:
        return "No cause was found, but this kernel doesn't tell whether the job finished or died."
    return None


def _unexplained_growth(view: RecordView) -> str | None:
    points = growth.unbounded(view)
    overall = trend(smoothed(points))
    longer = "but no one cause stands out. Let it run longer, to see whether it levels off."
    if overall.growing and view.matters(rise := overall.rise - remarks.freed(view), growing=False):
        return f"The footprint rose by {format_size(rise)}, {longer}"
    rate = growth.lasting_rate(points)
    if rate >= _MOST_HEALTHY_RATE or (rate and overall.growing and view.matters(overall.rise, growing=True)):
        return f"The footprint is rising by {format_size(rate * 60)} a minute, {longer}"
    if (later := remarks.afterwards(view)).steady and view.matters(later.rise, growing=False):
        return "Nothing grew while batches were being loaded, but memory kept growing afterwards."
    return None
