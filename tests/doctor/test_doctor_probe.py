"""What the probe measures, against known sizes, and what it must leave alone."""

import datetime
import functools
import gc
import itertools
import json
import lzma
import os
import socket
import subprocess
import sys
import time
import tracemalloc
import weakref
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.processes import eventually
from torch.utils.data import DataLoader, Dataset, Subset

import flatload
from flatload.doctor.probe.garbage import find_garbage
from flatload.doctor.probe.heap.buffers import BatchTracker
from flatload.doctor.probe.heap.handles import open_count
from flatload.doctor.probe.heap.snapshot import HeapSnapshotBuilder
from flatload.doctor.probe.hooks import ProbeHooks
from flatload.doctor.probe.indices import index_lists
from flatload.doctor.probe.sample_timer import SampleTimer
from flatload.doctor.recording.note_socket import NoteSocket
from flatload.doctor.recording.threads import native_pools
from flatload.memory.usage import private_bytes

MIB = 2**20


def snapshot(marks=None, **roots):
    builder = HeapSnapshotBuilder()
    builder.add({("", name): value for name, value in roots.items()})
    return {holding["path"]: holding for holding in builder.holdings(marks)}


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def probe():
    """The hooks, and a function that gives the notes sent since it was last called."""
    with closing(NoteSocket()) as note_socket:
        hooks = ProbeHooks(note_socket.address)
        yield hooks, lambda: [json.loads(note) for _, note in note_socket.notes(0)]
        hooks.remove()


def records():
    return [{"name": f"file{i:09}", "box": [i / 3, i / 7], "label": i % 5} for i in range(20_000)]


def aliased():
    items = records()
    return SimpleNamespace(items=items, by_name={item["name"]: item for item in items}, again=items[::-1])


def cached():
    function = functools.lru_cache(5000)(lambda i: bytes(2000 + i % 2))
    for i in range(3000):
        function(i)
    return function


def object_array():
    return np.array([f"{i:0200}" for i in range(20_000)], dtype=object)


def views():
    return [np.ones(10_000)[:1] for _ in range(200)]


@pytest.mark.parametrize("build", [records, aliased, cached, object_array, views])
def test_sampled_sizes_are_near_what_was_allocated(build):
    tracemalloc.start()
    value = build()
    allocated, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert snapshot(value=value)["value"]["total"] == pytest.approx(allocated, rel=0.25)


def test_a_storage_counts_once_and_a_slice_keeps_all_of_it():
    rows = list(torch.ones(1000, 2**12, dtype=torch.uint8).add(1))
    slices = [torch.ones(2**15, dtype=torch.uint8)[:1] for _ in range(300)]
    found = snapshot(rows=rows, slices=slices)
    assert found["rows"]["total"] == pytest.approx(1000 * 2**12, rel=0.25)
    assert found["slices"]["total"] == pytest.approx(300 * 2**15, rel=0.1)


def test_views_have_the_size_that_they_keep_and_the_size_that_they_use():
    found = snapshot(
        tensors=[(i, torch.ones(100, 2**10, dtype=torch.uint8)[0]) for i in range(200)],
        arrays={i: np.ones((100, 2**10), np.uint8)[0] for i in range(200)},
        converted=[torch.ones(100, 2**10, dtype=torch.uint8)[0].numpy() for _ in range(200)],
        whole=[torch.ones(100, 2**10, dtype=torch.uint8) for _ in range(200)],
    )
    for name, rows in (("tensors", 1), ("arrays", 1), ("converted", 1), ("whole", 100)):
        assert found[name]["backing"] == pytest.approx(200 * 100 * 2**10, rel=0.1)
        assert found[name]["viewed"] == pytest.approx(200 * rows * 2**10, rel=0.1)
    assert (found["tensors"]["item"], found["arrays"]["item"]) == ("tuple", "numpy.ndarray")


def test_descriptors_are_counted_where_they_are_held(no_collector):
    before = open_count()
    with ExitStack() as stack:
        holders = {
            "files": [stack.enter_context(open(__file__)) for _ in range(40)],
            "sockets": {i: stack.enter_context(socket.socket(socket.AF_UNIX)) for i in range(20)},
            "tensors": [torch.ones(1).share_memory_() for _ in range(50)],
        }
        assert open_count() >= before + 100
        found = snapshot(**holders)
    assert [found[name]["descriptors"] for name in holders] == [40, 20, 50]
    assert [found[name]["tensor_descriptors"] for name in holders] == [0, 0, 50]
    assert not any(holder["descriptors"] for holder in snapshot(closed=holders["files"]).values())


def test_native_objects_are_counted_and_plain_ones_are_not():
    found = snapshot(
        decoders={i: SimpleNamespace(inner=lzma.LZMADecompressor()) for i in range(100)},
        dates=[(datetime.date.fromordinal(i + 1), np.float32(i)) for i in range(100)],
    )
    assert list(found) == ["decoders"]
    assert (found["decoders"]["natives"], found["decoders"]["native"]) == (100, "_lzma.LZMADecompressor")


def test_a_busy_native_thread_is_traced_to_its_library():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("OpenBLAS starts no thread on one core")
    code = "import numpy\nsquare = numpy.ones((300, 300))\nwhile True: square @ square"
    with subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"OPENBLAS_NUM_THREADS": "2"}) as job:
        try:
            assert eventually(lambda: any("openblas" in file for file in native_pools(job.pid)), 30)
        finally:
            job.kill()


