"""Running the demo's two jobs, measuring them from outside, and showing the result."""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from flatload._errors import FlatloadError
from flatload.doctor.rendering.chart import Curve, chart
from flatload.memory.sizes import format_size
from flatload.memory.usage import footprint

_SECONDS_BETWEEN_READINGS = 0.4
_STYLES = {"torch": ("x", "red"), "flatload": ("o", "green")}


@dataclass(frozen=True)
class _MeasuredRun:
    results: dict[str, Any]
    curve: Curve

    @property
    def seconds(self) -> float:
        return float(self.results["ended"] - self.results["started"])

    @property
    def peak(self) -> int:
        return max(self.curve.sizes)


def _measure(loader: str, records: int, workers: int) -> _MeasuredRun:
    command = [sys.executable, "-m", "flatload.cli.demo_job", loader, str(records), str(workers)]
    readings = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            readings.append((time.monotonic(), footprint(process.pid).total))
            time.sleep(_SECONDS_BETWEEN_READINGS)
        output, _ = process.communicate()
    if process.returncode:
        raise FlatloadError(
            f"The run with {loader}'s loader ended with status {process.returncode}. "
            f"If memory ran out, lower --records."
        )
    results = json.loads(output.splitlines()[-1])
    # The curve starts from the last reading before the epoch.
    first = max(position for position, (moment, _) in enumerate(readings) if moment <= results["started"])
    during = [(moment, size) for moment, size in readings[first:] if moment <= results["ended"]]
    seconds = [max(moment - results["started"], 0) for moment, _ in during]
    return _MeasuredRun(results, Curve(seconds, [size for _, size in during], _STYLES[loader]))


def compare(records: int, workers: int) -> int:
    """Returns the exit status."""
    console = Console()
    console.print(f"One epoch over {records:,} annotated boxes with {workers} workers, once with each loader.")
    jobs = {}
    for name in _STYLES:
        with console.status(f"Training with {name}'s loader"):
            jobs[name] = _measure(name, records, workers)

    legend = ", ".join(f"{symbol} {name}" for name, (symbol, _) in _STYLES.items())
    console.print(chart([job.curve for job in jobs.values()], f"by second: {legend}", min(console.width, 100), 18))
    table = Table("Loader", "Peak footprint", "Samples/s", "Final loss")
    for name, job in jobs.items():
        table.add_row(name, format_size(job.peak), f"{records / job.seconds:,.0f}", f"{job.results['loss']:.6f}")
    console.print(table)
    same = jobs["torch"].results["digest"] == jobs["flatload"].results["digest"]
    console.print(f"Losses identical at all {jobs['torch'].results['steps']:,} steps: {'yes' if same else 'NO'}")
    return 0 if same else 1
