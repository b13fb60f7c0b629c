"""The report in a terminal."""

import textwrap
from typing import IO

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from flatload._errors import printable
from flatload.doctor.rendering.chart import Curve, chart
from flatload.doctor.rendering.words import figures, fix_parts, stack_title, title
from flatload.doctor.report import Finding, Report

_COLOURS = {"wrong-data": "red", "growing": "red", "wasteful": "yellow", "healthy": "green", "inconclusive": "cyan"}


def console_for(file: IO[str]) -> Console:
    return Console(file=file, force_jupyter=False, force_terminal=file.isatty(), highlight=False)


def show(report: Report, file: IO[str]) -> None:
    console = console_for(file)
    console.print()
    heading = (f"flatload doctor: {report.verdict}.", f"bold {_COLOURS[report.verdict]}")
    console.print(Text.assemble(heading, " ", printable(report.summary)), soft_wrap=True)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for row in figures(report):
        table.add_row(*map(Text, row))
    console.print(Padding(table, (1, 0, 0, 2), expand=False))
    for rank, finding in enumerate(report.findings, 1):
        _show_finding(console, rank, finding)
    for label, style, texts in (("Warning: ", "bold yellow", report.warnings), ("Note: ", "bold", report.notes)):
        for text in texts:
            console.print(Text.assemble("\n", (label, style), printable(text)), soft_wrap=True)
    if len(report.timeline.seconds) > 2 and report.peak_bytes and not console.options.ascii_only:
        console.print()
        curve = Curve(report.timeline.seconds, report.timeline.totals())
        console.print(chart([curve], "by second", min(console.width, 80), 12), soft_wrap=True)


def _show_finding(console: Console, rank: int, finding: Finding) -> None:
    heading = (f"\n{rank}. {title(finding)}: ", "bold")
    console.print(Text.assemble(heading, printable(finding.culprit)), soft_wrap=True)
    console.print(Padding.indent(Text(printable(finding.evidence)), 3))
    for line in finding.details:
        console.print(Text(f"     {printable(line)}"), soft_wrap=True)
    for stack in finding.stacks:
        console.print(Text(f"   {stack_title(stack)}", "underline"), soft_wrap=True)
        for frame in stack.frames:
            console.print(Text(f"     {printable(frame)}"), soft_wrap=True)
    for position, (code, line) in enumerate(fix_parts(finding.fix)):
        if code:  # Unwrapped, so that it can be pasted.
            console.print(Text(textwrap.indent(line, " " * 7), "cyan"), soft_wrap=True)
        else:
            console.print(Padding.indent(Text.assemble(("" if position else "Fix: ", "bold"), line), 3))