def test_samples_are_timed_through_a_subset_and_the_class_is_put_back(probe):
    class Naps(Dataset):
        def __getitem__(self, index):
            time.sleep(0.6 if index == 12 else 0)
            return index

    hooks, notes = probe
    original, subset, timer = Naps.__getitem__, Subset(Naps(), range(10, 30)), SampleTimer(hooks.client)
    timer.adjust(subset, 0)
    assert subset.__getitems__(range(20)) == list(range(10, 30))
    timer.adjust(subset, 1)
    timer.stop()
    (note,) = notes()
    assert (note["dataset"], note["count"]) == ("Naps", 20) and "12" in [index for _, index in note["slowest"]]
    assert Naps.__getitem__ is original


def test_mapped_files_and_untouched_arrays_hold_nothing(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(8 * MIB, np.uint8))
    holder = SimpleNamespace(mapped=np.load(tmp_path / "a.npy", "r"), empty=np.zeros(256 * MIB, np.uint8))
    holder.full = np.ones(8 * MIB, np.uint8)
    assert snapshot(holder=holder)["holder"]["total"] == pytest.approx(8 * MIB, abs=5 * MIB)


def test_delivered_batches_are_told_from_copies_of_them():
    marks, batches = BatchTracker(), [torch.ones(2**16) for _ in range(10)]
    for batch in batches:
        marks.delivered += 1
        assert marks.mark({"x": [batch]}) == 2**18
    stream = itertools.cycle(batches[:])
    copies = [next(stream).clone() for _ in range(11)]
    found = snapshot(marks, stream=stream, copies=copies)
    assert (found["stream"]["batches"], found["copies"]["batches"]) == (10 * 2**18, 0)
    assert marks.kept() == 10 * 2**18
    del batch, batches, stream
    assert marks.kept() == 0


def test_a_graph_belongs_to_the_sum_and_not_to_its_mean():
    weight, total = torch.ones(1, requires_grad=True), 0
    for _ in range(100):
        total = total + weight * 2
    found = snapshot(mean=total / 100, total=total)
    assert found["total"]["graph_nodes"] == 201 and "mean" not in found


def test_a_snapshot_runs_none_of_the_program_s_code():
    calls = []

    class Nosy(list):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

        def __len__(self):
            calls.append("len")

        __iter__ = __sizeof__ = __getitem__ = __repr__ = __len__

    assert snapshot(nosy=Nosy(records()))["nosy"]["length"] == 20_000
    assert calls == []


def test_a_snapshot_in_a_forked_child_copies_little():
    items = [{"text": f"{i:0100}"} for i in range(300_000)]
    roots = {"items": items, "index": dict(enumerate(items))}
    assert snapshot(**roots)["items"]["total"] > 40 * MIB
    if (pid := os.fork()) == 0:
        try:
            gc.disable()
            before = private_bytes(os.getpid())
            snapshot(**roots)
            os._exit(min((private_bytes(os.getpid()) - before) // MIB, 200))
        finally:
            os._exit(255)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) < 12


class Clip:
    def __init__(self):
        self.frames, self.itself = np.ones(MIB, np.uint8), self


def test_garbage_is_found_but_not_collected(no_collector):
    live = [Clip() for _ in range(5)]
    assert find_garbage(old=False)[0] < MIB
    watched = [weakref.ref(clip) for clip in live]
    del live
    size, types = find_garbage(old=False)
    assert size == pytest.approx(5 * MIB, rel=0.1) and types[0].endswith("Clip")
    assert all(reference() is not None for reference in watched)
    gc.collect()
    assert not any(reference() for reference in watched)


def test_the_shuffle_s_list_is_found_through_its_generators():
    loader = DataLoader(range(200_000), batch_size=4, shuffle=True)
    batches = iter(loader.batch_sampler)
    next(batches)
    count, size = index_lists(batches, loader.dataset)
    assert count == 200_000 and size == pytest.approx(200_000 * 40, rel=0.05)
    assert index_lists(iter(DataLoader(range(200_000)).batch_sampler), None) == (0, 0)


def test_a_snapshot_keeps_nothing_alive(probe, no_collector):
    hooks, notes = probe
    big = np.ones(MIB)
    watched = weakref.ref(big)
    hooks.trainer().take_snapshot()
    assert any(holding["path"] == "big" for note in notes() for holding in note.get("holdings", ()))
    del big
    assert watched() is None


def test_a_failing_inspection_is_reported_and_the_program_goes_on(probe):
    hooks, notes = probe
    with hooks.client.inspecting():
        raise LookupError("no such thing")
    assert [note["text"] for note in notes()] == ["LookupError: no such thing"]
    assert gc.isenabled()


@pytest.mark.parametrize("loader", [DataLoader, flatload.DataLoader])
def test_the_hooks_change_no_batch_or_random_number_and_come_off(loader):
    def epoch():
        torch.manual_seed(0)
        return [batch.tolist() for batch in loader(range(20), 4, shuffle=True, num_workers=1)], torch.rand(1).item()

    expected, constructor, finders = epoch(), DataLoader.__init__, list(sys.meta_path)
    with closing(NoteSocket()) as note_socket:
        hooks = ProbeHooks(note_socket.address)
        assert epoch() == expected
        subjects = {json.loads(note)["subject"] for _, note in note_socket.notes(0)}
        hooks.remove()
    assert {"iterator", "fetching", "progress"} <= subjects and "fault" not in subjects
    assert DataLoader.__init__ is constructor and sys.meta_path == finders
