"""`flatload.watch()`."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from doctor_command import script
from torch.utils.data import DataLoader

import flatload


@pytest.mark.slow
def test_a_block_s_leak_is_named_and_displays_itself():
    snapshots = []
    with flatload.watch() as report:
        for _ in DataLoader(range(200)):
            snapshots.append(np.ones(2**21, np.uint8))
            time.sleep(0.06)
    top = report.findings[0]
    assert (report.verdict, top.cause) == ("growing", "main-growth"), report
    assert top.culprit.startswith("snapshots") and report.to_dict()["findings"][0]["bytes"] == top.bytes
    assert "snapshots" in repr(report)
    assert "snapshots" in report._repr_html_() and "<svg" in report._repr_html_()


def test_an_exception_passes_through_and_nothing_is_left_behind():
    before = dict(os.environ), DataLoader.__init__, set(psutil.Process().children())
    with pytest.raises(KeyError), flatload.watch() as report:
        with pytest.raises(flatload.FlatloadError, match="isn't ready"):
            _ = report.verdict
        raise KeyError
    assert report.verdict == "inconclusive" and "raised KeyError" in report.to_dict()["summary"]
    assert (dict(os.environ), DataLoader.__init__) == before[:2]
    assert set(psutil.Process().children()) <= before[2]


def test_the_error_of_a_program_that_the_block_runs_is_not_the_block_s():
    code = "import time; time.sleep(0.5); raise KeyError"
    with flatload.watch() as report:
        assert subprocess.run([sys.executable, "-c", code], stderr=subprocess.DEVNULL).returncode == 1
    assert "KeyError" not in report.to_dict()["summary"]


def test_a_killed_block_still_gets_its_report(tmp_path):
    job = script(tmp_path, "import flatload, os\nwith flatload.watch():\n    os.kill(os.getpid(), 9)")
    result = subprocess.run([sys.executable, job], capture_output=True, text=True, timeout=60)
    assert result.returncode == -9 and "flatload doctor: inconclusive" in result.stderr
