"""A container that copies on read can't be told from an ordinary one. Plain Python is the oracle."""

import collections
import copy
import dataclasses
import datetime
import decimal
import gc
import heapq
import json
import operator
import os
import pathlib
import pickle
import random
import subprocess
import sys
import threading
import types
import uuid
import weakref

import numpy as np
import pytest
from native_support import in_a_fork

from flatload.memory.segment import Segment
from flatload.memory.usage import private_bytes
from flatload.sharing import copy_on_read

native = pytest.importorskip("flatload.sharing._copy_on_read")
needs_layouts = pytest.mark.skipif(not native.KNOWN_PYTHON, reason="this Python is newer than the extension")
Pair = collections.namedtuple("Pair", "left right")


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


class Both(Slotted):
    pass


class Table(dict):
    pass


class Row(list):
    pass


class Point(tuple):
    pass


class Closing:
    def __del__(self):
        pass


@dataclasses.dataclass(frozen=True)
class Frozen:
    a: object


VALUES = complex | pathlib.Path | decimal.Decimal | uuid.UUID | datetime.date | datetime.time
INSTANCES = [Plain, Slotted, Both, Table, Row, Point, Closing, types.SimpleNamespace]


def atom(draw):
    number = draw.randrange(10**6)
    return draw.choice(
        [None, True, 7, number, -(number << 70), number / 3, f"s{number}", f"é☃{number}", f"\U0001f600{number}",
         str(number).encode(), np.float32(number), np.arange(number % 5 + 1), np.zeros((3, 4))[1:, ::2], (),
         {number * k for k in range(number % 30)}, frozenset([f"s{number}", (number, 0.5)]), complex(number, 1),
         pathlib.Path(f"/data/{number}.jpg"), decimal.Decimal(-number) / 7, uuid.UUID(int=number << 90),
         datetime.datetime.fromtimestamp(number, datetime.timezone(datetime.timedelta(hours=number % 9))),
         datetime.date.fromordinal(number + 1), datetime.time(number % 24, fold=1), np.datetime64(number, "s")]
    )  # fmt: skip


def build(draw, depth, pool):
    """A random graph. `pool` has earlier objects, which make aliases, and cycles once they are written to."""
    if pool and draw.random() < 0.05:
        return draw.choice(pool)
    if depth <= 0 or draw.random() < 0.2:
        return atom(draw)
    parts = [build(draw, depth - 1, pool) for _ in range(draw.randrange(4))]
    kind = draw.choice([list, list, dict, dict, tuple, Pair, Frozen, collections.OrderedDict, *INSTANCES])
    if kind in (dict, Table, collections.OrderedDict):
        made = kind((draw.choice(["a", f"key {i}", 1000 + i, (i,)]), part) for i, part in enumerate(parts))
    elif kind in (list, tuple, Row, Point):
        made = kind(parts)
    elif kind in (Pair, Frozen):
        made = Pair(parts, 0.5) if kind is Pair else Frozen(parts)
    else:
        made = kind()
    for name in draw.sample("abc", draw.randrange(4)) if kind in INSTANCES else ():
        setattr(made, name, build(draw, depth - 1, pool))
    if kind is Plain and draw.random() < 0.3:
        made.a = [draw.choice([weakref.ref(made), made, *parts[:1]])]
    if kind is Plain and draw.random() < 0.3:
        vars(made)  # It moves the attributes from an array of values to a dict.
    if draw.random() < 0.1:
        pool.append(made)
    return made


