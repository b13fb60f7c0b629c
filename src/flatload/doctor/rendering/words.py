"""The text that the terminal report and the HTML report have in common."""

from flatload._errors import printable
from flatload.doctor.diagnosis.remarks import duration
from flatload.doctor.report import Report
from flatload.memory.sizes import format_size


def fix_lines(fix: str) -> list[tuple[bool, str]]:
    """Split a fix into lines, each with whether it is code to paste."""
    return [(line.startswith("    "), printable(line.strip())) for line in fix.split("\n")]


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
