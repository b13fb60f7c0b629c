"""Records that are stored by column read exactly as their pickles would."""

import collections
import copyreg
import dataclasses
import enum
import fractions
import gc
import itertools
import multiprocessing
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from string import ascii_letters

import numpy as np
import pyarrow
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.oracle import assert_same

import flatload
from flatload import SharedDict, SharedList
from flatload.containers.columns import BlobColumn
from flatload.containers.records import writer
from flatload.containers.records.column import MixedColumn, ShapedColumn
from flatload.ipc.shared_pickle import SharedPickle
from flatload.memory.usage import footprint

Point = collections.namedtuple("Point", "x y")
Split = enum.Enum("Split", "train test", module=__name__)
made = []


@dataclasses.dataclass(frozen=True)
class Sample:
    path: Path
    tags: list


class WithDict:
    pass


@dataclasses.dataclass(slots=True)
class Slotted(WithDict):
    number: int

    @dataclasses.dataclass
    class Nested:
        number: int


@dataclasses.dataclass
class Hooked:
    number: int

    def __setstate__(self, state):
        made.append(state)
        self.number = state["number"] + 1


class WithSetter:
    def __init__(self, number=None):
        self.number = number

    def __reduce__(self):
        return WithSetter, (), self.number, None, None, WithSetter.__init__


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(writer, "_LEAST_BYTES", 1)
    monkeypatch.setattr(writer, "_CHUNK_BYTES", 2048)


def record(n):
    return {"path": f"images/train/{n:09d}.jpg", "label": n % 1000, "box": [n / 3, n / 7, 1 / (n + 1), -n / 9]}


def sized(build):
    gc.collect()
    before, built = footprint().shared, build()
    gc.collect()
    return built, footprint().shared - before


@pytest.mark.parametrize(
    "share",
    [
        SharedList,
        lambda records: flatload.share(types.SimpleNamespace(records=records)).records,
        lambda records: pickle.loads(pickle.dumps(SharedList(records))),
    ],
)
def test_records_take_no_more_than_in_pyarrow(share):
    records = list(map(record, range(40_000)))
    shared, size = sized(lambda: share(records))
    assert size <= pyarrow.array(records).nbytes
    assert shared == records


