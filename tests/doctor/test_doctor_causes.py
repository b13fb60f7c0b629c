"""Each cause in a real job: the doctor names it, and following the fix removes it."""

import re
import subprocess
import sys
import time

import pytest
from doctor_command import SCENARIOS, doctor, script

pytestmark = pytest.mark.slow

TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def examine(folder, scenario, *words):
    """The report, and the peak footprint during training, which leaves out the building of the dataset."""
    launched = time.monotonic()
    result, report = doctor(folder, *(TORCHRUN if scenario.endswith("ranks") else ()), SCENARIOS, scenario, *words)
    assert result.returncode == 0, result.stderr
    assert not [warning for warning in report["warnings"] if "failed" in warning]
    # The timeline starts a little after the launch, so a reading from this second on is surely of training.
    began = max(map(float, re.findall(r"training began at (\S+)", result.stdout))) - launched
    readings = zip(report["timeline"]["seconds"], *report["timeline"]["parts"].values(), strict=True)
    return report, max((sum(sizes) for second, *sizes in readings if second >= began), default=None)


def assert_top(report, cause, culprit):
    assert report["findings"], report["summary"]
    top = report["findings"][0]
    assert top["cause"] == cause and culprit in top["culprit"], report["findings"]
    return top


@pytest.mark.parametrize(
    ("scenario", "cause", "culprit", "line"),
    [
        ("attribute_copied", "copy-on-write", "dataset.captions", "flatload.share(dataset)"),
        ("frame_copied", "copy-on-write", "TABLE", "TABLE = flatload.share(types.SimpleNamespace(value=TABLE)).value"),
        ("cached_function", "worker-growth", "decode", "flatload.shared_cache(max_bytes="),
        ("written_back", "worker-growth", "dataset.records", "item = copy.deepcopy(self.records[index])"),
        ("worker_cycles", "uncollected-cycles", "Document", "self.owner = weakref.proxy(owner)"),
        ("deep_queue", "prefetch", "2 workers x 40 batches x 4 MiB", "memory_budget="),
        ("kept_batches", "kept-batches", "shown", "shown = collections.deque(maxlen=8)"),
        ("summed_loss", "autograd-graph", "meter.total", "self.total = self.total.detach()"),
        ("logged", "main-growth", "journal.entries", "self.entries = collections.deque(maxlen=8)"),
        ("long_shuffle", "sampler", "RandomSampler, with 5,000,000", "flatload.ShuffleSampler(dataset)"),
        ("spawned", "pickled-dataset", "dataset.pixels", "flatload.DataLoader"),
        ("ranks", "rank-copies", "dataset.pixels", "flatload.once_per_node("),
        ("piled_up", "worker-pileup", "in evaluate(), kept by rounds", "persistent_workers="),
        ("worker_leak", "native-growth", "2 workers", "memory_budget="),
    ],
)
def test_the_cause_is_named_and_its_fix_works(tmp_path, scenario, cause, culprit, line):
    before, peak_before = examine(tmp_path, scenario)
    top = assert_top(before, cause, culprit)
    assert line in top["fix"] and line in SCENARIOS.read_text()
    after, peak_after = examine(tmp_path, scenario, "fixed")
    assert cause not in [finding["cause"] for finding in after["findings"]]
    assert peak_after < peak_before - top["bytes"] / 3


@pytest.mark.parametrize(
    ("scenario", "cause", "culprit"),
    [
        ("global_copied", "copy-on-write", "PATHS"),
        ("nested_copied", "copy-on-write", "catalog"),
        ("array_written", "copy-on-write", "dataset.signals"),
        ("from_a_fork_server", "pickled-dataset", "dataset.pixels"),
        ("dict_cache", "worker-growth", "dataset.seen"),
        ("written_back_under_flatload", "worker-growth", "dataset.records"),
        ("generator_keeps", "worker-growth", "iter(dataset)"),
        ("old_cycles", "uncollected-cycles", "Document"),
        ("kept_batches_under_flatload", "kept-batches", "shown"),
        ("cycled", "kept-batches", "itertools.cycle"),
        ("listed_losses", "autograd-graph", "losses"),
        ("main_leak", "native-growth", "training process"),
        ("varied_shapes", "native-growth", "training process"),
    ],
)
def test_other_forms_of_a_cause(tmp_path, scenario, cause, culprit):
    report, _ = examine(tmp_path, scenario)
    assert_top(report, cause, culprit)


@pytest.mark.parametrize(
    "scenario",
    ["shared_array", "mapped_file", "warm_up", "preallocated", "many_epochs", "sharded_ranks", "shared_by_flatload"],
)
def test_look_alikes_are_healthy(tmp_path, scenario):
    report, _ = examine(tmp_path, scenario)
    assert report["verdict"] == "healthy", report["summary"]


@pytest.mark.parametrize(
    ("scenario", "cause"), [("dict_cache", "worker-growth"), ("kept_batches", "kept-batches"), ("shared_array", None)]
)
def test_a_running_job_is_judged_from_outside(tmp_path, scenario, cause):
    code = f"import scenarios as s; print(flush=True); s.{scenario}()"
    with subprocess.Popen([sys.executable, "-c", code], cwd=SCENARIOS.parent, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        _, report = doctor(tmp_path, "--pid", job.pid)
    assert [finding["cause"] for finding in report["findings"][:1]] == [cause] * bool(cause), report["summary"]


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
    assert any("of its 256 open files" in warning for warning in report["warnings"])
