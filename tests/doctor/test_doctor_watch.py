"""`flatload.watch()`."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from doctor_command import SCENARIOS, script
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
    assert report.verdict == "inconclusive"
    assert (dict(os.environ), DataLoader.__init__) == before[:2]
    assert set(psutil.Process().children()) <= before[2]


def test_a_killed_block_still_gets_its_report(tmp_path):
    job = script(tmp_path, "import flatload, os\nwith flatload.watch():\n    os.kill(os.getpid(), 9)")
    result = subprocess.run([sys.executable, job], capture_output=True, text=True, timeout=60)
    assert result.returncode == -9 and "flatload doctor: inconclusive" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("scenario", "cause"), [("attribute_copied", "copy-on-write"), ("spawned", "pickled-dataset")])
def test_workers_started_in_the_block_are_seen(scenario, cause):
    code = f"import flatload, scenarios\nwith flatload.watch() as r: scenarios.{scenario}()\nprint(r.findings[0].cause)"
    result = subprocess.run([sys.executable, "-c", code], cwd=SCENARIOS.parent, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1:] == [cause], result.stderr
