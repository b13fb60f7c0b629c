import collections
import copy
import functools
import logging
import threading
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from support.datasets import Holder, as_list, read_record, records
from support.oracle import assert_same

import flatload
from flatload import SharedDict, SharedList, SharedSet, share
from flatload.objects import walk


def test_converts_in_place_and_keeps_aliases():
    items = records(100)
    inner = types.SimpleNamespace(
        again=(items,), ids=set(range(100)), groups=collections.defaultdict(list, enumerate(items))
    )
    dataset = Holder(100, read_record, records=items, inner=inner, options=["a", "b"], sizes=tuple(range(100)))
    assert share(dataset) is dataset
    assert [type(dataset.records), type(inner.groups), type(inner.ids)] == [SharedList, SharedDict, SharedSet]
    assert inner.again[0] is dataset.records
    assert dataset.records == items and inner.groups[7] == items[7] and inner.groups["absent"] == []
    assert dataset.sizes == tuple(range(100)) and type(dataset.options) is list


class Note:
    def __init__(self, text):
        self.text = text


def test_any_picklable_items_and_the_originals_are_freed():
    dataset = Holder(100, read_record, records=[Note(str(i)) for i in range(100)], rows=list(torch.eye(100)))
    watched = [weakref.ref(dataset.records[5]), weakref.ref(dataset.rows[5])]
    share(dataset)
    assert [reference() for reference in watched] == [None, None]
    assert dataset.records[5].text == "5" and torch.equal(dataset.rows[5], torch.eye(100)[5])


def test_sharing_twice_changes_nothing():
    dataset = share(Holder(100, read_record, records=records(100)))
    first = dataset.records
    assert share(dataset).records is first


def test_workers_read_it(start_method):
    dataset = share(Holder(3000, read_record, records=records(3000)))
    for kind in (torch.utils.data.DataLoader, flatload.DataLoader):
        assert list(kind(dataset, 3000, num_workers=1, collate_fn=as_list, multiprocessing_context=start_method)) == [
            records(3000)
        ]


@pytest.mark.parametrize("key", [3, -1, (4, 1), slice(2, 9, 3), [1, 5], (slice(None), 0), np.arange(50) % 7 == 0])
def test_object_arrays(key):
    array = np.array([[f"a{i}", {"i": i}] for i in range(50)], dtype=object)
    shared = share(types.SimpleNamespace(array=array)).array
    assert not isinstance(shared, np.ndarray) and shared.shape == array.shape
    assert_same(shared[key], array[key])
    assert shared.tolist() == array.tolist()


def frame():
    paths = pd.Series([f"p{i}" if i % 9 else None for i in range(100)], dtype=object)
    return pd.DataFrame({"path": paths, "box": [[i, i] for i in range(100)], "label": np.arange(100) % 3})


@pytest.mark.parametrize(
    "read",
    [
        lambda df: df.iloc[7].to_dict(),
        lambda df: [df.loc[8, "path"], df.at[8, "box"], df["box"][3], df.path.iloc[-2], df.path.values[4]],
        lambda df: df[df.label == 1].path.tolist(),
        lambda df: df[df.path == "p5"].label.tolist(),
        lambda df: df.sample(5, random_state=0).reset_index(drop=True).to_dict("records"),
        lambda df: df.path.isna().tolist(),
        lambda df: df.path.dropna().str.upper().tolist(),
        lambda df: df.box.map(len).tolist(),
        lambda df: df.groupby("label").path.count().tolist(),
        lambda df: [tuple(row) for row in df.itertuples()],
        lambda df: pd.concat([df, df]).box.tolist(),
        lambda df: df.dropna().sort_values("path").label.tolist(),
        lambda df: df.to_numpy()[3].tolist(),
        lambda df: copy.deepcopy(df).box.tolist(),
    ],
)
def test_dataframes_stay_dataframes(read):
    shared = share(types.SimpleNamespace(df=frame())).df
    assert type(shared) is pd.DataFrame and object not in list(shared.dtypes)
    assert_same(read(shared), read(frame()))


@pytest.mark.parametrize("bare", [[1], {"a": 1}, {1}, (1,), np.zeros(1), frame()])
def test_a_bare_container_is_refused(bare):
    with pytest.raises(flatload.FlatloadError, match="SharedList"):
        share(bare)


class Interrupts:
    def __reduce__(self):
        raise KeyboardInterrupt


def test_a_failure_half_way_through_replacing_puts_the_originals_back(monkeypatch):
    def assign(store, key, value):
        if key == "later" and isinstance(value, SharedList):
            assert isinstance(dataset.records, SharedList)
            raise KeyboardInterrupt
        store[key] = value

    dataset = Holder(100, read_record, records=records(100), later=records(100))
    before = dict(vars(dataset))
    monkeypatch.setattr(walk, "assign", assign)
    with pytest.raises(KeyboardInterrupt):
        share(dataset)
    assert all(vars(dataset)[name] is value for name, value in before.items())


def test_a_failure_while_packing_leaves_the_dataset_untouched():
    dataset = Holder(100, read_record, records=records(100), later=[*records(9999), Interrupts()])
    before = dict(vars(dataset))
    with pytest.raises(KeyboardInterrupt):
        share(dataset)
    assert all(vars(dataset)[name] is value for name, value in before.items())


def test_it_logs_what_it_did_and_why(caplog):
    bound = records(100)
    held = {"locks": [threading.Lock() for _ in range(100)], "bound": bound, "get": bound.__getitem__}
    transforms = [functools.partial(pow, i) for i in range(100)]
    dataset = Holder(100, read_record, records=records(100), transforms=transforms, **held)
    with caplog.at_level(logging.INFO, "flatload"):
        share(dataset)
    assert "Shared dataset.records: 100 items" in caplog.text
    assert "Left dataset.locks alone: A lock can't be shared, because it can't be pickled" in caplog.text
    assert "Left dataset.bound alone" in caplog.text
    assert dataset.transforms is transforms
