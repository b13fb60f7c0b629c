"""The view of a running job that a terminal shows while the doctor watches it."""

from typing import IO, Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from flatload.doctor.diagnosis import growth
from flatload.doctor.diagnosis.remarks import duration
from flatload.doctor.diagnosis.view import RecordView
from flatload.doctor.record import ProcessRecord, RunRecord
from flatload.doctor.rendering.chart import Curve, chart
from flatload.doctor.rendering.terminal import console_for
from flatload.memory.sizes import format_size

_MOST_ROWS = 12
_COLUMNS = ("Private", "Shared by fork", "Shared memory", "Open files", "Trend a minute")


class LiveView:
    """It leaves nothing on the screen when it ends, and writes nothing to a file or a pipe."""

    def __init__(self, file: IO[str]) -> None:
        self._live = Live(
            console=console_for(file), auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False
        )

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self, record: RunRecord) -> None:
        if record.samples and self._live.console.is_terminal:
            self._live.update(_screen(record, self._live.console.width), refresh=True)

    def clear(self) -> None:
        """Make room for other output. The next update draws the view below it."""
        self._live.update("", refresh=True)


def _signed(size: float) -> str:
    return f"{'-' if size < 0 else '+'}{format_size(abs(size))}"


def _screen(record: RunRecord, width: int) -> RenderableType:
    view, latest = RecordView(record), record.samples[-1]
    table = Table("Process", box=None, header_style="dim", pad_edge=False)
    for column in _COLUMNS:
        table.add_column(column, justify="right")
    keys = sorted(latest.usage, key=lambda key: (record.processes[key].role != "trainer", -latest.usage[key].private))
    for key in keys[:_MOST_ROWS]:
        table.add_row(*_row(view, key, record.processes[key]))
    table.caption = f"and {len(keys) - _MOST_ROWS} smaller processes" if len(keys) > _MOST_ROWS else None
    rate = growth.lasting_rate(growth.unbounded(view))
    left = f"about {duration(record.available / rate)}" if rate > 0 else "no end in sight"
    used = f"{format_size(latest.footprint)} of {format_size(record.limit)}"
    trend = f"{_signed(rate * 60)} a minute" if rate else "level"
    heading = Text.assemble(("Footprint ", "dim"), used, ("   Trend ", "dim"), trend, ("   Time left ", "dim"), left)
    curve = Curve([sample.time for sample in record.samples], [sample.footprint for sample in record.samples])
    return Group(heading, table, chart([curve], "by second", min(width, 80), 9) if view.peak else "")


def _row(view: RecordView, key: int, process: ProcessRecord) -> list[str]:
    usage = view.record.samples[-1].usage[key]
    own = min(usage.private, usage.anonymous)
    rate = growth.lasting_rate(view.series(key, lambda usage: usage.private))
    return [
        f"{process.role} {process.pid}",
        *map(format_size, (own, usage.anonymous - own, usage.mapped)),
        f"{process.files.curve[-1][1]:,}" if process.files.curve else "",
        _signed(rate * 60) if rate else "level",
    ]
