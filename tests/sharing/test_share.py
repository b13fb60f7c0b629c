import collections
import copy
import dataclasses
import functools
import gc
import logging
import operator
import pickle
import random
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


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """share() runs the cycle collector, which would go through all of torch, pandas and pytest each time."""
    gc.freeze()
    yield
    gc.unfreeze()
    gc.collect()  # Later tests count shared memory.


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


def nested():
    coco = types.SimpleNamespace(anns=dict(enumerate(records(100))), ids=list(range(100)), options=["a"])
    splits = {"train": records(100), "val": records(100)}
    dataset = Holder(100, read_record, records=records(100), coco=coco, splits=splits, root="images")
    coco.owner = dataset
    return dataset


def converted(dataset):
    held = {"records": dataset.records, **vars(dataset.coco), "splits": dataset.splits, **dataset.splits}
    return {name for name, value in held.items() if isinstance(value, SharedList | SharedDict)}


@pytest.mark.parametrize(
    ("paths", "covered"),
    [
        ("records", {"records"}),
        ("dataset.records", {"records"}),
        ("coco.anns", {"anns"}),
        ("coco", {"anns", "ids"}),
        ("splits", {"train", "val"}),
        (["splits['val']", "dataset.coco.ids"], {"val", "ids"}),
        (('splits["val"]', "splits.train"), {"train", "val"}),
        ([], set()),
    ],
)
def test_include_and_exclude(paths, covered):
    assert converted(share(nested(), include=paths)) == covered
    assert converted(share(nested(), exclude=paths)) == {"records", "anns", "ids", "train", "val"} - covered


def test_exclude_outranks_include():
    assert converted(share(nested(), include="coco", exclude=iter(["coco.ids", "root"]))) == {"anns"}


@pytest.mark.parametrize("path", ["dataset.records", "dataset.dataset.records", "dataset"])
def test_paths_through_an_attribute_called_dataset(path):
    subset = share(torch.utils.data.Subset(nested(), list(range(100))), exclude=path)
    assert type(subset.dataset.records) is list and type(subset.indices) is SharedList


@pytest.mark.parametrize("argument", ["include", "exclude"])
@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("recrods", ValueError, "'recrods' matches nothing.*Did you mean 'records'"),
        ("anns", ValueError, "Did you mean 'coco.anns'"),
        ("coco.an", ValueError, "Did you mean 'coco.anns'"),
        ("records[3]", ValueError, "'records' as a whole"),
        ("zzz", ValueError, "such as 'records'"),
        ("", ValueError, "matches nothing"),
        (3, TypeError, "as strings, and got a int"),
        ([{}], TypeError, "as strings, and got a list"),
    ],
)
def test_a_bad_path_is_refused_before_anything_changes(argument, path, error, message):
    dataset = nested()
    with pytest.raises(error, match=message):
        share(dataset, **{argument: ["coco.ids", path]})
    assert converted(dataset) == set()


@pytest.mark.parametrize("path", ["records", "samples", "inner.again[0]"])
def test_an_excluded_container_stays_the_real_one_under_all_its_names(path):
    items = records(100)
    held = {"by_name": {i: [i] for i in range(99)} | {"all": items}, "rows": [{"of": items}, *records(99)]}
    inner = types.SimpleNamespace(again=(items,))
    dataset = Holder(100, read_record, records=items, samples=items, inner=inner, other=records(100), **held)
    share(dataset, exclude=path)
    names = [dataset.records, dataset.samples, inner.again[0], dataset.by_name["all"], dataset.rows[0]["of"]]
    assert all(name is items for name in names) and type(dataset.other) is SharedList


def test_it_is_too_late_to_exclude_what_has_been_converted():
    with pytest.raises(ValueError, match=r"earlier call.*Build the dataset again"):
        share(share(nested()), exclude="records")


CACHES = {
    "None": lambda: [None] * 100,
    "dict of None": lambda: dict.fromkeys(range(100)),
    "scattered": lambda: [None if i % 2 else {"i": i} for i in range(100)],
    "filled in order": lambda: records(80) + [None] * 20,
    "empty lists": lambda: [[] for _ in range(100)],
    "zeros": lambda: [0] * 100,
    "flags": lambda: dict.fromkeys(range(100), False),
    "NaN": lambda: [float("nan") for _ in range(100)],
    "array": lambda: np.empty(100, object),
}


@pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)
def test_a_cache_is_left_alone_unless_include_names_it(make, caplog):
    dataset = Holder(100, read_record, records=records(100), decoded=(cache := make()))
    with caplog.at_level(logging.INFO, "flatload"):
        share(dataset)
    assert dataset.decoded is cache and type(dataset.records) is SharedList
    assert "Left dataset.decoded alone: it looks like a cache" in caplog.text
    assert type(share(dataset, include="decoded").decoded).__name__.startswith("Shared")


def test_a_marker_or_a_name_shows_a_cache_and_a_few_missing_values_do_not():
    caches = {"slots": [object()] * 100, "_image_cache": dict(enumerate(records(100)))}
    data = {"labels": [i if i % 4 else None for i in range(100)], "memories": dict(enumerate(range(100)))}
    dataset = share(types.SimpleNamespace(**caches, **data))
    assert all(getattr(dataset, name) is cache for name, cache in caches.items())
    assert [type(dataset.labels), type(dataset.memories)] == [SharedList, SharedDict]


