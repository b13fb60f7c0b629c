"""Each cause in a real job: the doctor names it, and each fix that it prints removes it."""

import subprocess
import sys

import pytest
from doctor_command import assert_top, copy_of, examine, examine_stall
from doctor_fixes import alternatives, follow

# The script, its cause, words of its culprit, and the number of ways to fix it that have something to paste.
MEMORY = [
    ("attribute_copied", "copy-on-write", ["dataset.captions", "dataset.paths"], 3),
    ("globals_copied", "copy-on-write", ["PATHS", "LABELS"], 3),
    ("frame_copied", "copy-on-write", ["TABLE"], 1),
    ("array_written", "copy-on-write", ["dataset.signals"], 1),
    ("spawned", "pickled-dataset", ["dataset.pixels"], 2),
    ("copied_ranks", "rank-copies", ["dataset.pixels"], 1),
    ("cached_function", "worker-growth", ["decode"], 3),
    ("dict_cache", "worker-growth", ["dataset.seen"], 3),
    ("written_back", "worker-growth", ["dataset.records"], 3),
    ("worker_cycles", "uncollected-cycles", ["Document"], 1),
    ("deep_queue", "prefetch", ["2 workers x 40 batches x 4 MiB"], 3),
    ("kept_batches", "kept-batches", ["shown"], 1),
    ("cycled", "kept-batches", ["itertools.cycle"], 1),
    ("summed_loss", "autograd-graph", ["meter.total"], 1),
    ("logged", "main-growth", ["journal.entries"], 1),
    ("long_shuffle", "sampler", ["RandomSampler, with 5,000,000"], 3),
    ("piled_up", "worker-pileup", ["in evaluate(), kept by rounds"], 1),
    ("worker_leak", "native-growth", ["2 workers"], 2),
    ("varied_shapes", "native-growth", ["oneDNN"], 1),
    ("hdf5_caches", "native-growth", ["dataset.volumes", "rdcc_nbytes"], 3),
    ("slide_caches", "native-growth", ["dataset.slides", "set_cache"], 3),
    ("loop_views", "kept-views", ["results"], 1),
    ("worker_views", "kept-views", ["dataset.crops"], 1),
]
FILES = [
    ("kept_tensors", ["labels", "places", "the training process"], 3),
    ("worker_files", ["dataset.handles", "in worker"], 1),
]
STALLS = [
    ("forked_lock", ["self.guard", "lock inherited through fork", "Clips.__getitem__()"]),
    ("forked_pool", ["POOL", "thread pool inherited through fork", "read()"]),
    ("forked_openmp", ["inherited through fork", "read()"]),
    ("full_pipe", ["a full pipe", "decode()"]),
    ("stuck_sample", ["download()"]),
    ("unequal_ranks", ["unequal numbers of batches", "30", "31"]),
]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


def after_each_fix(folder, name, finding, ways):
    fixes = alternatives(finding["fix"])
    assert len(fixes) == ways, finding["fix"]
    for fix in fixes:
        job, words = copy_of(folder, name)
        report, peak = examine(folder, *follow(fix, job, words))
        assert (report["exit_status"], report["findings"]) == (0, []), fix
        yield peak


@each(MEMORY)
def test_memory(tmp_path, case):
    name, cause, culprits, ways = case
    report, peak = examine(tmp_path, copy_of(tmp_path, name)[1])
    top = assert_top(report, cause, *culprits)
    assert max(after_each_fix(tmp_path, name, top, ways)) < peak - top["bytes"] / 3


@each(FILES)
def test_open_files(tmp_path, case):
    name, culprits, ways = case
    # torch may hang instead of raising, if a worker has no descriptor left to send a batch with.
    report, _ = examine(tmp_path, ["--seconds", "45", *copy_of(tmp_path, name)[1]])
    assert report["exit_status"]
    assert all(after_each_fix(tmp_path, name, assert_top(report, "open-files", *culprits), ways))


@each(STALLS)
def test_stalls(tmp_path, case):
    name, culprits = case
    job, words = copy_of(tmp_path, name)
    early, last = examine_stall(tmp_path, words)
    assert_top(last, "stalled", *culprits)
    (fix,) = alternatives(assert_top(early, "stalled", *culprits)["fix"])
    words, _ = follow(fix, job, words)
    subprocess.run([sys.executable, *words], check=True, timeout=120)


def test_more_workers_help_samples_that_wait(tmp_path):
    job, words = copy_of(tmp_path, "slow_storage")
    top = assert_top(examine(tmp_path, words)[0], "slow-samples", "Remote.fetch()")
    after, _ = examine(tmp_path, *follow(alternatives(top["fix"])[0], job, words))
    assert sum(finding.get("seconds", 0) for finding in after["findings"]) < top["seconds"] / 2


def test_more_workers_are_not_offered_where_the_cores_are_busy(tmp_path):
    top = assert_top(examine(tmp_path, copy_of(tmp_path, "slow_scan")[1])[0], "slow-samples", "Table.lookup()")
    assert "computing in Table.lookup()" in top["details"][0]
    assert "More workers wouldn't help" in top["evidence"] and "more workers" not in top["fix"]