def children(value):
    """Each way into an object, with what is there."""
    found = []
    if isinstance(value, VALUES):
        return found
    if isinstance(value, dict):
        found += [(("item", key), item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        found += [(("item", position), item) for position, item in enumerate(value)]
    if isinstance(value, Slotted):
        found += [(("attribute", name), getattr(value, name)) for name in "abc" if hasattr(value, name)]
    return found + [(("attribute", name), item) for name, item in getattr(value, "__dict__", {}).items()]


def describe(value, seen):
    """Types, values, order and which objects are one and the same."""
    if isinstance(value, int | float | str | bytes | np.generic | None | VALUES) or (
        type(value) is tuple and not value
    ):
        return repr(value)
    for position, earlier in enumerate(seen):
        if earlier is value:
            return position
    seen.append(value)
    if isinstance(value, np.ndarray):
        return value.tolist(), value.strides, value.dtype.str, value.flags.owndata, value.flags.writeable
    if type(value) is weakref.ref:
        return next((position for position, earlier in enumerate(seen) if earlier is value()), None)
    inside = (
        list(value)
        if isinstance(value, set | frozenset)
        else [(way, describe(part, seen)) for way, part in children(value)]
    )
    return value.__class__.__name__, inside


def write(draw, value, new):
    if isinstance(value, np.ndarray) and value.flags.writeable:
        draw.choice(
            [
                lambda: value.fill(3),
                lambda: value.setflags(write=False),
                lambda: value.resize(value.size) if value.flags.owndata else None,
            ]
        )()
    elif isinstance(value, Plain | Slotted | types.SimpleNamespace):
        name = draw.choice("abc")
        if draw.random() < 0.2 and hasattr(value, name):
            delattr(value, name)
        elif type(value) is Plain and draw.random() < 0.2:
            value.__class__ = Closing
        else:
            setattr(value, name, new)
    elif isinstance(value, set):
        draw.choice([value.pop if value else value.clear, lambda: value.update(range(999, 9999, 777))])()
    elif isinstance(value, list):
        draw.choice([lambda: value.append(new), value.reverse, value.clear, lambda: value.insert(0, new)])()
    elif isinstance(value, dict) and value:
        key = draw.choice(list(value))
        value[draw.choice([key, "renamed"])] = value.pop(key) if draw.random() < 0.5 else new


def index_of(*holders):
    return copy_on_read.index_slots(holders, copy_on_read.size_of_index(holders))


def story(seed, kind, lending):
    """What a random dataset sees, as it reads, keeps and changes records."""
    draw, pool, seen, held = random.Random(seed), [], [], []
    records = [build(draw, draw.choice([1, 3, 4]), pool) for _ in range(30)]
    for _ in range(50):
        records[0] = [records[0]]
    keys = (
        [*range(30)] if kind in (list, tuple, Row) else [draw.choice([i * 999, f"k{i}", (i, "t")]) for i in range(30)]
    )
    container = kind(records) if kind in (list, tuple, Row) else kind(zip(keys, records, strict=True))
    others = [records[::2], dict(enumerate(records[::3])), [records[i : i + 3] for i in range(0, 15, 2)], pool[::2]]
    others = [other for other in others if draw.random() < 0.6] + [collections.deque(records[::11])]
    del records, pool
    if lending:
        copy_on_read.use_index(index_of(container, *others[:-1]))
        for one in (container, *others[:-1]):
            copy_on_read.start(one, 1 << 30)
    for _ in range(300):
        action, key = draw.random(), draw.choice(keys)
        part = container.get(key) if isinstance(container, dict) and action < 0.3 else container[key]
        if draw.random() < 0.3 and (other := draw.choice([container, *others])):
            values = other.values() if isinstance(other, dict) else other
            part = draw.choice(other[-3:] if isinstance(other, list) and draw.random() < 0.5 else [*values])
        while draw.random() < 0.6 and (inside := children(part)):
            part, inside = draw.choice(inside)[1], None
        if action < 0.5:
            seen.append(describe(part, []))
        elif action < 0.6:
            held.append(part)
        elif action < 0.65:
            held.clear()
        elif action < 0.8:
            write(draw, draw.choice([part, *held]), draw.choice([atom(draw), 1.0, *held]))
        elif action < 0.83 and kind is not tuple:
            container[key] = draw.choice([build(draw, 2, []), part, container[draw.choice(keys)]])
        elif action < 0.84 and kind is not tuple:
            draw.shuffle(container) if isinstance(container, list) else container.update({key: container.pop(key)})
        elif lending:
            part = None
            copy_on_read.end_batch(8)
        part = None
        if action > 0.99:
            gc.collect(0)
    return seen, describe([container, held, others[:-1], list(others[-1])], [])


@pytest.mark.parametrize("kind", [list, tuple, dict, collections.OrderedDict, Row, Table])
@in_a_fork
def test_random_graphs_read_and_change_as_in_plain_python(kind):
    for seed in range(int(os.environ.get("FLATLOAD_TEST_SEEDS", 12))):
        assert story(seed, kind, lending=True) == story(seed, kind, lending=False), f"seed {seed}"


def instance(kind, number):
    made = kind()
    made.b, made.a = [number / 2], f"name {number}"
    return made


def with_parent(record, refer):
    record.c = [refer(record)]
    return record


SHAPES = {
    "dict": lambda i: {"name": f"name {i}", "box": [i / 2, i / 3], "id": i + 1000},
    "namedtuple": lambda i: Pair(f"name {i}", (i / 2, np.float32(i))),
    "instance": lambda i: instance(Plain, i),
    "slots": lambda i: instance(Slotted, i),
    "namespace": lambda i: instance(types.SimpleNamespace, i),
    "dict subclass": lambda i: instance(Table, i),
    "tuple subclass": lambda i: instance(lambda: Point([i / 2]), i),
    "frozen": lambda i: Frozen([i / 2]),
    "array": lambda i: [np.full(3, i), np.full(4, i).reshape(2, 2), f"name {i}"],
    "set": lambda i: [{1000 + i * k for k in range(1, 9)}, {f"name {i}"}],
    "values": lambda i: (
        decimal.Decimal(i) / 3,
        uuid.UUID(int=i << 80),
        datetime.datetime.fromisoformat(f"2020-01-01T00:00:00.{i:06d}+02:00"),
    ),
    "weak parent": lambda i: with_parent(instance(Plain, i), weakref.ref),
    "strong parent": lambda i: with_parent(instance(Plain, i), lambda parent: parent),
    "part twice": lambda i: [[i / 2, f"name {i}"]] * 2,
}


def read_all(value, depth=4):
    parts = value if type(value) is set else [part for _, part in children(value)]
    return sum(read_all(part, depth - 1) for part in parts if depth) + 1


@in_a_fork
def check_shape(shape, keyed):
    @in_a_fork
    def check(lending, least, most):
        gc.freeze()
        if lending:
            copy_on_read.start(records)
        before = private_bytes(os.getpid())
        for number in range(0, count, 7):
            read_all(records[number * step])
            if lending and number % 700 == 0:
                assert native.end_batch(100) == 0
        assert least < (private_bytes(os.getpid()) - before) / count < most, (shape, keyed)

    count, step = 30_000, 1001 if keyed else 1
    records = {i * step: SHAPES[shape](i) for i in range(count)} if keyed else list(map(SHAPES[shape], range(count)))
    check(True, 0, 80)  # Its slot, which is 8 or 24 bytes, and the interpreter's own pages.
    check(False, 120, 2000)


@needs_layouts
@pytest.mark.slow
@pytest.mark.skipif("PYTHONMALLOC" in os.environ, reason="another allocator has pages of its own")
def test_reading_copies_no_page_of_a_record():
    # In a fresh heap, where the records don't lie between pytest's own objects.
    code = "import test_copy_on_read as t; [t.check_shape(shape, keyed) for shape in t.SHAPES for keyed in (0, 1)]"
    subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), check=True)


