"""The doctor on real jobs. suites/doctor has one for every cause, and follows every fix."""

import subprocess
import sys

import pytest
from doctor_command import assert_top, copy_of, doctor, examine, examine_stall, script
from doctor_fixes import alternatives, follow

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "cause", "culprits", "way"),
    [
        ("globals_copied", "copy-on-write", ["PATHS", "LABELS"], 2),
        ("loop_views", "kept-views", ["results"], 0),
        ("worker_leak", "native-growth", ["2 workers"], 0),
    ],
)
def test_the_cause_is_named_and_its_printed_fix_works(tmp_path, name, cause, culprits, way):
    job, words = copy_of(tmp_path, name)
    before, peak_before = examine(tmp_path, words)
    top = assert_top(before, cause, *culprits)
    after, peak_after = examine(tmp_path, *follow(alternatives(top["fix"])[way], job, words))
    assert after["exit_status"] == 0 and cause not in [finding["cause"] for finding in after["findings"]]
    assert peak_after < peak_before - top["bytes"] / 3


@pytest.mark.parametrize(
    ("name", "cause", "culprits"),
    [
        ("written_back", "worker-growth", ["dataset.records"]),
        ("worker_cycles", "uncollected-cycles", ["Document"]),
        ("cycled", "kept-batches", ["itertools.cycle"]),
        ("summed_loss", "autograd-graph", ["meter.total"]),
        ("hdf5_caches", "native-growth", ["dataset.volumes", "rdcc_nbytes"]),
        ("kept_tensors", "open-files", ["labels", "places", "the training process"]),
    ],
)
def test_the_culprit_is_named(tmp_path, name, cause, culprits):
    assert_top(examine(tmp_path, copy_of(tmp_path, name)[1])[0], cause, *culprits)


def test_slow_samples_are_placed_by_line_and_index(tmp_path):
    top = assert_top(examine(tmp_path, copy_of(tmp_path, "slow_storage")[1])[0], "slow-samples", "Remote.fetch()")
    assert "waiting in Remote.fetch()" in top["details"][0] and "time.sleep(" in top["details"][0]
    assert "577 (" in top["details"][-1]


def test_a_stall_is_reported_while_it_lasts_and_its_printed_fix_works(tmp_path):
    job, words = copy_of(tmp_path, "forked_lock")
    early, last = examine_stall(tmp_path, words)
    assert_top(last, "stalled", "self.guard")
    top = assert_top(early, "stalled", "self.guard", "inherited through fork")
    frames = {stack["role"]: stack["frames"] for stack in top["stacks"]}
    assert frames["worker"][-1].endswith("with self.guard:") and frames["trainer"][0].endswith("train(batches)")
    subprocess.run([sys.executable, *follow(top["fix"], job, words)[0]], check=True, timeout=120)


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
