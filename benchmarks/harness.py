"""What the benchmarks share: each case runs in a fresh process, and its memory is measured from outside.

A benchmark is a script that defines cases with `@case` and tables with `@table`, and ends by calling `main()`.
"""

import argparse
import compileall
import contextlib
import json
import multiprocessing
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

_cases, _tables = {}, {}
_options = argparse.Namespace()


def case(function):
    """Registers a function that takes JSON values and returns a dict of numbers."""
    _cases[function.__name__] = function
    return function


def table(function, name=None, title=None):
    """Registers a generator of rows: what was measured, the peer's figure, ours, the target and whether it is met."""
    _tables[name or function.__name__] = function, title or function.__doc__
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


def run(function, *arguments, watch=0.0, forked=False):
    """One run of a case.

    With `watch`, its footprint is read that often, in seconds, which slows it. With `forked`, it runs in a fork of this
    process, which saves importing torch, but its memory can't be measured.
    """
    with tempfile.NamedTemporaryFile("r") as result:
        call, curve = (function.__name__, arguments, result.name), []
        if forked:
            (child := multiprocessing.get_context("fork").Process(target=_answer, args=call)).start()
            child.join()
            status = child.exitcode
        else:
            command = [sys.executable, sys.argv[0], "--case", json.dumps(call)]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                while watch and process.poll() is None:
                    curve.append((time.monotonic(), footprint(process.pid).total))
                    time.sleep(watch)
            status = process.returncode
        if status:
            raise SystemExit(f"{function.__name__}{arguments} ended with status {status}")
        return Outcome(json.load(result), curve)


def _answer(name, arguments, result):
    warnings.filterwarnings("ignore", "This DataLoader will create")
    Path(result).write_text(json.dumps(_cases[name](*arguments)))


class Medians(dict):
    """The median of each value over several runs, which are kept in the order of their rounds."""

    def __init__(self, runs):
        super().__init__({name: _middle([one[name] for one in runs]) for name in runs[0]})
        self.runs = runs

    def over(self, peer, name):
        """The ratio to a peer's value. Each is taken within one round, so the machine's slow spells cancel."""
        return Ratio([ours[name] / theirs[name] for ours, theirs in zip(self.runs, peer.runs, strict=True)])


class Ratio(float):
    """The median of several ratios. It is shown with their quartiles."""

    def __new__(cls, ratios):
        self = super().__new__(cls, statistics.median(ratios))
        self.quartiles = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else None
        return self

    def __str__(self):
        return f"{self:.2f}x" + (" ({0:.2f} to {2:.2f})".format(*self.quartiles) if self.quartiles else "")


def rounds(usual):
    return range(_options.repeats or usual)


def interleaved(run_round, sides, repeats):
    """Gives each side's `Medians`. `run_round` takes the sides, and returns the values of one run of each.

    Every other round goes backwards, so that no side always runs first.
    """
    steps = (-1 if number % 2 else 1 for number in rounds(repeats))
    return list(map(Medians, zip(*(run_round(sides[::step])[::step] for step in steps), strict=True)))


def medians(function, *argument_lists, repeats=1, watch=0.0, forked=False):
    """Runs a case once with each list of arguments in each round. With `watch`, the values include `peak`."""

    def run_round(sides):
        outcomes = (run(function, *arguments, watch=watch, forked=forked) for arguments in sides)
        return [outcome.values | ({"peak": outcome.peak()} if watch else {}) for outcome in outcomes]

    return interleaved(run_round, argument_lists, repeats)


@contextlib.contextmanager
def timing():
    """Yields a dict, which gets the block's wall time and its processor time, with that of the workers that ended."""
    times, used = {"started": time.monotonic()}, sum(os.times()[:4])
    yield times
    times["ended"] = time.monotonic()
    times.update(seconds=times["ended"] - times["started"], processor=sum(os.times()[:4]) - used)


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
    parser.add_argument("--repeats", type=int, help="rounds of each timed case (default: up to 5)")
    parser.add_argument("--chart", metavar="FILE", help="where to save the chart of memory over time")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    parser.parse_args(namespace=_options)
    if _options.case:
        _answer(*json.loads(_options.case))
        return
    if unknown := set(_options.tables) - set(_tables):
        parser.error(f"there is no table {', '.join(unknown)}")
    # uv doesn't compile what it installs. Under PYTHONDONTWRITEBYTECODE every process would, which would count most
    # against the loaders that spawn theirs.
    for folder in (Path(flatload.__file__).parent, sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2, workers=0)
    for name in _options.tables or _tables:
        shown = Table("Measure", "Peer", "flatload", "Target", "Met", box=box.MARKDOWN)
        rows, title = _tables[name]
        for *cells, met in rows():
            shown.add_row(*map(Text, cells), "" if met is None else "yes" if met else "NO")
        print(" ".join(title.split()), flush=True)
        Console(width=200).print(shown)