def is_lent(container, key):
    """Whether reading gives a copy. `object.__repr__` shows the real address."""
    record = container[key]
    return f"{id(record):#x}" not in object.__repr__(record)


@needs_layouts
@in_a_fork
def test_a_record_is_copied_only_if_all_its_holders_are_known():
    whole = [{"id": 1000 + i, "box": [i / 2]} for i in range(600)]
    split, by_id = whole[:500], {record["id"]: record for record in whole}
    groups, queue = {k: whole[k::100] for k in range(100)}, collections.deque(whole[:10])
    gc.unfreeze()
    index = index_of(*copy_on_read.find_holders([copy_on_read.Sample.of(split, 500, 0)], []))
    assert {id(holder) for holder in index.holders} == {id(whole), id(split), id(by_id), id(groups)}
    copy_on_read.use_index(index)
    copy_on_read.start(split)
    assert [is_lent(split, i) for i in (9, 10)] == [False, True] and queue[9] is split[9]
    assert split[10] is whole[10] is by_id[1010] is groups[10][0] and split[10]["id"] is list(by_id)[10]
    groups[10][0]["box"].append("written")
    assert native.end_batch(8) == 0 and whole[10]["box"] == [5.0, "written"]


@pytest.mark.parametrize(
    "read",
    [
        lambda rows: rows[2:6],
        lambda rows: rows[5:1:-1],
        lambda rows: [row for row, _ in zip(rows, "abcd", strict=False)],
    ],
)
@in_a_fork
def test_slices_and_iteration_lend(read):
    rows = [[i / 2] for i in range(100)]
    copy_on_read.start(rows)
    held = read(rows)
    assert native.end_batch(8) == len(held) == 4


