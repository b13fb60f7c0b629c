"""Run a command, or watch a running job, and say why it grows, hangs or waits for data, and how to fix that."""

import argparse
import contextlib
import importlib
import json
import math
import os
import sys
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from flatload._errors import FlatloadError
from flatload.cli import command

if TYPE_CHECKING:
    from flatload.doctor.record import RunRecord
    from flatload.doctor.report import Report


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [--seconds N] [--json FILE] [--html FILE] (COMMAND [ARGS...] | -m MODULE [ARGS...] | --pid PID)"
    )
    parser.add_argument("--seconds", type=float, metavar="N", help="report after N seconds, and stop the command")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as one HTML file")
    parser.add_argument("--pid", type=int, help="watch this running process and its children, from outside only")
    command.add_arguments(parser)


def _check(arguments: argparse.Namespace) -> None:
    """Check the arguments first, since the run may take days."""
    if sys.platform != "linux":
        raise FlatloadError("The doctor needs Linux, whose /proc shows which pages are shared.")
    if arguments.seconds is not None and not 0 < arguments.seconds < math.inf:
        raise FlatloadError(f"--seconds must be a number above 0, not {arguments.seconds:g}.")
    if arguments.pid is not None and (arguments.words or arguments.module):
        raise FlatloadError("Give either --pid or a command to run, not both.")
    for option, path in (("--json", arguments.json), ("--html", arguments.html)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise FlatloadError(
                f"{option} can't write to {str(path)!r}. Name a file in a folder that you may write to."
            )
        if path.suffix == ".py":
            raise FlatloadError(
                f"{option} would write over {str(path)!r}. Name the report's file, and then the script."
            )


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file()


def _write(path: Path, text: str) -> None:
    try:
        if path.is_symlink() or _is_stream(path) or not os.access(path.parent, os.W_OK):
            path.write_text(text, encoding="utf-8")
        else:  # A kill in the middle of writing must leave the earlier report whole.
            (partial := path.with_name(f".{os.getpid()}{path.suffix}")).write_text(text, encoding="utf-8")
            partial.replace(path)
    except OSError as error:
        print(f"flatload doctor: {str(path)!r} wasn't written: {error.strerror}.", file=sys.stderr)


def _write_files(arguments: argparse.Namespace, report: "Report", *, is_early: bool) -> None:
    def is_wanted(path: Path | None) -> bool:
        return path is not None and not (is_early and _is_stream(path))  # A pipe can take only one report.

    if is_wanted(arguments.json):
        _write(arguments.json, json.dumps(report.to_dict(), indent=1) + "\n")
    if is_wanted(arguments.html):
        from flatload.doctor.rendering.page import page

        _write(arguments.html, page(report))


class _Reporter:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._shown_causes: list[str] | None = None

    def report(self, record: "RunRecord", *, is_early: bool = False) -> "Report":
        from flatload.doctor.diagnosis import diagnose
        from flatload.doctor.rendering.terminal import show

        report = diagnose(record)
        _write_files(self._arguments, report, is_early=is_early)  # They come first, since the terminal may have closed.
        causes: list[str] = [finding.cause for finding in report.findings]
        if record.ending != "nearly-full" or causes != self._shown_causes:
            self._shown_causes = causes
            # Standard output belongs to the script.
            show(report, sys.stderr if self._arguments.pid is None else sys.stdout)
        return report


def run(arguments: argparse.Namespace) -> int:
    _check(arguments)
    words = command.resolve(arguments) if arguments.pid is None else []
    from flatload.doctor.early import EarlyNews
    from flatload.doctor.recording import sessions

    # Import the terminal renderer while the script starts. The HTML renderer is large, so it waits until it is needed.
    loading = threading.Timer(0.5, importlib.import_module, ["flatload.doctor.rendering.terminal"])
    loading.start()
    reporter, news = _Reporter(arguments), EarlyNews()

    def report_early(record: "RunRecord") -> None:
        loading.join()
        if news.is_urgent(record):
            with contextlib.suppress(OSError):
                reporter.report(record, is_early=True)

    if arguments.pid is None:
        record = sessions.record_command(words, arguments.seconds, report_early)
    else:
        sessions.check_pid(arguments.pid)
        if arguments.seconds is None:
            print(f"Watching process {arguments.pid}. Press Ctrl-C for the report.", file=sys.stderr, flush=True)
        from flatload.doctor.rendering.live import LiveView

        with LiveView(sys.stdout) as view:

            def report_above(record: "RunRecord") -> None:
                view.clear()
                report_early(record)

            record = sessions.record_process(arguments.pid, arguments.seconds, report_above, view.update)
    loading.cancel()
    loading.join()
    report = reporter.report(record)
    return 0 if record.ending == "stopped" or arguments.pid is not None else report.exit_status or 0
