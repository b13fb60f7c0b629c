"""The doctor on real jobs. suites/doctor has one for every cause, and follows every fix."""

import shutil
import subprocess
import sys

import pytest
from doctor_command import DOCTOR, assert_top, copy_of, doctor, examine, examine_stall, script

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "cause", "culprits"),
    [
        ("globals_copied", "copy-on-write", ["PATHS", "LABELS"]),
        ("written_back", "worker-growth", ["dataset.records"]),
        ("worker_cycles", "uncollected-cycles", ["Document"]),
        ("summed_loss", "autograd-graph", ["meter.total"]),
        ("hdf5_caches", "native-growth", ["dataset.volumes", "rdcc_nbytes"]),
    ],
)
def test_the_culprit_is_named(tmp_path, name, cause, culprits):
    """suites/doctor has every cause, and tries each fix."""
    assert_top(examine(tmp_path, copy_of(tmp_path, name)[1])[0], cause, *culprits)


def test_slow_samples_are_placed_by_line_and_index(tmp_path):
    top = assert_top(examine(tmp_path, copy_of(tmp_path, "slow_storage")[1])[0], "slow-samples", "Remote.fetch()")
    assert "waiting in Remote.fetch()" in top["details"][0] and "time.sleep(" in top["details"][0]
    assert "577 (" in top["details"][-1]


def test_a_stall_is_reported_while_it_lasts(tmp_path):
    early, last = examine_stall(tmp_path, copy_of(tmp_path, "forked_lock")[1])
    assert_top(last, "stalled", "self.guard")
    top = assert_top(early, "stalled", "self.guard", "inherited through fork")
    frames = {stack["role"]: stack["frames"] for stack in top["stacks"]}
    assert frames["worker"][-1].endswith("with self.guard:") and frames["trainer"][0].endswith("train(batches)")


@pytest.mark.parametrize("name", ["shared_array", "filling_flatload_cache"])
def test_look_alikes_have_no_finding(tmp_path, name):
    report, _ = examine(tmp_path, copy_of(tmp_path, "healthy", name)[1])
    assert (report["verdict"], report["findings"]) == ("healthy", []), report["summary"]


def test_a_running_job_is_judged_from_outside(tmp_path):
    with subprocess.Popen([sys.executable, *copy_of(tmp_path, "dict_cache")[1]], stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        _, report = doctor(tmp_path, "--pid", job.pid)
    assert_top(report, "worker-growth")


def test_a_killed_job_is_diagnosed_and_warned_of_its_open_files(tmp_path):
    job = script(
        tmp_path,
        """
import os, resource, time, torch
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
os.setpgid(0, 0)
kept = []
for batch in torch.utils.data.DataLoader([torch.ones(2**18)] * 1000, num_workers=1):
    kept.append(batch)
    time.sleep(0.06)
    if len(kept) == 200:
        os.killpg(os.getpid(), 9)
""",
    )
    result, report = doctor(tmp_path, job)
    assert result.returncode == 137
    assert_top(report, "kept-batches", "kept")
    assert report["findings"][1]["cause"] == "open-files"
    assert any("of its 256 open files" in warning for warning in report["warnings"])


SLOW_START = """
import time, torch
class Rows(list):
    def connect(self):
        self.is_open = time.sleep(0.7) is None
    def __getitem__(self, index):
        return hasattr(self, "is_open") or self.connect() or True
for epoch in range(4):
    list(torch.utils.data.DataLoader(Rows(range(20)), num_workers=1, multiprocessing_context="fork"))
"""


def test_a_slow_start_of_each_epoch_is_placed(tmp_path):
    top = assert_top(doctor(tmp_path, script(tmp_path, SLOW_START))[1], "epoch-start", "Rows.connect() at job.py:5")
    assert "persistent_workers=True" in top["fix"]


def test_a_full_dev_shm_is_read_from_an_error_that_the_script_catches(tmp_path):
    job = """
import sys, torch
try:
    list(torch.utils.data.DataLoader([torch.ones(2**20)] * 4, 2, num_workers=1, timeout=20))
except RuntimeError:
    sys.exit(1)
"""
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    result = subprocess.run([*small, *DOCTOR, script(tmp_path, job)], capture_output=True, text=True, timeout=120)
    assert "1. shared-memory-full" in result.stderr and "/dev/shm, which has 1 MiB" in result.stderr, result.stderr