@needs_layouts
@in_a_fork
def test_iterating_a_dict_lends():
    table = {f"key {i}": [i / 2] for i in range(10)}
    del table["key 3"]
    copy_on_read.start(table)
    held = list(table.values())
    assert native.end_batch(8) == 9
    held = list(table.items())
    assert native.end_batch(8) == 2 * len(held) == 18


@in_a_fork
def test_nothing_is_kept_for_a_record_that_was_changed():
    rows = [
        {"a": instance(Plain, i), "b": {i + 0.5}, "c": np.zeros(4), "d": pathlib.Path(f"a/{i}.jpg")} for i in range(9)
    ]
    copy_on_read.start(rows)
    for row in rows:
        row["a"].b.append(row["a"].a), row["b"].add(7), row["c"].resize(2, 2), os.fspath(row["d"])
        row["a"].new, row["e"] = row.pop("b"), [1]
    del row
    assert native.end_batch(8) == 0
    assert vars(rows[8]["a"]) == {"b": [4.0, "name 8"], "a": "name 8", "new": {8.5, 7}}
    assert list(rows[8]) == ["a", "c", "d", "e"] and rows[8]["c"].shape == (2, 2)


@in_a_fork
def test_copies_that_the_dataset_holds_on_to_are_bounded():
    rows, cache = [[i / 2] for i in range(50_000)], []
    copy_on_read.start(rows)
    for start in range(0, 50_000, 100):
        cache += rows[start : start + 100]
        kept = native.end_batch(100)
    assert 1000 < kept < 4000
    cache.clear()
    assert min(native.end_batch(1) for _ in range(1000)) == 0 and is_lent(rows, 0)


@in_a_fork
def test_a_record_that_is_mostly_held_elsewhere_is_passed_whole():
    tags = [f"tag {i}" for i in range(100)]
    rows, queue = [tags[:50], [[0.5] * 50, tags[99]]], collections.deque(tags)
    copy_on_read.start(rows)
    assert [is_lent(rows, 0), is_lent(rows, 1)] == [False, True] and rows[1][1] is queue[99]


@in_a_fork
def test_one_batch_does_not_hold_copies_of_everything():
    rows = [[i + k / 2 for k in range(500)] for i in range(2000)]
    copy_on_read.start(rows)
    held = list(rows)
    assert 0 < native.end_batch(8) < len(held) / 10


@in_a_fork
def test_large_copies_that_are_held_in_turn_do_not_add_up():
    rows = [[i + k / 2 for k in range(8000)] for i in range(40)]
    copy_on_read.start(rows)
    assert all(f"{id(row):#x}" not in object.__repr__(row) for row in rows)


