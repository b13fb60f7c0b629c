"""`flatload.watch()`: running the doctor on a block of code."""

import contextlib
import io
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from flatload import _startup
from flatload._errors import FlatloadError
from flatload._stable import public, stable
from flatload.doctor.diagnosis import diagnose
from flatload.doctor.probe.hooks import ENTRY, ProbeHooks
from flatload.doctor.report import Finding, Report, Verdict


@stable
class WatchReport:
    """The result of `watch()`. It displays itself in a notebook, and `print` shows it as text.

    Read `verdict`, `findings` and `to_dict()` after the block has ended. Until then they raise FlatloadError.

    Example:
        >>> with flatload.watch() as report:
        ...     pass
        >>> report.verdict, report.findings, report.to_dict()["format"]
        ('inconclusive', [], 1)
    """

    def __init__(self) -> None:
        self._report: Report | None = None

    def _finished(self) -> Report:
        if self._report is None:
            raise FlatloadError("The report isn't ready. Read it after the `with flatload.watch()` block has ended.")
        return self._report

    @property
    def verdict(self) -> Verdict:
        """One of "wrong-data", "growing", "wasteful", "healthy" and "inconclusive"."""
        return self._finished().verdict

    @property
    def findings(self) -> list[Finding]:
        """The causes that were found, worst first. Each has a `cause`, `culprit`, `bytes`, `evidence` and `fix`."""
        return list(self._finished().findings)

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as plain data, in the format that `flatload doctor --json` writes."""
        return self._finished().to_dict()

    def __repr__(self) -> str:
        if self._report is None:
            return "<flatload.watch(): still watching>"
        from flatload.doctor.rendering.terminal import show

        text = io.StringIO()
        show(self._report, text)
        return text.getvalue().strip()

    def _repr_html_(self) -> str | None:
        from flatload.doctor.rendering.page import fragment

        return None if self._report is None else fragment(self._report)


@public
@contextlib.contextmanager
def watch() -> Iterator[WatchReport]:
    """Diagnose the data loading of this process and its workers while a `with` block runs, as `flatload doctor` does.

    It works with torch's loader and with flatload's. Start the workers inside the block, and let it run for ten seconds
    or more. If the process stalls or is killed first, the report is printed to its standard error.

    Returns:
        A context manager that gives a report, with `verdict`, `findings` and `to_dict()`. The report is complete once
            the block has ended, even by an exception.

    Raises:
        FlatloadError: On systems other than Linux, or if the recorder process fails.

    Example:
        >>> with flatload.watch() as report:
        ...     for batch in flatload.DataLoader(range(8), batch_size=4):
        ...         pass
        >>> report.verdict  # This run was too short to judge.
        'inconclusive'
    """
    if sys.platform != "linux":
        raise FlatloadError("flatload.watch() needs Linux, whose /proc shows which pages are shared.")
    report = WatchReport()
    command = [sys.executable, "-P", "-m", "flatload.doctor.recording.companion", str(os.getpid())]
    # A notebook may have found this package through a path that it added itself.
    paths = os.pathsep.join(path for path in sys.path if path)
    # In a session of its own, so that interrupting the block doesn't end the recorder.
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": paths},
        start_new_session=True,
    ) as recorder:
        assert recorder.stdout is not None
        if not (address := recorder.stdout.readline().decode().strip()):
            raise FlatloadError("The doctor's recorder didn't start. Its own error is above.")
        hooks, error = ProbeHooks(address, recorder.pid), None
        try:
            with _startup.for_children(ENTRY, (address, recorder.pid)):
                yield report
        except BaseException as raised:
            error = raised
            raise
        finally:
            hooks.remove(error)
            del error  # Its traceback leads back to this frame.
            record, _ = recorder.communicate(b"stop")
            if not recorder.returncode:
                report._report = diagnose(pickle.loads(record))
    if recorder.returncode:
        raise FlatloadError(f"The doctor's recorder ended with status {recorder.returncode}, so there is no report.")
