"""Each cause in a real job: the doctor names it, and each fix that it prints removes it.

A fix that is only a pattern is adapted as PATTERNS says.
"""

import re
import subprocess
import sys

import pytest
from doctor_command import assert_top, copy_of, examine, examine_stall
from doctor_fixes import alternatives, follow, is_complete

# The script, its cause and words of its culprit.
MEMORY = [
    ("attribute_copied", "copy-on-write", ["dataset.captions", "dataset.paths"]),
    ("globals_copied", "copy-on-write", ["PATHS", "LABELS"]),
    ("frame_copied", "copy-on-write", ["TABLE"]),
    ("array_written", "copy-on-write", ["dataset.signals"]),
    ("spawned", "pickled-dataset", ["dataset.pixels"]),
    ("copied_ranks", "rank-copies", ["dataset.pixels"]),
    ("cached_function", "worker-growth", ["decode"]),
    ("dict_cache", "worker-growth", ["dataset.seen"]),
    ("written_back", "worker-growth", ["dataset.records"]),
    ("worker_cycles", "uncollected-cycles", ["Document"]),
    ("deep_queue", "prefetch", ["2 workers x 40 batches x 4 MiB"]),
    ("kept_batches", "kept-batches", ["shown"]),
    ("cycled", "kept-batches", ["itertools.cycle"]),
    ("summed_loss", "autograd-graph", ["meter.total"]),
    ("logged", "main-growth", ["journal.entries"]),
    ("long_shuffle", "sampler", ["RandomSampler, with 5,000,000"]),
    ("piled_up", "worker-pileup", ["in evaluate(), kept by rounds"]),
    ("worker_leak", "native-growth", ["2 workers"]),
    ("varied_shapes", "native-growth", ["oneDNN"]),
    ("hdf5_caches", "native-growth", ["dataset.volumes", "rdcc_nbytes"]),
    ("slide_caches", "native-growth", ["dataset.slides", "set_cache"]),
    ("loop_views", "kept-views", ["results"]),
    ("worker_views", "kept-views", ["dataset.crops"]),
]
FILES = [
    ("kept_tensors", ["labels", "places", "the training process"]),
    ("worker_files", ["dataset.handles", "in worker"]),
]
STALLS = [
    ("forked_lock", ["self.guard", "lock inherited through fork", "Clips.__getitem__()"]),
    ("forked_pool", ["POOL", "thread pool inherited through fork", "read()"]),
    ("forked_openmp", ["inherited through fork", "read()"]),
    ("full_pipe", ["a full pipe", "decode()"]),
    ("stuck_sample", ["download()"]),
    ("unequal_ranks", ["unequal numbers of batches", "30", "31"]),
]
# For each script: words of the pattern that is printed, the text that it changes, and that text changed.
PATTERNS = {
    "attribute_copied": ("flatload.share(dataset)", "Captions(), 256", "flatload.share(Captions()), 256"),
    "globals_copied": (
        "LABELS = flatload.SharedDict(LABELS)",
        "def read",
        "PATHS, LABELS = flatload.SharedList(PATHS), flatload.SharedDict(LABELS)\ndef read",
    ),
    "frame_copied": ("(value=TABLE)", "train(", "TABLE = flatload.share(types.SimpleNamespace(v=TABLE)).v\ntrain("),
    "array_written": ("self.signals[index].copy()", "self.signals[index]", "self.signals[index].copy()"),
    "copied_ranks": ("flatload.once_per_node", "Thumbnails()", "flatload.once_per_node(Thumbnails)"),
    "cached_function": ("@flatload.shared_cache", "@functools.cache", '@flatload.shared_cache(max_bytes="64MiB")'),
    "dict_cache": (
        "self.seen.clear()",
        "        if index",
        "        len(self.seen) < 64 or self.seen.clear()\n        if index",
    ),
    "written_back": ("copy.deepcopy(self.records[index])", "self.records[index]", "copy.deepcopy(self.records[index])"),
    "worker_cycles": ("weakref.proxy(owner)", "= owner", "= weakref.proxy(owner)"),
    "deep_queue": ("prefetch_factor=1", "prefetch_factor=40", "prefetch_factor=1"),
    "kept_batches": ("del shown[:-", "shown.append(batch)", "(shown.append(batch), shown.__delitem__(slice(-8)))"),
    "cycled": ("itertools.repeat(loader)", "cycle(", "chain.from_iterable(itertools.repeat(*[", ", 4))", ", 4)]))"),
    "logged": (
        "del self.entries[:-",
        "        self.entries.app",
        "        del self.entries[:-8]\n        self.entries.app",
    ),
    "long_shuffle": ("ShuffleSampler(dataset)", "shuffle=True", "sampler=flatload.ShuffleSampler(dataset)"),
    "piled_up": ("persistent_workers=False", "persistent_workers=True", "persistent_workers=False"),
    "hdf5_caches": ("rdcc_nbytes=1048576", "512 * MIB", "1048576"),
    "slide_caches": (
        "slide.set_cache(",
        "(self.path)\n",
        "(self.path)\n            self.slides[number].set_cache(openslide.OpenSlideCache(1048576))\n",
    ),
    "loop_views": ("loop_views.py:12", "hidden[:, 0]", "hidden[:, 0].clone()"),
    "worker_files": (
        ".close()",
        "self.handles[index] =",
        "self.handles and self.handles.popitem()[1].close(); self.handles[index] =",
    ),
    "forked_lock": (
        "register_at_fork",
        "Lock()\n",
        'Lock()\n        os.register_at_fork(after_in_child=lambda: setattr(self, "guard", threading.Lock()))\n',
    ),
    "forked_pool": (
        "globals().update(POOL=",
        "def read",
        "os.register_at_fork(after_in_child=lambda: globals().update(POOL=ThreadPoolExecutor()))\ndef read",
    ),
    "forked_openmp": ('multiprocessing_context="spawn"', "workers=1", 'workers=1, multiprocessing_context="spawn"'),
    "full_pipe": (
        "communicate()",
        "decoder.wait()\n    return len(decoder.stdout.read())",
        "return len(decoder.communicate()[0])",
    ),
    "unequal_ranks": ("model.join()", "    for batch in loader:", "    with model.join():\n      for batch in loader:"),
    "slow_storage": ("num_workers=4", ", 40))", ", 40, num_workers=4))"),
}


