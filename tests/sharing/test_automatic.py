"""Automatic sharing changes no result. torch's loader is the oracle."""

import bisect
import collections
import copy
import dataclasses
import enum
import gc
import json
import operator
import os
import pickle
import pty
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from sharing_support import N, compare, shared_paths
from support.datasets import Holder, as_list, read_record, records
from support.oracle import assert_same, epochs_of
from support.processes import start
from torch.utils.data import ConcatDataset, Dataset, Subset

import flatload
from flatload.packing import chunk_reader

FORKSERVER = {"multiprocessing_context": "forkserver"}
Entry = collections.namedtuple("Entry", "path label")


class Split(enum.Enum):
    TRAIN = 1


@dataclasses.dataclass
class Annotation:
    name: str
    box: list


@pytest.mark.parametrize(
    "make",
    [
        lambda i: (f"images/{i:0100d}.jpg", i, None, True, b"b", 2**70 + i),
        lambda i: Entry(Path(f"a/{i}.jpg"), [np.float32(i), Split.TRAIN]),
        lambda i: Annotation(str(i), [1, 2.0, {"nested": (i,)}]),
        lambda i: {"box": np.full(4, i, np.int16)},
        lambda i: f"{i:0300d}",
    ],
)
def test_plain_items_come_back_the_same(make, each_means):
    compare(Holder(N, read_record, records=[make(i) for i in range(N)]), **each_means)


def test_each_start_method(any_start_method):
    dataset = Holder(N, count_visits, records=records(N))
    compare(dataset, multiprocessing_context=any_start_method, persistent_workers=True)


class Slotted(Dataset):
    __slots__ = ("helpers",)

    def __init__(self):
        self.helpers = {"train": (Annotation("index", records(N)),)}

    def __len__(self):
        return N

    def __getitem__(self, index):
        return self.helpers["train"][0].box[index]


def test_any_depth(each_means):
    dataset = Subset(ConcatDataset([Slotted(), Holder(N, read_record, records=records(N))]), range(0, 2 * N, 20))
    inner = "dataset.dataset.datasets"
    compare(dataset, [f"{inner}[0].helpers['train'][0].box", f"{inner}[1].records"], **each_means)


def test_the_users_objects_do_not_change(each_means):
    dataset = Holder(N, count_visits, records=records(N))
    original, first = dataset.records, dataset.records[0]
    loader = flatload.DataLoader(dataset, 500, num_workers=1, collate_fn=len, **each_means)
    assert sum(loader) == N and shared_paths(loader)
    assert dataset.records is original and original[0] is first and original == records(N)


def count_visits(dataset, index):
    record = dataset.records[index]
    record["visits"] = record.get("visits", 0) + 1
    return record["visits"]


def retype(dataset, index):
    record = dataset.records[index]
    before, record["label"] = record["label"], float(record["label"])
    return before


def flip_box(dataset, index):
    box = dataset.records[index]["box"]
    box.reverse()
    return list(box)


def write_later(dataset, index):
    """The write comes batches after the read, through a part of the record."""
    held = vars(dataset).setdefault("held", [])
    held.append(dataset.records[index]["box"])
    if len(held) > 60:
        held.pop(0).append("late")
    return list(held[-1])


def attach_unpicklable(dataset, index):
    record = dataset.records[index]
    had, record["lock"] = "lock" in record, threading.Lock()
    return had


def replace_record(dataset, index):
    seen = count_visits(dataset, index)
    if index == 400:
        dataset.records[8] = {"visits": 100}
    return seen


def shuffle_midway(dataset, index):
    if index == 400:
        random.shuffle(dataset.records)
    return count_visits(dataset, index), dataset.records[index]["label"]


@pytest.mark.parametrize("persistent", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    "read", [count_visits, retype, flip_box, write_later, attach_unpicklable, replace_record, shuffle_midway]
)
def test_writes_stay_in_the_worker(read, persistent, each_means):
    compare(Holder(N, read, records=records(N)), persistent_workers=persistent, **each_means)


