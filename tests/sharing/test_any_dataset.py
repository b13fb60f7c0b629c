"""Wherever a dataset keeps its records, and whatever they are, the batches are torch's."""

import collections
import json
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from sharing_support import N, compare, shared_paths
from support.datasets import Computed, Holder, as_list, read_record, records
from support.oracle import assert_same, seed_all

import flatload
from flatload.packing import pack
from flatload.sharing import copy_on_read

needs_the_extension = pytest.mark.skipif(not copy_on_read.AVAILABLE, reason="needs the C extension")
FORKSERVER = {"multiprocessing_context": "forkserver", "persistent_workers": True}
ROWS = []


class Sample:
    def __init__(self, number):
        self.path, self.box, self.visits = f"images/{number:0100d}.jpg", [number / 2], 0


class SlottedSample:
    __slots__ = ("box", "path", "visits")
    __init__ = Sample.__init__


class Rows(list):
    pass


def visit(dataset, index):
    record = dataset.records[index]
    record.visits += index % 8 == 0
    return record.path, record.box, record.visits, type(record).__name__


@pytest.mark.parametrize("options", [pytest.param({}, marks=needs_the_extension), FORKSERVER], ids=["fork", "server"])
@pytest.mark.parametrize("kind", [Sample, SlottedSample])
def test_instances_of_ordinary_classes(kind, options):
    compare(Holder(N, visit, records=list(map(kind, range(N)))), **options)


@needs_the_extension
@pytest.mark.parametrize("kind", [tuple, Rows, dict, collections.OrderedDict])
def test_other_containers(kind):
    samples = map(Sample, range(N))
    compare(Holder(N, visit, records=kind(enumerate(samples) if issubclass(kind, dict) else samples)))


def count_in_a_global(index):
    ROWS[index]["label"] += 1
    return ROWS[index]["label"]


@needs_the_extension
def test_a_module_global():
    ROWS[:] = records(N)
    try:
        compare(Computed(N, count_in_a_global), [f"{__name__}.ROWS"])
    finally:
        ROWS.clear()


@needs_the_extension
def test_a_closure():
    rows = records(N)
    compare(Computed(N, lambda index: rows[index]), ["dataset.function.<rows>"])


@needs_the_extension
def test_a_class_attribute():
    class Catalogue(Computed):
        rows = records(N)

        def __getitem__(self, index):
            return self.rows[index]

    compare(Catalogue(N, None), ["Catalogue.rows"])


def write_to_settings(dataset, index):
    settings = dataset.records[index]["settings"]
    settings["reads"] += 1
    return settings["reads"], dataset.settings["reads"]


def with_settings():
    settings = {"reads": 0}
    return Holder(N, write_to_settings, records=[one | {"settings": settings} for one in records(N)], settings=settings)


def test_an_object_that_all_records_hold_stays_one(each_means):
    compare(with_settings(), **each_means)


class ReadsAsItIsLoaded(Holder):
    def __setstate__(self, state):
        vars(self).update(state, first=state["records"][0]["settings"]["reads"])


def test_a_dataset_may_read_records_while_it_is_unpickled():
    dataset = with_settings()
    dataset.__class__ = ReadsAsItIsLoaded
    compare(dataset, **FORKSERVER)


def count_through_the_index(dataset, index):
    dataset.records[4]["label"] += 1
    return dataset.records[N - 1]["index"].by_kind["first"][0]["label"]


def test_a_record_that_is_held_deep_inside_another_stays_one():
    items = records(N)
    items[-1]["index"] = items[-2]["index"] = types.SimpleNamespace(by_kind={"first": [items[4]]})
    compare(Holder(N, count_through_the_index, records=items), **FORKSERVER)


def draw(dataset, index):
    return dataset.records[index]["draw"]()


def test_the_object_behind_a_builtin_method_stays_one():
    rng = random.Random(0)
    dataset = Holder(N, draw, records=[one | {"draw": rng.random} for one in records(N)])
    ours, theirs = (
        list(kind(dataset, 500, num_workers=1, **FORKSERVER))
        for kind in (flatload.DataLoader, torch.utils.data.DataLoader)
    )
    assert_same(ours, theirs)


class Forgetful(Sample):
    def __getstate__(self):
        return vars(self) | {"visits": 0}


def test_records_whose_pickles_leave_something_out_are_not_packed():
    compare(Holder(N, visit, records=list(map(Forgetful, range(N)))), shared=(), **FORKSERVER)


def count_by_weak_key(dataset, index):
    counts = vars(dataset).setdefault("counts", weakref.WeakKeyDictionary())
    record = dataset.records[index]
    counts[record] = counts.get(record, 0) + 1
    return counts[record]


def test_a_weak_reference_keeps_to_its_record():
    compare(Holder(N, count_by_weak_key, records=list(map(Sample, range(N)))), **FORKSERVER)


def write_through_a_view(dataset, index):
    held = vars(dataset).setdefault("held", [])
    held.append(dataset.records[index]["ids"][1:])
    if len(held) > 60:
        held.pop(0).add_(1)
    return dataset.records[index]["ids"].tolist()


