"""What the benchmarks share: each case runs in a fresh process, and its memory is measured from outside.

A benchmark is a script that defines cases with `@case` and tables with `@table`, and ends by calling `main()`.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import flatload
from flatload.memory.usage import footprint

MIB = 1024 * 1024
SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

_cases, _tables = {}, {}
_options = argparse.Namespace()


def case(function):
    """Registers a function that takes JSON values and returns a dict of numbers."""
    _cases[function.__name__] = function
    return function


def table(function):
    """Registers a generator of rows: what was measured, the peer's figure, ours, the target and whether it is met."""
    _tables[function.__name__] = function
    return function


@dataclass
class Outcome:
    values: dict
    curve: list = field(default_factory=list)
    """Pairs of monotonic time and footprint."""

    def __getitem__(self, name):
        return self.values[name]

    def peak(self, since="started"):
        """The largest footprint after the moment that the case returned under this name."""
        return max(size for moment, size in self.curve if moment >= self.values.get(since, 0))


def run(function, *arguments, watch=0.0):
    """One run of a case. With `watch`, its footprint is read that often, in seconds, which slows it."""
    with tempfile.NamedTemporaryFile("r") as result:
        command = [sys.executable, sys.argv[0], "--case", json.dumps([function.__name__, arguments, result.name])]
        curve = []
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while watch and process.poll() is None:
                curve.append((time.monotonic(), footprint(process.pid).total))
                time.sleep(watch)
        if process.returncode:
            raise SystemExit(f"{function.__name__}{arguments} ended with status {process.returncode}")
        return Outcome(json.load(result), curve)


def medians(function, *argument_lists, repeats=1):
    """Runs a case with each list of arguments in turn, `repeats` times over, and gives each one's median values."""
    repeats = _options.repeats or repeats
    rounds = [[run(function, *arguments).values for arguments in argument_lists] for _ in range(repeats)]
    return [{name: _middle([one[name] for one in runs]) for name in runs[0]} for runs in zip(*rounds, strict=True)]


def _middle(values):
    if isinstance(values[0], str):
        return values[0] if len(set(values)) == 1 else " or ".join(values)
    return statistics.median(values)


def chart(title, outcomes):
    """Draws watched runs, by label, if a file was named for that."""
    if _options.chart is None:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for label, outcome in outcomes.items():
        during = [(moment, size) for moment, size in outcome.curve if outcome["started"] <= moment <= outcome["ended"]]
        axes.plot(
            [moment - outcome["started"] for moment, _ in during], [size / 2**30 for _, size in during], label=label
        )
    axes.set(title=title, xlabel="seconds into the epoch", ylabel="footprint (GiB)", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(_options.chart, dpi=110)


def own_footprint():
    return footprint(os.getpid()).total


def loader_class(name):
    import torch

    return torch.utils.data.DataLoader if name == "torch" else flatload.DataLoader


def main():
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("tables", nargs="*", help=f"some of: {', '.join(_tables)} (default: all)")
    parser.add_argument("--repeats", type=int, help="runs of each timed case (default: 1, or 3 for short ones)")
    parser.add_argument("--chart", metavar="FILE", help="where to save the chart of memory over time")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.parse_args(namespace=_options)
    if _options.case:
        warnings.filterwarnings("ignore", "This DataLoader will create")
        name, arguments, result = json.loads(_options.case)
        Path(result).write_text(json.dumps(_cases[name](*arguments)))
        return
    if unknown := set(_options.tables) - set(_tables):
        parser.error(f"there is no table {', '.join(unknown)}")
    # uv doesn't compile what it installs. Under PYTHONDONTWRITEBYTECODE every process would, which would count most
    # against the loaders that spawn theirs.
    for folder in (Path(flatload.__file__).parent, sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2, workers=0)
    for name in _options.tables or _tables:
        shown = Table("Measure", "Peer", "flatload", "Target", "Met", box=box.MARKDOWN)
        for *cells, met in _tables[name]():
            shown.add_row(*map(Text, cells), "" if met is None else "yes" if met else "NO")
        print(" ".join(_tables[name].__doc__.split()), flush=True)
        Console(width=200).print(shown)