def write_through_aliases(dataset, index):
    dataset.records[index]["label"] += 1
    dataset.first["label"] += 1
    return dataset.by_id[index]["label"], dataset.groups[index // 3][index % 3]["label"], dataset.same[0]["label"]


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_write_shows_wherever_the_record_is_held(method):
    items = records(N)
    groups = collections.defaultdict(list, {i // 3: items[i : i + 3] for i in range(0, N, 3)})
    held = {"records": items, "same": items, "first": items[0], "by_id": dict(enumerate(items)), "groups": groups}
    paths = ["dataset.records", "dataset.by_id", "dataset.groups"]
    compare(Holder(N, write_through_aliases, **held), paths, multiprocessing_context=method)


OPERATIONS = {
    list: lambda c: [
        *(c[-1], c[3:9:2], c[np.int64(2)], c[torch.tensor(2)], c[7] in c, c.index(c[9]), c.count(0), c[0] is c[0]),
        *(len(c + c), len([0, *c]), c == list(c), list(c) == c, next(reversed(c)), bool(c), random.sample(c, 2)),
        *(pickle.loads(pickle.dumps(c))[5], copy.deepcopy(c)[5], c.copy()[5]),
        *(np.array(c)[3], bisect.bisect(c, 4, key=len), type(c)([1]), isinstance(c, collections.abc.Sequence)),
        *(c.append(0), c.pop(0), len(c), c[-1]),
    ],
    tuple: lambda c: [c[-1], c[3:6], len(c + c), c == tuple(c), hash(c) == hash(tuple(c))],
    dict: lambda c: [
        *(c["k7"], c.get("k8"), c.get("absent", 1), "k9" in c, 5 in c, list(c)[:3], next(reversed(c)), len({**c})),
        *(next(iter(c.items())), next(iter(c.values())), c == dict(c), len(c | {"z": 1}), c.keys() & {"k1", "z"}),
        *(c.setdefault("new", 1), c.pop("k1"), len(c)),
    ],
    collections.defaultdict: lambda c: [c["k1"], c["absent"].append(1), c["absent"], len(c), list(c)[-1]],
    collections.OrderedDict: lambda c: [c["k1"], c.move_to_end("k0"), next(iter(c))],
    set: lambda c: [f"{7:0200d}" in c, "absent" in c, len(c), sorted(c)[:5], len(c | {1}), c.add(1), 1 in c],
}


def container_of(kind):
    if kind is set:
        return {f"{i:0200d}" for i in range(N)}
    if kind in (list, tuple):
        return records(N) if kind is list else tuple((f"{i:0200d}", i) for i in range(N))
    pairs = {f"k{i}": record for i, record in enumerate(records(N))}
    return kind(list, pairs) if kind is collections.defaultdict else kind(pairs)


# The loader can't tell what is done with a container that is got this way, and so packs it.
unnoticed = operator.attrgetter("records")


def operate(dataset, index):
    container, kind = unnoticed(dataset), dataset.kind
    match container:
        case [_, *_]:
            shape = "sequence"
        case {"k1": _}:
            shape = "mapping"
        case _:
            shape = None
    same_type = isinstance(container, kind), type(container) == kind, type(container) in {kind: 1}  # noqa: E721
    return shape, same_type, isinstance(container, collections.abc.Hashable), OPERATIONS[kind](container)


@pytest.mark.parametrize("kind", list(OPERATIONS))
def test_a_proxy_behaves_as_the_container(kind):
    dataset = Holder(N, operate, records=container_of(kind), kind=kind)
    compare(dataset, sampler=[0], num_workers=1, consume=list, **FORKSERVER)


def dump_midway(dataset, index):
    return random.random(), index == 400 and json.dumps(unnoticed(dataset), default=dataset.default)[:20]


@pytest.mark.parametrize("default", [None, str])
def test_a_batch_is_made_again_if_unnoticed_code_needs_the_real_type(default):
    with pytest.warns(flatload.FlatloadWarning, match="needs a real list"):
        compare(Holder(N, dump_midway, records=records(N), default=default), shared=(), **FORKSERVER)


def index_by_text(dataset, index):
    return dataset.records["x"]


def add_text(dataset, index):
    rows = dataset.records
    return rows[index]["label"] + ""


class ArrayProxy:
    pass


def add_to_another_librarys_proxy(dataset, index):
    return ArrayProxy() + 1


@pytest.mark.parametrize("read", [index_by_text, add_text, add_to_another_librarys_proxy])
def test_the_datasets_own_type_error_is_not_blamed_on_sharing(read):
    with pytest.raises(TypeError, match=r"list indices must be integers|unsupported operand"):
        list(flatload.DataLoader(Holder(N, read, records=records(N)), num_workers=1, **FORKSERVER))


def test_changes_between_epochs_are_seen(each_means):
    def consume(loader):
        loader.dataset.records = records(N)
        first = epochs_of(loader, 1)
        loader.dataset.records[4]["box"][0] = "changed"
        loader.dataset.records.reverse()
        return first, epochs_of(loader, 1)

    compare(Holder(N, read_record, records=records(N)), consume=consume, sampler=range(0, N, 5), **each_means)


@pytest.mark.parametrize("is_held_outside", [False, True])
def test_the_whole_heap_is_searched_only_for_a_holder_outside_the_dataset(monkeypatch, is_held_outside):
    searches, get_objects = [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or get_objects())
    dataset = Holder(30_000, read_record, records=records(30_000))
    dataset.backwards = dataset.records[::-1]
    others = dataset.records[:] if is_held_outside else None
    loader = flatload.DataLoader(dataset, 1000, num_workers=4, multiprocessing_context="fork")
    next(iter(loader))
    assert len(searches) == bool(others) and len(loader.stats().shared) == 2


def test_decoded_images_are_left_alone():
    compare(
        Holder(600, lambda self, i: self.records[i].sum(), records=[np.ones((64, 64)) for _ in range(600)]), shared=()
    )


def write_to_array(dataset, index):
    dataset.array[0] += 1
    mapped = "flatload" in next(
        line
        for line in Path("/proc/self/maps").read_text().splitlines()[::-1]
        if int(line.split("-")[0], 16) <= dataset.array.ctypes.data
    )
    return dataset.array[:2].tolist(), dataset.fortran[index], dataset.on_disk[index], mapped


def test_large_arrays_travel_as_shared_memory_and_writes_stay_private(tmp_path):
    np.save(tmp_path / "array.npy", np.arange(60_000).reshape(-1, 3))
    held = {"fortran": np.asfortranarray(np.arange(9000).reshape(-1, 3)), "array": np.zeros(100_000)}
    dataset = Holder(4, write_to_array, on_disk=np.load(tmp_path / "array.npy", mmap_mode="r")[5:, 1], **held)
    options = {"num_workers": 2, "multiprocessing_context": "forkserver", "collate_fn": as_list}
    ours, theirs = (
        [batch[0] for batch in kind(dataset, **options)] for kind in (flatload.DataLoader, torch.utils.data.DataLoader)
    )
    assert_same([sample[:3] for sample in ours], [sample[:3] for sample in theirs])
    assert list(map(operator.itemgetter(3), ours + theirs)) == [True] * 4 + [False] * 4


def pack_slowly():
    chunk_reader._QUIET_SECONDS = 0
    dataset = Holder(N, read_record, records=records(N))
    return sum(flatload.DataLoader(dataset, N, num_workers=1, collate_fn=len, **FORKSERVER))


@pytest.mark.slow
def test_slow_packing_shows_progress_on_a_terminal():
    screen, terminal = pty.openpty()
    with start(pack_slowly, stderr=terminal, env={"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        while b"packing the dataset" not in shown:
            shown += os.read(screen, 4096)
        assert process.stdout.read() == f"{N}\n"
    os.close(screen)


def test_rows_of_shared_memory_stay_live():
    weights = torch.zeros(N, 2).share_memory_()
    dataset = Holder(N, read_record, records=[{"name": str(i), "weight": row} for i, row in enumerate(weights.numpy())])
    loader = flatload.DataLoader(dataset, N, num_workers=1, persistent_workers=True)
    for epoch in range(2):
        weights.fill_(epoch)
        assert all(batch["weight"].eq(epoch).all() for batch in loader)


def go_round(dataset, index):
    pool = dataset.records[index % 2]["pool"]
    pool.add(taken := pool.pop())
    return taken


def test_a_set_remembers_where_it_was_popped(each_means):
    def epoch(kind):
        dataset = Holder(12, go_round, records=[{"pool": set(range(6))} for _ in range(N)])
        return list(loader := kind(dataset, None, num_workers=1, **each_means)), loader

    (ours, loader), (theirs, _) = epoch(flatload.DataLoader), epoch(torch.utils.data.DataLoader)
    assert ours == theirs == [n // 2 for n in range(12)] and loader.stats().shared
