"""Further forms of each cause, healthy jobs, and jobs that are watched from outside."""

import subprocess
import sys

import psutil
import pytest
from doctor_command import assert_top, copy_of, doctor, examine, examine_stall

HEALTHY = [
    "shared_array",
    "mapped_file",
    "warm_up",
    "filling_lru_cache",
    "filling_flatload_cache",
    "preallocated",
    "many_epochs",
    "slow_model",
    "long_validation",
    "one_rank_validates",
    "sharded_ranks",
    "slow_start",
    "open_shards",
    "split_array",
    "shared_by_flatload",
    "leak_within_a_budget",
]


@pytest.mark.parametrize(
    ("name", "cause", "culprit"),
    [
        ("nested_copied", "copy-on-write", "catalog"),
        ("from_a_fork_server", "pickled-dataset", "dataset.pixels"),
        ("written_back_under_flatload", "worker-growth", "dataset.records"),
        ("generator_keeps", "worker-growth", "iter(dataset)"),
        ("old_cycles", "uncollected-cycles", "Document"),
        ("kept_batches_under_flatload", "kept-batches", "shown"),
        ("sliced_batches", "kept-views", "shown"),
        ("lasting_views", "kept-views", "dataset.corners"),
        ("listed_losses", "autograd-graph", "losses"),
        ("main_leak", "native-growth", "training process"),
        ("slow_under_flatload", "slow-samples", "slow_under_flatload"),
        ("timed_out", "stalled", "timed_out"),
    ],
)
def test_other_forms(tmp_path, name, cause, culprit):
    assert_top(examine(tmp_path, copy_of(tmp_path, "other_forms", name)[1])[0], cause, culprit)


@pytest.mark.parametrize(
    ("name", "culprit"),
    [("endless_sample_under_flatload", "spin()"), ("lost_batch", "never arrived"), ("dead_prefetcher", "train()")],
)
def test_other_stalls(tmp_path, name, culprit):
    for report in examine_stall(tmp_path, copy_of(tmp_path, "other_forms", name)[1]):
        assert_top(report, "stalled", culprit)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_jobs(tmp_path, name):
    result, report = doctor(tmp_path, *copy_of(tmp_path, "healthy", name)[1])
    assert (report["verdict"], report["findings"], report["exit_status"]) == ("healthy", [], 0), result.stderr
    assert result.stderr.count("flatload doctor:") == 1
    assert report["growth_bytes_per_minute"] < 20 * 2**20


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (["dict_cache"], "worker-growth"),
        (["kept_batches"], "kept-batches"),
        (["kept_tensors"], "open-files"),
        (["forked_lock"], "stalled"),
        (["other_forms", "slow_under_flatload"], "slow-samples"),
        (["healthy", "shared_array"], None),
    ],
    ids=str,
)
def test_a_running_job_is_judged_from_outside(tmp_path, job, cause):
    with subprocess.Popen([sys.executable, *copy_of(tmp_path, *job)[1]], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        result, report = doctor(tmp_path, "--pid", process.pid, "--seconds", 15)
        for survivor in [*psutil.Process(process.pid).children(), process]:
            survivor.kill()
    assert [finding["cause"] for finding in report["findings"][:1]] == [cause] * bool(cause), result.stdout
    assert cause or report["verdict"] == "healthy", result.stdout


@pytest.mark.parametrize(("name", "cause"), [("attribute_copied", "copy-on-write"), ("slow_storage", "slow-samples")])
def test_workers_started_in_a_watched_block_are_seen(tmp_path, name, cause):
    copy_of(tmp_path, name)
    code = f"import flatload\nwith flatload.watch() as report: import {name}\nprint(report.findings[0].cause)"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines()[-1:] == [cause], result.stderr


def test_spawned_workers_of_a_watched_block_are_seen(tmp_path):
    copy_of(tmp_path, "other_forms")
    code = "import flatload, other_forms\nwith flatload.watch() as r: other_forms.from_a_fork_server()\nprint(r)"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "1. pickled-dataset" in result.stdout, result.stderr