@in_a_fork
def test_a_number_stays_itself_while_it_is_held_or_moved():
    rows = [[i + 0.5, -1000 - i, 2**70 + i] for i in range(3)]
    known = list(map(id, list.__getitem__(rows, 0)))
    copy_on_read.start(rows)
    real, whole, _ = rows[0]
    del _
    assert native.end_batch(8) == 1 and rows[0][0] is real and rows[0][1] is whole
    assert list(map(id, rows[0])) == known
    rows[1].append(rows[2].pop(0)), rows[0].reverse()
    del real, whole
    assert min(native.end_batch(8) for _ in range(3)) <= 1 and list(map(id, rows[0])) == known[::-1]
    assert rows == [[2**70, -1000, 0.5], [1.5, -1001, 2**70 + 1, 2.5], [-1002, 2**70 + 2]]


@in_a_fork
def test_after_a_scan_only_records_with_parts_are_lent():
    rows = [[0.5 + i] if i % 2 else 0.5 + i for i in range(40_000)]
    copy_on_read.start(rows)
    assert is_lent(rows, 0) and native.end_batch(1) == 0
    assert sum(1 for _ in rows) and native.end_batch(1) == 0
    assert [is_lent(rows, 0), is_lent(rows, 1)] == [False, True]


@pytest.mark.parametrize(
    "make", [lambda: float("nan"), object, lambda: (np.float32("nan"),), lambda: Frozen(float("nan"))]
)
@in_a_fork
def test_a_part_of_a_key_keeps_its_hash(make):
    rows = [{"site": i, "age": make(), "more": [0.5] * 200} for i in range(10)]
    keys = [(row["site"], row["age"]) for row in rows]
    groups = dict.fromkeys(keys)
    copy_on_read.use_index(index_of(rows, keys))
    copy_on_read.start(rows)
    assert all((row["site"], row["age"]) in groups for row in rows)


@in_a_fork
def test_another_container_of_the_same_type_does_not_lend():
    rows = Row([[0.5]])
    copy_on_read.start(rows)
    other = list.__new__(type(rows))
    other.append([1.5])
    assert not is_lent(other, 0) and type(type(rows).__new__(type(rows))) is Row


@in_a_fork
def test_slots_that_get_new_memory_at_the_same_address_keep_their_items():
    numbers = list(
        range(1000, 5_001_000)
    )  # glibc maps so large an array by itself, and again in the gap that it leaves.
    copy_on_read.save_slots(numbers, (file := Segment.create("slots")).fd)
    copy_on_read.mirror_slots(numbers, file.fd)
    spare = numbers.copy()
    copy_on_read.start(numbers)
    numbers.clear(), numbers.extend(spare), spare.clear()
    for _ in range(2):
        assert all(numbers[i] == i + 1000 for i in range(0, 5_000_000, 9000))
        native.end_batch(1000)


@pytest.mark.parametrize("kind", [list, dict])
@in_a_fork
def test_the_pages_of_slots_are_given_back(kind):
    numbers = list(range(1000, 1_001_000))
    container = numbers if kind is list else {number: number / 2 for number in numbers}
    if not (size := copy_on_read.size_of_slots(container)):
        return  # This allocator isn't glibc's.
    copy_on_read.save_slots(container, (file := Segment.create("slots")).fd)

    @in_a_fork
    def read():
        copy_on_read.mirror_slots(container, file.fd)
        copy_on_read.start(container)
        container[500_000], before = "written", private_bytes(os.getpid())
        for key in range(1000, 1_000_000, 100):
            assert container[key] == ("written" if key == 500_000 else key + 1000 if kind is list else key / 2)
            key % 5000 or native.end_batch(50)
        assert private_bytes(os.getpid()) - before < 0.7 * size
        container.extend(range(1_000_000)) if kind is list else container.update(dict.fromkeys(range(-999_999, 0)))
        for key in range(1000, 100_000, 100):
            assert container[key] == (key + 1000 if kind is list else key / 2)
            native.end_batch(1)

    read()


