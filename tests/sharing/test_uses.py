"""A container is packed only if a worker's code never hands it to anything that could tell a proxy from it."""

import bisect
import functools
import heapq
import json
import random

import numpy as np
import pytest
from sharing_support import N, compare
from support.datasets import Holder, read_record, records
from torch.utils.data import ConcatDataset, Subset

import flatload


def reasons(dataset, **options):
    loader = flatload.DataLoader(dataset, num_workers=1, multiprocessing_context="forkserver", **options)
    return {row.reason for row in loader.explain().rows}


def first(items, *, fallback=None):
    return items[0] if items else fallback


def dump(items):
    return json.dumps(items, default=str)


def locate(dataset, index):
    return dataset.records, index


def read_located(dataset, index):
    rows, key = locate(dataset, index)
    match rows:
        case [_, *_] | dict():
            return rows[key], json.dumps(key)


def catch_a_refusal(dataset, index):
    try:
        return heapq.heapify(dataset.records)
    except TypeError:
        return "skipped"


def rename_and_dump(dataset, index):
    rows, _ = dataset.records if index else None, 0
    dataset.current = rows
    return json.dumps(dataset.current)


def capture(dataset, index):
    match dataset.records:
        case list(rows):
            return json.dumps(rows)


def each_split(dataset, index):
    for name, rows in dataset.splits.items():
        yield json.dumps(name), dataset.use(rows)


class Rows(Holder):
    def __init__(self, read, use=first):
        rows = records(N)
        super().__init__(N, read, records=rows, splits={"train": rows, "name": "a"}, use=use, rng=random.Random())
        self.sizes = np.array(self.records).shape  # Workers don't run this.

    @property
    def rows(self):
        return self.records

    def all_rows(self):
        return self.records

    def save(self):
        return json.dumps(self.records)


@pytest.mark.parametrize(
    "read",
    [
        lambda s, i: (s.records[i], s.records[i : i + 2], len(s.records), i in s.records, s.records.index(i)),
        lambda s, i: [row for row in s.records if row] + list(zip(s.records, enumerate(s.records), strict=True)),
        lambda s, i: (random.choice(s.records), s.rng.choice(s.records), bisect.bisect(s.records, i)),
        lambda s, i: (first(s.records), first(items=s.records), s.use(s.records)),
        lambda s, i: (s.rows[i], s.all_rows()[i], (s.records or [])[i], vars(s)["records"][i]),
        lambda s, i: (s.splits["train"][i], json.dumps(s.splits["name"]), sorted(s.splits)),
        lambda s, i: isinstance(s.records, list) and type(s.records) == list,  # noqa: E721
        lambda s, i: json.dumps(getattr(s.records[i], "field" + i)),
        read_located,
        each_split,
    ],
)
def test_uses_that_a_proxy_serves(read):
    assert reasons(Rows(read)) == {""}


@pytest.mark.parametrize(
    "read",
    [
        lambda s, i: json.dumps(s.records, default=str),
        lambda s, i: json.dumps({"rows": s.records}),
        lambda s, i: json.dumps(s.splits),
        lambda s, i: json.dumps(s.splits.get(i)),
        lambda s, i: json.dumps(vars(s)),
        lambda s, i: json.dumps(getattr(s, "rec" + i)),
        lambda s, i: json.dumps(s.rows),
        lambda s, i: json.dumps(s.all_rows()),
        lambda s, i: s.save(),
        lambda s, i: json.dumps(locate(s, i)[0]),
        lambda s, i: s.use(s.records),
        lambda s, i: dump(items=s.records),
        lambda s, i: type(s.records).__name__,
        lambda s, i: f"{s.records}",
        lambda s, i: np.zeros(3)[s.records],
        lambda s, i: s.records,
        eval("lambda s, i: s.records[i]"),
        catch_a_refusal,
        rename_and_dump,
        capture,
        each_split,
    ],
)
def test_uses_that_may_need_the_real_container(read):
    (reason,) = reasons(Rows(read, use=dump))
    assert ".py may need the real container" in reason or "can't be read" in reason


def test_torchs_own_datasets_only_index_what_they_hold():
    assert reasons(Subset(ConcatDataset([Rows(read_record), Subset(records(N), [0])]), list(range(1000, 9 * N)))) == {
        ""
    }


def test_strings_are_not_packed_if_the_code_compares_by_identity():
    names = [f"{i:0300d}" for i in range(N)]
    assert reasons(Holder(N, lambda s, i: s.names[i] is not None and s.names[i] is not np.nan, names=names)) == {""}
    assert reasons(Holder(N, lambda s, i: [one for one in s.names if one is not s.names[i]], names=names)) != {""}


def look_up(samples, vocabulary):
    return [vocabulary[sample] for sample in samples]


def test_a_container_is_followed_into_a_partial():
    assert reasons(range(9), collate_fn=functools.partial(look_up, vocabulary=dict(enumerate(records(N))))) == {""}
    assert reasons(range(9), collate_fn=functools.partial(dump, records(N))) != {""}


def test_code_that_catches_a_refusal_gives_torchs_batches():
    dataset = Holder(N, catch_a_refusal, records=[f"{i:0300d}" for i in range(N)])
    compare(dataset, (), sampler=[0], num_workers=1, consume=list, multiprocessing_context="forkserver")
