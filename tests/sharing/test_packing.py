"""Workers that are sent a packed dataset give torch's batches, whatever else holds its records."""

import collections
import copy
import pickle
import tracemalloc
import types

import numpy as np
import pytest
import torch
from sharing_support import N, compare, shared_paths
from support.datasets import Holder, as_list, read_record, records

import flatload

FORKSERVER = {"multiprocessing_context": "forkserver", "num_workers": 1, "consume": list}
LABELS = ("airplane", "automobile", "bird")


def write_through_the_other(dataset, index):
    other = dataset.other
    record = next(other) if isinstance(other, collections.abc.Iterator) else other[index % 8]
    (record["box"] if isinstance(record, dict) else record).append(index)
    return [len(dataset.records[position]["box"]) for position in range(8)]


@pytest.mark.parametrize(
    ("holder", "is_packed"),
    [
        pytest.param(lambda rows: collections.deque(rows[:8]), True, id="deque of a few"),
        pytest.param(lambda rows: np.array(rows[:1000]), True, id="object array"),
        pytest.param(lambda rows: collections.deque(row["box"] for row in rows[:8]), True, id="parts"),
        pytest.param(lambda rows: iter(rows[:400]), True, id="iterator of some"),
        pytest.param(collections.deque, False, id="deque of all"),
        pytest.param(iter, False, id="iterator of the container"),
    ],
)
def test_a_write_through_another_holder(holder, is_packed):
    dataset = Holder(N, write_through_the_other, records=(rows := records(N)), other=holder(rows))
    compare(dataset, ["dataset.records"] * is_packed, **FORKSERVER)


def extend_a_group(dataset, index):
    dataset.queue[0].append(dataset.records[index])
    return len(dataset.groups[5]), dataset.groups[5][0] is dataset.records[15]


def test_a_group_that_something_else_holds_stays_one():
    rows = records(N)
    groups = [rows[i : i + 3] for i in range(0, N, 3)]
    dataset = Holder(N, extend_a_group, records=rows, groups=groups, queue=collections.deque(groups[5:7]))
    compare(dataset, ["dataset.records", "dataset.groups"], **FORKSERVER)


class SortsAsItIsLoaded(Holder):
    def __setstate__(self, state):
        vars(self).update(state)
        self.records.reverse()
        self.records[-1]["label"] = -5


class Collate:
    def __init__(self, record):
        self.held = collections.deque([record])

    def __call__(self, samples):
        return self.held[0]["label"]


def test_a_holder_that_is_loaded_after_the_dataset_has_written_to_its_record():
    dataset = SortsAsItIsLoaded(N, read_record, records=records(N))
    compare(dataset, collate_fn=Collate(dataset.records[0]), **FORKSERVER)


def scale_and_read(dataset, index):
    dataset.pixels[:] += 1
    return float(dataset.records[index]["x"][0]), float(dataset.rest[index, 0])


def test_views_of_an_array_are_independent_as_pickle_leaves_them(tmp_path):
    np.save(tmp_path / "pixels.npy", np.ones((N, 8), np.float32))
    pixels = np.load(tmp_path / "pixels.npy", mmap_mode="r+")
    rows = [{"x": row} for row in np.asarray(pixels)]
    dataset = Holder(20, scale_and_read, records=rows, pixels=pixels, rest=pixels[1:])
    ours, theirs = (
        list(kind(dataset, 5, num_workers=1, collate_fn=as_list, multiprocessing_context="forkserver"))
        for kind in (flatload.DataLoader, torch.utils.data.DataLoader)
    )
    assert ours == theirs


def count_in_a_tensor(dataset, index):
    with torch.inference_mode():
        return dataset.records[index]["count"].add_(1).tolist()


def loader_of(rows, kind=flatload.DataLoader):
    options = {"persistent_workers": True, "multiprocessing_context": "forkserver", "collate_fn": as_list}
    return kind(Holder(4, count_in_a_tensor, records=rows), 4, num_workers=1, **options)


@pytest.mark.parametrize("form", ["own", "inference", "views"])
def test_tensors_are_shared_with_the_training_process_as_under_torch(form):
    def run(kind, count):
        with torch.inference_mode(form == "inference"):
            tensors = torch.zeros(count, 2) if form == "views" else (torch.zeros(2) for _ in range(count))
            rows = [{"count": tensor} for tensor in tensors]
        loader, seen = loader_of(rows, kind), []
        for _ in range(2):
            seen += [*loader, rows[3]["count"].tolist()]
            with torch.inference_mode(form == "inference"):
                rows[2]["count"] += 10
        return seen

    # torch's fork server can send only a few tensors.
    assert run(flatload.DataLoader, N) == run(torch.utils.data.DataLoader, 4)