@needs_layouts
@in_a_fork
def test_id_and_hash_are_those_of_the_original():
    records = [instance(Plain, i) for i in range(100)]
    expected, bound_early = [(id(one), id(one.b), id(one.a), hash(one)) for one in records], id
    copy_on_read.start(records)
    for _ in range(2):
        for i, known in enumerate(expected):
            assert (id(records[i]), bound_early(records[i].b), id(records[i].a), hash(records[i])) == known
            assert object.__repr__(records[i]) != f"<{__name__}.Plain object at {known[0]:#x}>"
        assert native.end_batch(8) == 0
    fresh = [Plain() for _ in range(100)]
    assert not {id(one) for one in fresh} & {known[0] for known in expected}


@in_a_fork
def test_a_record_that_is_weakly_held_or_has_a_finalizer_stays_one_object():
    records = [Plain(), Plain(), Closing()]
    early = weakref.ref(records[0])
    copy_on_read.start(records)
    late = weakref.ref(records[1])
    assert records[2] is not None and native.end_batch(8) == 0
    assert early() is records[0] and late() is records[1]


@in_a_fork
def test_a_record_that_is_replaced_is_freed():
    class Marker(set):
        pass

    records, markers = [None] * 1000, []
    copy_on_read.start(records)
    for step in range(5000):
        records[step % 10] = {"array": np.ones(4), "marker": Marker()}
        markers.append(weakref.ref(records[step % 10]["marker"]))
        records[step % 10]["changed"] = True
        native.end_batch(8)
    assert sum(marker() is not None for marker in markers) < 200


@in_a_fork
def test_an_array_outlives_the_record_that_it_was_taken_from():
    records = [{"array": np.arange(1000)}]
    copy_on_read.start(records)
    kept = records[0].pop("array")
    records[0] = None
    for _ in range(3):
        native.end_batch(8)
        np.zeros(1000, int)
    assert kept.tolist() == list(range(1000))


@in_a_fork
def test_an_array_that_is_given_new_memory_does_not_free_the_originals():
    records = [np.arange(100_000), [np.array([None, []], object)]]
    copy_on_read.start(records)
    records[0].__setstate__(np.ones(3).__reduce__()[2])
    records[1][0].__setstate__(np.ones(3).__reduce__()[2])
    assert records[0].tolist() == records[1][0].tolist() == [1, 1, 1]
    records[:] = None, None
    assert native.end_batch(8) == 0


@in_a_fork
def test_a_file_that_is_taken_out_of_a_record_is_closed(tmp_path):
    records = [{"file": open(tmp_path / "log", "w")}]  # noqa: SIM115
    copy_on_read.start(records)
    records[0]["file"].write("flushed")
    records[0]["file"] = None
    assert (tmp_path / "log").read_text() == "flushed"


@in_a_fork
def test_records_that_the_worker_makes_into_cycles_do_not_pile_up():
    records, made = [None] * 10, []
    copy_on_read.start(records)
    for _ in range(500):
        records[0] = Plain()
        records[0].itself = records[0]
        made.append(weakref.ref(records[0]))
        native.end_batch(8)
    gc.collect()
    assert sum(one() is not None for one in made) <= 11


class OwnHash:
    def __hash__(self):
        return super().__hash__()


@in_a_fork
def test_no_two_records_get_the_same_hash_or_the_same_id_for_their_dict():
    records, hashes, ids = [instance(OwnHash, i) for i in range(100)], set(), set()
    copy_on_read.start(records)
    for i in [*range(100), *range(100)]:
        hashes.add(hash(records[i])), ids.add(id(vars(records[i])))
        assert native.end_batch(8) == 0
    assert len(hashes) == len(ids) == 100


