"""Automatic sharing finds a dataset's tables, and never takes a list inside a record for one."""

import sys
import types

import pytest
import torch
from sharing_support import compare
from support.datasets import Holder, read_record, records
from torch.utils.data import ConcatDataset

import flatload
from flatload.packing.discovery import find_outside_records


def tokens(count=5000):
    return list(range(1000, 1000 + count))


def found_in(dataset):
    found = find_outside_records("", types.SimpleNamespace(dataset=dataset), 256, through_code=False)
    return sorted(source.node.path.removeprefix(".dataset") for source in found.sources)


class Lookup:
    def __init__(self):
        self.table = tokens()

    def __call__(self, sample):
        return sample


@pytest.mark.parametrize("make", [tokens, lambda: {"ids": tokens()}, lambda: types.SimpleNamespace(ids=tokens())])
@pytest.mark.parametrize(("count", "length"), [(2, 2), (8, 777), (20, 20), (20, 777), (300, 300)])
def test_a_few_heavy_records_are_not_entered(make, count, length):
    assert found_in(Holder(length, None, rows=[make() for _ in range(count)])) == [".rows"]
    assert found_in([make() for _ in range(count)]) == [""]


def test_records_by_name_are_not_entered():
    assert found_in(Holder(777, None, rows={f"book {i}": tokens() for i in range(20)})) == [".rows"]


def test_a_record_that_an_attribute_holds_too_is_still_a_record():
    rows = [{"ids": tokens()} for _ in range(20)]
    assert found_in(Holder(20, None, rows=rows, first=rows[0], longest=rows[7]["ids"])) == [".rows"]


@pytest.mark.parametrize(
    ("held", "count"),
    [
        pytest.param(lambda: {"train": records(900), "val": records(300)}, 2, id="splits"),
        pytest.param(lambda: {"info": {}, "images": records(300), "annotations": records(900)}, 2, id="coco"),
        pytest.param(lambda: {f"option {i}": i for i in range(40)} | {"rows": records(300)}, 1, id="options"),
        pytest.param(lambda: [Lookup() for _ in range(10)], 10, id="transforms"),
        pytest.param(lambda: {f"column {i}": tokens(12_000) for i in range(30)}, 30, id="columns"),
        pytest.param(lambda: [tokens(290 + i) for i in range(40)], 40, id="partitions"),
        pytest.param(lambda: {i: records(400) for i in range(30)}, 30, id="partitions by key"),
        pytest.param(lambda: [(Holder(300, None, rows=tokens()), 0.1) for _ in range(10)], 10, id="weighted datasets"),
    ],
)
def test_the_tables_in_a_namespace_are_found(held, count):
    paths = found_in(Holder(12_000, None, held=held()))
    assert len(paths) == count and ".held" not in paths


def test_the_tables_of_a_thousand_datasets_are_found():
    dataset = ConcatDataset([Holder(300, None, rows=tokens(300)) for _ in range(1000)])
    assert sum(path.endswith(".rows") for path in found_in(dataset)) == 1000


def test_no_record_is_held_once_the_workers_have_started():
    dataset = Holder(20_000, read_record, records=records(20_000), books=[{"ids": tokens()} for _ in range(20)])
    before = list(map(sys.getrefcount, dataset.records + dataset.books))
    batches = iter(flatload.DataLoader(dataset, num_workers=1))
    assert list(map(sys.getrefcount, dataset.records + dataset.books)) == before and next(batches)


def count_leaves(dataset, index):
    record = dataset.records[index]
    return type(record["ids"]).__base__.__name__, len(torch.utils._pytree.tree_leaves(record))


def test_a_long_list_inside_a_record_stays_a_list(each_means):
    dataset = Holder(300, count_leaves, records=[{"ids": tokens(2000)} for _ in range(300)])
    compare(dataset, sampler=range(4), num_workers=1, consume=list, **each_means)