def test_a_tensor_stays_shared_with_one_loaders_workers_when_another_starts():
    rows = [{"count": torch.zeros(2)} for _ in range(N)]
    first, second = loader_of(rows), loader_of(rows)
    counts = [next(iter(first))[0]]
    rows[0]["count"] = rows[0]["count"][:1]
    counts += [next(iter(loader))[0] for loader in (second, first)]
    assert counts == [[1, 1], [2], [3, 2]] and shared_paths(second) == ["dataset.records"]
    assert len(pickle.dumps(rows[1])) < 1000 and copy.deepcopy(rows[1])["count"].untyped_storage().nbytes() == 8


def is_real(dataset):
    return [type(dataset.__getattribute__(name)).__module__ == "builtins" for name in dataset.names]


def report_real(read, **held):
    """Which of the containers are real ones in the worker's last batch."""
    dataset = Holder(N, Reporting(read), names=list(held), **held)
    loader = flatload.DataLoader(
        dataset, 20, sampler=range(60), collate_fn=as_list, num_workers=1, multiprocessing_context="forkserver"
    )
    *_, last = loader
    assert len(shared_paths(loader)) == len(held)
    return last[-1]


class Reporting:
    def __init__(self, read):
        self.read = read

    def __call__(self, dataset, index):
        self.read(dataset, index)
        return is_real(dataset)


def scan(dataset, index):
    return sum(record["label"] == index for record in dataset.records)


def scan_by_position(dataset, index):
    return sum(dataset.records[position]["label"] for position in range(len(dataset.records)))


def scan_once(dataset, index):
    return index or scan(dataset, index)


def search(dataset, index):
    return {} in dataset.records


def write_to_many(dataset, index):
    for record in dataset.records[100 * index : 100 * index + 100]:
        record["seen"] = True


@pytest.mark.parametrize("read", [scan, scan_by_position, search, write_to_many, scan_once, read_record])
def test_a_costly_use_switches_a_container_and_those_that_have_its_records(read):
    rows, switches = records(N), read not in (scan_once, read_record)
    assert report_real(read, records=rows, by_id=dict(enumerate(rows)), others=records(N)) == [switches] * 2 + [False]


def scan_and_write(dataset, index):
    dataset.groups[index // 3][0]["label"] += 1
    dataset.groups[index // 3].append(None)
    return scan(dataset, index), dataset.by_id[index]["label"], len(dataset.groups[index // 3])


def test_writes_and_aliases_outlast_a_switch():
    rows = records(N)
    held = {"records": rows, "by_id": dict(enumerate(rows)), "groups": [rows[i : i + 3] for i in range(0, N, 3)]}
    options = {"sampler": [*range(30)] * 2, "batch_size": 5, **FORKSERVER}
    compare(Holder(N, scan_and_write, **held), [f"dataset.{name}" for name in held], **options)


def measure_a_switch(dataset, index):
    tracemalloc.start()
    dataset.records.reverse()
    return tracemalloc.get_traced_memory()[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda i: {"path": f"{i}.jpg", "label": LABELS[i % 3], "box": (i / 2, LABELS[0])},
        lambda i: types.SimpleNamespace(label=LABELS[i % 3], features=np.zeros(4), size=LABELS),
    ],
)
def test_a_real_container_takes_no_more_than_the_one_that_torch_sends(make):
    rows = list(map(make, range(N)))
    loader = flatload.DataLoader(
        Holder(1, measure_a_switch, records=rows), num_workers=1, multiprocessing_context="forkserver"
    )
    ours, sent = int(next(iter(loader))), pickle.dumps(rows)
    tracemalloc.start()
    rows, theirs = pickle.loads(sent), tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0.5 * theirs < ours < 1.05 * theirs


def has_its_neighbours_part(dataset, index):
    return dataset.records[index]["part"] is dataset.records[index ^ 1]["part"]


@pytest.mark.parametrize("make", ["name {}".format, lambda number: (number, "text")])
def test_an_unchangeable_part_stays_one_object_for_code_that_asks(make):
    parts = [make(number) for number in range(N // 2)]
    dataset = Holder(8, has_its_neighbours_part, records=[{"part": parts[i // 2]} for i in range(N)])
    assert list(flatload.DataLoader(dataset, None, num_workers=1, multiprocessing_context="forkserver")) == [True] * 8