@in_a_fork
def test_a_scan_in_one_batch_does_not_copy_everything():
    records = [[i / 2] for i in range(200_000)]
    copy_on_read.start(records)
    before = sys.getallocatedblocks()
    assert sum(records[i][0] for i in range(200_000)) == sum(range(200_000)) / 2
    assert sys.getallocatedblocks() - before < 150_000


@in_a_fork
def test_threads_lose_no_write():
    records = [[0] * 4 for _ in range(50)]
    copy_on_read.start(records)
    sys.setswitchinterval(1e-5)

    def count(column):
        for step in range(5000):
            records[step % 50][column] += step % 3 == 0
            native.end_batch(8)

    threads = [threading.Thread(target=count, args=(column,)) for column in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sum(map(sum, records)) == 4 * 1667


CONTAINERS = {
    "list": lambda: [[3.5], [1.5], [2.5]],
    "tuple": lambda: ([3.5], [1.5]),
    "dict": lambda: {0: [3.5], 1: [1.5]},
    "defaultdict": lambda: collections.defaultdict(list, {0: [3.5], 1: [1.5]}),
    "OrderedDict": lambda: collections.OrderedDict({0: [3.5], 1: [1.5]}),
    "Counter": lambda: collections.Counter({0: 3500, 1: 1500}),
    "subclass": lambda: instance(lambda: Row([[3.5], [1.5]]), 1),
}
USES = [
    repr,
    json.dumps,
    copy.copy,
    copy.deepcopy,
    lambda it: [pickle.loads(pickle.dumps(it, protocol)) for protocol in (0, 2, 5)],
    lambda it: it.copy(),
    lambda it: it[:1],
    lambda it: it + it,
    lambda it: it | it,
    lambda it: type(it)(),
    lambda it: (it.__class__, type(it).__name__),
    lambda it: (it[np.int64(1)], it[True], it[-1]),
    lambda it: it[99],
    lambda it: it[2**80],
    lambda it: it["text"],
    lambda it: it[[]],
    lambda it: it[([],)],
    lambda it: (it.get(0), it.get(5), it.get(5, "fallback")),
    lambda it: it.get(),
    lambda it: (heapq.heapify(it), it[0]),
    lambda it: np.array(it).shape,
    lambda it: (type(it) == it.__class__, it.__class__ != type(it), {it.__class__: 1}[type(it)]),  # noqa: E721
    lambda it: (isinstance(it.copy(), type(it)), type(it) in (set, str)),
    lambda it: (0 in it, (1, 2) in it, 1.0 in it),
    lambda it: [] in it,
    lambda it: (list(copy.copy(iter(it))), operator.length_hint(iter(it)), iter(it).__class__.__name__),
    lambda it: (repr(it.items()), list(reversed(it.values())), len(it.items()), it.items() == dict(it).items()),
    lambda it: [it.pop(key) for key, _ in it.items()],
]


@pytest.mark.parametrize("name", CONTAINERS)
@in_a_fork
def test_the_container_passes_for_its_own_type(name):
    def outcome(use, container):
        try:
            result = use(container)
        except Exception as error:
            return type(error), str(error).replace("collections.", "")
        return type(result), describe(result, [])

    for use in USES:
        lending = CONTAINERS[name]()
        copy_on_read.start(lending)
        assert lending[0] and outcome(use, lending) == outcome(use, CONTAINERS[name]()), USES.index(use)


@pytest.mark.parametrize(
    ("numbers", "places", "expected"),
    [
        ([7, -(2**63), 2**40], [2, 1, 0, 0], [2**40, -(2**63), 7, 7]),
        ([7], [1], None),
        ([7], [-1], None),
        ([2**63], [0], None),
        ([7, True], [0, 1], None),
        ([7.0], [0], None),
        ((7,), [0], None),
    ],
)
def test_taking_ints_from_a_list(numbers, places, expected):
    out = np.empty(len(places), np.int64)
    assert (out.tolist() if native.take_ints(numbers, np.array(places), out) else None) == expected