SHAPES = {
    "a path and a label": lambda n: (f"é\ud800{n}", n // 100),
    "affixes": lambda n: (f"{{0}}/'é\"\n/{'x' * (n % 3)}\ud800.tar.gz", [f"a/folder/{n}"] * (n % 2)),
    "tokens": lambda n: {"ids": list(range(n % 7)), "mask": [1] * (n % 7), "words": ["a", str(n)][: n % 3]},
    "polygons": lambda n: {"segmentation": [[n / 2] * (n % 3 + 1) for _ in range(n % 4)], "crowd": n % 2 == 0},
    "constants": lambda n: {"zero": 0.0, "sign": -0.0 if n == 250 else 0.0, "none": None, "empty": [], "": ""},
    "widening": lambda n: {"number": 2 ** (n // 5), "bytes": bytes(n % 3)},
    "a row of JSON": lambda n: [str(n), n, {"a key's name\n": (n, n / 2)}],
    "often None": lambda n: {"first": n if n % 2 else None, "second": [n, n / 2][: n % 3], "by id": {n: n}},
    "a named tuple": lambda n: Point(n, [n]),
    "a dataclass": lambda n: Sample(Path("images") / str(n), [Split.train, fractions.Fraction(n, 7)]),
    "slots and nested classes": lambda n: (Slotted(n), Slotted.Nested(n), int),
    "arrays": lambda n: {"cls": np.full((n % 3, 1), n, "f4"), "xy": np.ones((2, 3), "f4").T, "n": np.int16(n)},
    "tensors": lambda n: {"box": torch.full((n % 3, 4), n / 2, dtype=torch.bfloat16)},
}


@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_exact_types_in_every_way_of_reading(make, any_size):
    items = list(map(make, range(300)))
    shared = SharedList(items)
    assert isinstance(shared._column, ShapedColumn)
    for copy in (shared, pickle.loads(pickle.dumps(shared)), SharedPickle.dump(shared, ForkingPickler).load()):
        assert_same([list(copy), copy[-1], copy[-300]], [items, items[-1], items[0]])
        assert repr(list(copy)) == repr(items)
        for outside in (300, -301, 10**30):
            with pytest.raises(IndexError, match="list index out of range"):
                copy[outside]


def test_a_common_folder_and_extension_are_stored_once():
    folder = "/a/long/way/down" * 8
    items = [(f"{folder}/{n}.jpg", n) for n in range(40_000)]
    shared, size = sized(lambda: SharedList(items))
    assert size < 20 * len(items) and shared == items


@pytest.mark.parametrize("odd", ["", "images/train/", ".jpg", "images/val/1.jpg", "images/train/1.png", "/train/.jpg"])
def test_a_string_without_the_common_affixes(odd, any_size, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_SAMPLED", 16)
    items = list(map(record, range(2000)))
    items[1]["path"], items[2]["path"] = odd, "images/train/.jpg"
    shared = SharedList(items)
    assert [len(part) for part in shared._column.parts] == [1999, 1]
    assert shared == items


ODD = [
    None,
    {**record(1), "label": True},
    {**record(1), "label": 1.0},
    {**record(1), "label": 2**63},
    {**record(1), "label": np.int64(1)},
    {**record(1), "box": (1.0, 2.0, 3.0, 4.0)},
    {**record(1), "box": [1.0, 2, 3.0, 4.0]},
    {**record(1), "box": {1.0}},
    {**record(1), "path": b"bytes"},
    {**record(1), "extra": bytes(100_000)},
    dict(reversed(record(1).items())),
    collections.OrderedDict(record(1)),
    collections.defaultdict(list, record(1)),
]


def test_odd_records_among_several_shapes(any_size):
    items = [*map(record, range(600)), *(Point(n, "a") for n in range(600))]
    for place, odd in enumerate(ODD):
        items.insert(90 * place, odd)
    shared = SharedDict((str(n), item) for n, item in enumerate(items))
    assert isinstance(shared._column, MixedColumn)
    assert [len(part) for part in shared._column.parts if isinstance(part, ShapedColumn)][:2] == [600, 600]
    for copy in (shared, pickle.loads(pickle.dumps(shared))):
        assert repr(list(copy.values())) == repr(items)


atoms = [st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.binary(max_size=3)]
strategies = st.recursive(
    st.sampled_from([*atoms, st.one_of(atoms), st.floats().map(np.float64)]),
    lambda inner: st.one_of(
        inner.map(lambda one: st.lists(one, max_size=3)),
        st.lists(inner, max_size=3).map(lambda some: st.tuples(*some)),
        st.dictionaries(st.sampled_from(["a", "b", 1, 1.0]), inner, max_size=3).map(st.fixed_dictionaries),
        st.tuples(inner, inner).map(lambda two: st.builds(Point, *two)),
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.data())
def test_any_records(data):
    common, rare = (data.draw(st.lists(data.draw(strategies), min_size=1, max_size=5)) for _ in range(2))
    items = [{"a long name, worth saving": one} for one in [*itertools.islice(itertools.cycle(common), 80), *rare]]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_LEAST_BYTES", 1)
        patch.setattr(writer, "_CHUNK_BYTES", 1024)
        shared = SharedList(items)
    assert repr(list(shared)) == repr(list(pickle.loads(pickle.dumps(shared)))) == repr(items)


def test_a_part_that_a_record_holds_twice_stays_one_object(any_size):
    items = [{"first": [n], "second": [n], "array": np.ones(1), "other": np.ones(1)} for n in range(300)]
    items[5]["second"], items[6]["other"] = items[5]["first"], items[6]["array"]
    items[7]["first"].append(items[7])
    shared = SharedList(items)
    assert [len(part) for part in shared._column.parts] == [297, 3]
    five, six, seven = shared[5:8]
    assert five["first"] is five["second"] and six["other"] is six["array"] and seven["first"][1] is seven


def test_each_read_is_a_fresh_mutable_copy(any_size):
    shared = SharedList({"box": [1], "empty": [], "array": np.zeros(200), "nan": float("nan")} for _ in range(300))
    assert isinstance(shared._column, ShapedColumn)
    first = shared[0]
    first["box"].append(2), first["empty"].append(2), first["array"].fill(1)
    assert repr(shared[0]) == repr({"box": [1], "empty": [], "array": np.zeros(200), "nan": float("nan")})
    assert shared[0]["nan"] is not first["nan"]


def test_a_generator_may_change_the_record_that_it_yielded(any_size):
    reused = {"number": 0}
    assert SharedList(reused.update(number=n) or reused for n in range(300)) == [{"number": n} for n in range(300)]


def test_the_users_code_runs_only_when_a_record_is_read(any_size):
    made.clear()
    shared = pickle.loads(pickle.dumps(SharedList(map(Hooked, range(300)))))
    assert isinstance(shared._column, ShapedColumn) and not made
    assert shared[7] == Hooked(8) and made == [{"number": 7}]


def test_a_state_that_a_function_sets_is_not_lost(any_size):
    assert [one.number for one in SharedList(map(WithSetter, range(300)))] == list(range(300))


def test_a_class_that_has_gone_fails_only_its_own_records(any_size, monkeypatch):
    saved = pickle.dumps(SharedList(Slotted(n) if n % 2 else record(n) for n in range(300)))
    monkeypatch.delattr(sys.modules[__name__], "Slotted")
    shared = pickle.loads(saved)
    assert shared[0] == record(0)
    with pytest.raises(AttributeError, match="Slotted"):
        shared[1]


def test_a_class_that_is_defined_again_is_used_from_then_on(any_size, monkeypatch):
    shared = SharedList(Point(n, n) for n in range(300))
    assert type(shared[0]) is Point
    monkeypatch.setattr(sys.modules[__name__], "Point", collections.namedtuple("Point", "x y"))
    assert type(shared[0]) is Point


def test_a_string_that_a_record_repeats_is_not_multiplied(any_size):
    items = [{"a name worth saving": [str(n)]} for n in range(5000)]
    items[1234] = {"a name worth saving": ["x" * 5000] * 5000}
    shared, size = sized(lambda: SharedList(items))
    assert size < 1 << 20 and shared == items


def test_records_that_are_cycles_are_freed_as_they_are_stored(any_size):
    items = [{"a name worth saving": [n]} for n in range(5000)]
    for item in items[::2]:
        item["a name worth saving"].append(item)
    gc.collect()
    gc.disable()
    try:
        assert isinstance(SharedList(items)._column, MixedColumn)
        assert gc.collect() < 2000
    finally:
        gc.enable()


def test_a_class_with_an_extension_code(any_size):
    copyreg.add_extension(__name__, "Point", 241)
    try:
        shared = SharedList(Point(n, pickle.STACK_GLOBAL) for n in range(300))
        assert type(shared[3]) is type(pickle.loads(pickle.dumps(Point(1, 2)))) is Point
    finally:
        copyreg.remove_extension(__name__, "Point", 241)


@pytest.mark.parametrize(
    "make",
    [lambda n: [n % 200] * 500 + [2**40], lambda n: {row: dict.fromkeys(ascii_letters, n / 2) for row in "abcdefgh"}],
)
def test_records_that_would_not_shrink_or_are_very_wide_stay_pickles(make):
    assert isinstance(SharedList(map(make, range(300)))._column, BlobColumn)


def test_a_worker_reads_them(start_method):
    shared = SharedList(Point(n, record(n)) for n in range(5000))
    assert isinstance(shared._column, ShapedColumn)
    with multiprocessing.get_context(start_method).Pool(1) as pool:
        assert pool.apply(SharedList.__getitem__, (shared, 4321)) == Point(4321, record(4321))
