"""The text that the terminal report and the HTML report have in common."""

import itertools

from flatload._errors import printable
from flatload.doctor.diagnosis.remarks import duration
from flatload.doctor.report import Finding, Report, ThreadStack
from flatload.memory.sizes import format_size


def fix_parts(fix: str) -> list[tuple[bool, str]]:
    """Split a fix into sentences and blocks of code, each with whether it is code to paste."""
    parts = []
    for is_code, group in itertools.groupby(fix.split("\n"), lambda line: line.startswith("    ")):
        lines = [printable(line.removeprefix("    ")) for line in group]
        parts += [(True, "\n".join(lines))] if is_code else [(False, line) for line in lines]
    return parts


def title(finding: Finding) -> str:
    if finding.cause == "open-files" or not (finding.seconds or finding.bytes):
        return finding.cause
    return f"{finding.cause}, {duration(finding.seconds) if finding.seconds else format_size(finding.bytes)}"


def stack_title(stack: ThreadStack) -> str:
    role = {"trainer": "Training process", "worker": "Worker"}.get(stack.role, "Process")
    return printable(f"{role} {', '.join(map(str, stack.pids))}, {stack.thread}: {stack.activity}")


def figures(report: Report) -> list[tuple[str, str]]:
    rows = []
    if (rate := report.growth_bytes_per_minute) is not None:
        rows.append(("Growth", f"{'-' if rate < 0 else ''}{format_size(abs(rate))} a minute"))
    if report.seconds_to_limit is not None:
        left = f"about {duration(report.seconds_to_limit)} at this rate"
        rows.append(("Time left", f"{left}, until the limit of {format_size(report.limit_bytes)}"))
    rows.append(("Peak footprint", format_size(report.peak_bytes)))
    if report.waiting_share is not None:
        rows.append(("Waiting for data", f"{report.waiting_share:.0%} of the time"))
    rows.append(("Watched", f"{printable(report.target)}, for {duration(report.seconds)}"))
    return rows
