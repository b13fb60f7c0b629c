"""A container that copies on read can't be told from an ordinary one. Plain Python is the oracle."""

import collections
import copy
import dataclasses
import gc
import heapq
import json
import os
import pickle
import random
import subprocess
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from native_support import in_a_fork

from flatload.memory.usage import private_bytes
from flatload.sharing import copy_on_read

native = pytest.importorskip("flatload.sharing._copy_on_read")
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


INSTANCES = [Plain, Slotted, Both, Table, Row, Point, Closing, types.SimpleNamespace]


def atom(draw):
    number = draw.randrange(10**6)
    return draw.choice(
        [None, True, 7, number, -(number << 70), number / 3, f"s{number}", f"é☃{number}", f"\U0001f600{number}",
         str(number).encode(), np.float32(number), np.arange(number % 5 + 1), np.zeros((3, 4))[1:, ::2], {number}, ()]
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
        vars(made)  # It moves the attributes from an array of values to a dict.
    if draw.random() < 0.1:
        pool.append(made)
    return made


def children(value):
    """Each way into an object, with what is there."""
    found = []
    if isinstance(value, dict):
        found += [(("item", key), item) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        found += [(("item", position), item) for position, item in enumerate(value)]
    if isinstance(value, Slotted):
        found += [(("attribute", name), getattr(value, name)) for name in "abc" if hasattr(value, name)]
    return found + [(("attribute", name), item) for name, item in getattr(value, "__dict__", {}).items()]


def describe(value, seen):
    """Types, values, order and which objects are one and the same."""
    if isinstance(value, int | float | str | bytes | np.generic | None) or (type(value) is tuple and not value):
        return repr(value)
    for position, earlier in enumerate(seen):
        if earlier is value:
            return position
    seen.append(value)
    if isinstance(value, np.ndarray):
        return value.tolist(), value.strides, value.dtype.str, value.flags.owndata, value.flags.writeable
    inside = sorted(value) if type(value) is set else [(way, describe(part, seen)) for way, part in children(value)]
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
    elif isinstance(value, list):
        draw.choice([lambda: value.append(new), value.reverse, value.clear, lambda: value.insert(0, new)])()
    elif isinstance(value, dict) and value:
        key = draw.choice(list(value))
        value[draw.choice([key, "renamed"])] = value.pop(key) if draw.random() < 0.5 else new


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
    del records, pool
    if lending:
        copy_on_read.start(container)
    for _ in range(300):
        action, key = draw.random(), draw.choice(keys)
        part = container.get(key) if isinstance(container, dict) and action < 0.3 else container[key]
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
    return seen, describe([container, held], [])


@pytest.mark.parametrize("kind", [list, tuple, dict, collections.OrderedDict, Row, Table])
@in_a_fork
def test_random_graphs_read_and_change_as_in_plain_python(kind):
    for seed in range(int(os.environ.get("FLATLOAD_TEST_SEEDS", 12))):
        assert story(seed, kind, lending=True) == story(seed, kind, lending=False), f"seed {seed}"


def instance(kind, number):
    made = kind()
    made.b, made.a = [number / 2], f"name {number}"
    return made


SHAPES = {
    "dict": lambda i: {"name": f"name {i}", "box": [i / 2, i / 3], "id": i + 1000},
    "namedtuple": lambda i: Pair(f"name {i}", (i / 2, np.float32(i))),
    "instance": lambda i: instance(Plain, i),
    "slots": lambda i: instance(Slotted, i),
    "namespace": lambda i: instance(types.SimpleNamespace, i),
    "dict subclass": lambda i: instance(Table, i),
    "tuple subclass": lambda i: instance(lambda: Point([i / 2]), i),
    "frozen": lambda i: Frozen([i / 2]),
    "array": lambda i: [np.full(3, i), f"name {i}"],
}


def read_all(value):
    return sum(read_all(part) for _, part in children(value)) + 1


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
                assert native.end_batch(8) == 0
        assert least < (private_bytes(os.getpid()) - before) / count < most, (shape, keyed)

    count, step = 30_000, 1001 if keyed else 1
    records = {i * step: SHAPES[shape](i) for i in range(count)} if keyed else list(map(SHAPES[shape], range(count)))
    check(True, 0, 80)  # Its slot, which is 8 or 24 bytes, and the interpreter's own pages.
    check(False, 120, 2000)


@pytest.mark.slow
@pytest.mark.skipif("PYTHONMALLOC" in os.environ, reason="another allocator has pages of its own")
def test_reading_copies_no_page_of_a_record():
    # In a fresh heap, where the records don't lie between pytest's own objects.
    code = "import test_copy_on_read as t; [t.check_shape(shape, keyed) for shape in t.SHAPES for keyed in (0, 1)]"
    subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), check=True)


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