def test_more_small_tensors_than_torch_could_send():
    def batches(kind, **options):
        dataset = Holder(N, write_through_a_view, records=[{"ids": torch.arange(i % 5 + 2)} for i in range(N)])
        loader = kind(dataset, 25, sampler=[*range(150)] * 2, num_workers=1, collate_fn=as_list, **options)
        return list(loader), loader

    ours, loader = batches(flatload.DataLoader, multiprocessing_context="forkserver")
    assert ours == batches(torch.utils.data.DataLoader)[0] and shared_paths(loader) == ["dataset.records"]


@needs_the_extension
def test_nan_is_found_by_identity():
    items = [one | {"age": np.nan if i % 3 else i / 2} for i, one in enumerate(records(N))]
    compare(Holder(N, lambda self, i: self.records[i]["age"] is np.nan, records=items))


def remember_ids(dataset, index):
    record = dataset.records[index]
    return dataset.memo.setdefault(id(record), index), dataset.memo.setdefault(id(record["box"]), index)


def test_a_memo_keyed_by_id(each_means):
    compare(Holder(N, remember_ids, records=records(N), memo={}), **each_means)


@needs_the_extension
def test_a_vocabulary_that_numbers_new_words_by_its_own_length():
    def batches(kind):
        vocabulary = collections.defaultdict()
        vocabulary.default_factory = vocabulary.__len__
        assert [vocabulary[f"word {i}"] for i in range(5 * N)][-1] == 5 * N - 1
        dataset = Holder(N, lambda self, i: self.vocabulary[f"word {10 * i}"], vocabulary=vocabulary)
        return list(kind(dataset, 1000, num_workers=2))

    assert_same(batches(flatload.DataLoader), batches(torch.utils.data.DataLoader))


@needs_the_extension
def test_code_that_needs_a_real_list_has_one():
    compare(Holder(N, lambda self, i: i == 0 and json.dumps(self.records), records=records(N)))


def read_label(dataset, index):
    return dataset.records[index]["label"]


@pytest.mark.parametrize("change", [lambda items: items.insert(0, {"label": -1}), list.pop, list.reverse])
def test_a_list_that_another_thread_changes_during_packing(monkeypatch, change):
    def scan_and_change(self, source):
        ids = scan(self, source)
        (thread := threading.Thread(target=change, args=(dataset.records,))).start(), thread.join()
        return ids

    scan, dataset = pack.Packer._scan, Holder(N - 1, read_label, records=records(N))
    monkeypatch.setattr(pack.Packer, "_scan", scan_and_change)
    loader = flatload.DataLoader(dataset, N, num_workers=1, **FORKSERVER)
    assert next(iter(loader)).tolist() == [record["label"] for record in dataset.records[: N - 1]]
    assert "another thread changed it" in loader.explain().rows[0].reason


class TestExplain:
    def rows(self, **held):
        seed_all()
        report = flatload.DataLoader(Holder(N, read_record, **held), num_workers=2).explain()
        assert all(row.path in str(report) and bool(row.reason) == bool(row.advice) for row in report.rows)
        return {row.path.removeprefix("dataset."): row for row in report.rows}

    @needs_the_extension
    def test_each_large_thing_has_its_means_and_size(self):
        import pandas as pd  # Each of the fork server's workers imports this module.

        twice = records(N)
        rows = self.rows(
            records=records(N),
            twice=twice,
            by_id=dict(enumerate(twice)),
            tensors=[{"ids": torch.arange(3)} for _ in range(N)],
            frame=pd.DataFrame(records(N)),
            options=["small"],
        )
        assert {name: row.how for name, row in rows.items()} == {
            "records": "copied on read",
            "twice": "copied on read",
            "by_id": "copied on read",
            "tensors": "copied on read",
            "frame": "not shared",
        }
        assert not rows["records"].reason and rows["records"].size == pytest.approx(N * 450, rel=0.25)
        assert not rows["tensors"].reason and "DataFrame" in rows["frame"].reason
        assert "flatload.share(dataset)" in rows["frame"].advice

    def test_a_missing_extension_is_named(self, monkeypatch):
        monkeypatch.setattr(copy_on_read, "AVAILABLE", False)
        assert "without its C extension" in self.rows(records=list(map(Sample, range(N))))["records"].reason

    def test_names_stay_text(self):
        loader = flatload.DataLoader(Holder(N, read_record, **{"a\x1b[2Jb": records(N)}), num_workers=1)
        assert r"a\x1b[2Jb" in str(loader.explain())

    @pytest.mark.parametrize(
        ("options", "said"),
        [
            ({}, "no worker processes"),
            ({"num_workers": 1, "worker_method": "thread"}, "no worker processes"),
            ({"num_workers": 1, "auto_share": False}, "Sharing is off"),
        ],
    )
    def test_a_loader_that_shares_nothing_says_why(self, options, said):
        assert said in str(flatload.DataLoader(records(N), **options).explain())