@pytest.mark.parametrize("small", [["a"], ("a", "b"), {"a": [1]}, {"a"}, [], np.array(["a", None])])
def test_include_converts_a_small_container(small):
    shared = share(types.SimpleNamespace(small=small), include="small").small
    assert type(shared).__name__.startswith("Shared") and np.all(shared == small)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ([threading.Lock()], "can't be pickled"),
        (collections.Counter(range(100)), "a Counter may behave differently"),
        ([random.Random(i) for i in range(100)], "RNGs"),
        ([np.random.PCG64(i) for i in range(100)], "RNGs"),
        (np.array([random.Random(i) for i in range(100)]), "RNGs"),
        (np.zeros(100), "no container of Python objects"),
    ],
)
def test_include_warns_of_what_cannot_work(value, reason):
    with pytest.warns(flatload.FlatloadWarning, match=f"value alone although include names it: .*{reason}"):
        assert share(types.SimpleNamespace(value=value), include="value").value is value


WRITES = {
    "list": (lambda: records(100), lambda it: it.append(1)),
    "dict": (lambda: dict(enumerate(range(100))), lambda it: operator.setitem(it, 1, 1)),
    "set": (lambda: set(range(100)), lambda it: it.add(1)),
    "array": (lambda: np.array(records(100)), lambda it: operator.setitem(it, 1, 1)),
    "array.fill": (lambda: np.array(records(100)), lambda it: it.fill(1)),
    "ufunc.at": (lambda: np.arange(100).astype(object), lambda it: np.add.at(it, [1], 1)),
    "series": (lambda: pd.Series(records(100)), lambda it: operator.setitem(it, 1, 1)),
}


def holding(make, **options):
    return share(Holder(1, write_to_each, inner=types.SimpleNamespace(value=make())), **options)


@pytest.mark.parametrize(("make", "write"), WRITES.values(), ids=WRITES)
def test_a_write_names_the_attribute_and_a_remedy_that_works(make, write):
    value = holding(make).inner.value
    for twin in (value, pickle.loads(pickle.dumps(value))):
        with pytest.raises(TypeError, match=r'dataset\.inner\.value is read-only.*exclude="inner\.value"'):
            write(twin)
    write(holding(make, exclude="inner.value").inner.value)


def write_to_each(dataset, index):
    messages = {}
    for name, value in dataset.values.items():
        with pytest.raises(TypeError) as raised:
            WRITES[name][1](value)
        messages[name] = str(raised.value)
    return messages


@pytest.mark.parametrize("kind", [torch.utils.data.DataLoader, flatload.DataLoader])
def test_a_write_in_a_worker_names_the_attribute(kind, start_method):
    dataset = share(Holder(1, write_to_each, values={name: make() for name, (make, _) in WRITES.items()}))
    [[messages]] = kind(dataset, num_workers=1, collate_fn=as_list, multiprocessing_context=start_method)
    assert [name for name in WRITES if f'''exclude="values['{name}']"''' in messages[name]] == list(WRITES)


@dataclasses.dataclass
class Sample:
    path: str

    def __call__(self):
        return self.path


def test_records_that_define_call_are_converted_and_transforms_are_reported(caplog):
    many, few = ([Sample(str(i)) for i in range(count)] for count in (1000, 100))
    with caplog.at_level(logging.INFO, "flatload"):
        dataset = share(types.SimpleNamespace(many=many, few=few, parts=[nested() for _ in range(64)]))
    assert type(dataset.many) is SharedList and dataset.many == many and dataset.few is few
    assert "Left dataset.few alone: its items are callable" in caplog.text
    assert "Left dataset.parts alone: its items are datasets" in caplog.text
    assert type(dataset.parts[5].records) is SharedList
    assert type(share(dataset, include="few").few) is SharedList and dataset.few == few


class Rows(list):
    pass


LARGE = {
    "may behave differently": lambda: Rows(records(40_000)),
    "can't be pickled": lambda: [*records(40_000), threading.Lock()],
    "looks like a cache.*include=": lambda: records(30_000) + [None] * 30_000,
    "are callable.*include=": lambda: [functools.partial(print, *map(str, range(i, i + 60))) for i in range(3000)],
    "A lock can't": lambda: pd.Series([*records(40_000), threading.Lock()]),
}


@pytest.mark.parametrize(("reason", "make"), LARGE.items(), ids=LARGE)
def test_a_large_container_that_stays_unshared_gets_a_warning_unless_it_is_excluded(reason, make):
    dataset = types.SimpleNamespace(rows=(rows := make()), other=records(100))
    with pytest.raises(
        flatload.FlatloadWarning, match=rf'dataset\.rows stays unshared.* MiB.*{reason}.*exclude="rows"'
    ):
        share(dataset)
    assert type(dataset.other) is list
    assert share(dataset, exclude="rows").rows is rows and type(dataset.other) is SharedList


def test_what_costs_nothing_gets_no_warning(recwarn):
    arrays = [np.zeros(1 << 20, np.uint8) for _ in range(64)]
    dataset = share(types.SimpleNamespace(decoded=[None] * 1_000_000, arrays=arrays, rows=Rows(records(100))))
    assert dataset.arrays is arrays and not recwarn