def fixed(folder, name, fix):
    """Yield the arguments and variables for a run of each fixed copy of a script."""
    for way in filter(is_complete, alternatives(fix)):
        yield follow(way, *copy_of(folder, name))
    if name not in PATTERNS:
        assert is_complete(fix), fix
        return
    (job, words), (pattern, *edits) = copy_of(folder, name), PATTERNS[name]
    text = "import copy, os, types, weakref, flatload\n" + job.read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert pattern in fix and old in text, fix
        text = text.replace(old, new, 1)
    job.write_text(text)
    yield words, dict(re.findall(r"export (MALLOC\w+)=(\d+)", fix))


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=[case[0] for case in cases])


def after_each_fix(folder, name, finding):
    for run in fixed(folder, name, finding["fix"]):
        report, peak = examine(folder, *run)
        assert (report["exit_status"], report["findings"]) == (0, []), run
        yield peak


@each(MEMORY)
def test_memory(tmp_path, case):
    name, cause, culprits = case
    report, peak = examine(tmp_path, copy_of(tmp_path, name)[1])
    top = assert_top(report, cause, *culprits)
    assert max(after_each_fix(tmp_path, name, top)) < peak - top["bytes"] / 3


@each(FILES)
def test_open_files(tmp_path, case):
    name, culprits = case
    # torch may hang instead of raising, if a worker has no descriptor left to send a batch with.
    report, _ = examine(tmp_path, ["--seconds", "45", *copy_of(tmp_path, name)[1]])
    assert report["exit_status"]
    assert all(after_each_fix(tmp_path, name, assert_top(report, "open-files", *culprits)))


@each(STALLS)
def test_stalls(tmp_path, case):
    name, culprits = case
    early, last = examine_stall(tmp_path, copy_of(tmp_path, name)[1])
    assert_top(last, "stalled", *culprits)
    for words, _ in fixed(tmp_path, name, assert_top(early, "stalled", *culprits)["fix"]):
        subprocess.run([sys.executable, *words], check=True, timeout=120)


def test_more_workers_help_samples_that_wait(tmp_path):
    top = assert_top(examine(tmp_path, copy_of(tmp_path, "slow_storage")[1])[0], "slow-samples", "Remote.fetch()")
    after, _ = examine(tmp_path, *next(fixed(tmp_path, "slow_storage", top["fix"])))
    assert sum(finding.get("seconds", 0) for finding in after["findings"]) < top["seconds"] / 2


def test_more_workers_are_not_offered_where_the_cores_are_busy(tmp_path):
    top = assert_top(examine(tmp_path, copy_of(tmp_path, "slow_scan")[1])[0], "slow-samples", "Table.lookup()")
    assert "computing in Table.lookup()" in top["details"][0]
    assert "More workers wouldn't help" in top["evidence"] and "more workers" not in top["fix"]
