"""`@shared_cache` within one process."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import inspect
import pickle
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cache_jobs
import numpy as np
import pytest
from cache_support import MIB, noted

import flatload
from flatload import shared_cache
from flatload.memory import segment


@pytest.fixture(autouse=True, params=["linux", "elsewhere"])
def system(request, monkeypatch):
    monkeypatch.setattr(segment, "SUPPORTED", request.param == "linux")


def counted(function, max_bytes="1MiB"):
    calls = []

    @shared_cache(max_bytes)
    def cached(*args, **kwargs):
        calls.append(args)
        return function(*args, **kwargs)

    return cached, calls


class Split(enum.Enum):
    TRAIN = 1
    VAL = 2


@dataclasses.dataclass(frozen=True)
class Box:
    left: int
    right: int


def test_counts_are_those_of_lru_cache():
    ours, theirs = shared_cache("1MiB")(lambda number: -number), functools.lru_cache(lambda number: -number)
    for _ in range(2):
        for number in np.random.default_rng(0).integers(0, 50, 200).tolist():
            assert ours(number) == theirs(number)
        got, expected = ours.cache_info(), theirs.cache_info()
        assert (got.hits, got.misses, got.currsize) == (expected.hits, expected.misses, expected.currsize)
        assert got.maxsize == MIB
        ours.cache_clear()
        theirs.cache_clear()
    assert ours.cache_info() == (0, 0, MIB, 0, 0)


def test_it_works_bare_and_looks_like_the_function():
    def load(path, *, size=3):
        """Reads a file."""
        return path * size

    cached = shared_cache(load)
    assert cached("a", size=2) == "aa"
    assert (cached.__name__, cached.__doc__, cached.__wrapped__) == ("load", "Reads a file.", load)
    assert inspect.signature(cached) == inspect.signature(load)


def test_keys_go_by_type_and_value():
    cached, calls = counted(lambda *args, **kwargs: repr((args, kwargs)))

    def arguments():
        return [
            *(1, 1.0, True, "1", b"1", (1,), [1], {1}, frozenset({1}), {1: 1}, None, -1, 2**70, np.int64(1)),
            *(Path("1"), Split.TRAIN, Split.VAL, Box(1, 2), Box(2, 1), slice(1, 2), range(1), Ellipsis, int, len),
            *(np.arange(4), np.arange(4).reshape(2, 2), np.arange(4.0), np.dtype("f4")),
        ]

    for _ in range(2):
        assert [cached(one) for one in arguments()] == [repr(((one,), {})) for one in arguments()]
        assert len(calls) == len(arguments())
    assert cached() != cached(()) != cached(1, 2) != cached((1, 2))


def test_keys_that_hash_or_compare_alike_are_told_apart():
    cached, calls = counted(repr)
    modulus, deep = sys.hash_info.modulus, functools.reduce(lambda inner, _: (inner,), range(20), ())
    arguments = [0, -1, -2, modulus - 1, modulus, 2**63, 2**64, 0.0, -0.0, False, deep, (deep,), (None, ())]
    arguments += [(one,) for one in (1, 1.0, True, "a", b"a", bytearray(b"a"), np.uint8(97), np.str_("a"), "\ud800")]
    assert [cached(one) for one in arguments * 2] == [*map(repr, arguments)] * 2
    assert len(calls) == len(arguments)


def test_equal_keys_meet_however_they_were_built():
    cached, calls = counted(lambda *args, **kwargs: 0)
    word = "word"
    cached(word, word, {0, 8}, a=1, b=2)
    cached(word, "".join(["wo", "rd"]), {8, 0}, b=2, a=1)
    assert len(calls) == 1
    cached(word, word, {0, 8}, a=2, b=1)
    assert len(calls) == 2
    cached(word, word, (word,))
    cached(word, "".join(["wo", "rd"]), ("".join(["w", "ord"]),))
    assert len(calls) == 3


@pytest.mark.parametrize(
    "argument", [object(), lambda: 0, threading.Lock(), [object()]], ids=lambda one: type(one).__name__
)
def test_an_argument_that_only_this_process_can_identify_is_refused(argument):
    cached, calls = counted(repr)
    with pytest.raises(TypeError, match=r"can't be part of a key.*Pass a number"):
        cached(argument)
    assert not calls


def test_an_exception_is_not_cached():
    outcomes = [KeyError("first"), KeyboardInterrupt(), "third", "fourth"]

    @shared_cache("1MiB")
    def flaky():
        if isinstance(outcome := outcomes.pop(0), BaseException):
            raise outcome
        return outcome

    with pytest.raises(KeyError, match="first"):
        flaky()
    with pytest.raises(KeyboardInterrupt):
        flaky()
    assert flaky() == flaky() == "third"


def test_a_value_over_the_limit_is_returned_and_evicts_nothing():
    cached, calls = counted(lambda size: b"x" * size)
    for size in (10, 2 * MIB, 2 * MIB, MIB - 100, MIB - 100, 10):
        assert cached(size) == b"x" * size
    assert len(calls) == 5
    assert cached.cache_info().currsize == 1


def test_a_function_may_call_itself():
    @shared_cache("1MiB")
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(60) == 1548008755920
    assert fibonacci.cache_info()[:2] == (58, 61)


def test_threads_that_miss_one_key_compute_it_once():
    cached, calls = counted(lambda number: time.sleep(0.02) or number)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(cached, [1] * 6 + [2] * 6)) == [1] * 6 + [2] * 6
    assert sorted(calls) == [(1,), (2,)]
    assert cached.cache_info()[:2] == (10, 2)


def test_threads_compute_different_keys_at_the_same_time():
    both = threading.Barrier(2, timeout=20)
    cached, _ = counted(lambda number: both.wait())
    with ThreadPoolExecutor(2) as threads:
        assert sorted(threads.map(cached, [1, 2])) == [0, 1]


def test_a_value_that_was_being_computed_during_a_clear_is_not_kept():
    @shared_cache("1MiB")
    def load():
        load.cache_clear()
        return "stale"

    assert load() == "stale"
    assert load.cache_info().currsize == 0


def test_instances_never_see_each_others_values(tmp_path):
    for factor in range(50):  # Each is likely to get the address of the one before.
        dataset = cache_jobs.Scaled(tmp_path / "log", factor)
        assert dataset[3] == dataset[3] == 3 * factor
        del dataset
    assert noted(tmp_path / "log") == {f"{factor}x3": 1 for factor in range(50)}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_of_an_instance_has_values_of_its_own(duplicate, tmp_path):
    train = cache_jobs.Scaled(tmp_path / "log", 2)
    assert train[5] == 10
    val = duplicate(train)
    val.factor = 3
    assert (val[5], train[5]) == (15, 10)


def test_the_cache_does_not_keep_an_instance_alive(tmp_path):
    dataset = cache_jobs.Scaled(tmp_path / "log", 2)
    dataset[0]
    reference = weakref.ref(dataset)
    del dataset
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}, {"eq": False, "slots": True}], ids=str)
def test_methods_of_dataclasses(options):
    @dataclasses.dataclass(**options)
    class Source:
        offset: int

        @shared_cache("1MiB")
        def load(self, index):
            return self.offset + index

    class Child(Source):
        pass

    sources = Source(10), Source(offset=20), Child(30)
    assert [source.load(1) for source in sources * 2] == [11, 21, 31] * 2
    assert sources[0].load.cache_info()[:2] == Source.load.cache_info()[:2] == (3, 3)
    assert list(inspect.signature(Child).parameters) == ["offset"]


def test_a_namedtuple_from_replace_does_not_inherit_a_dead_ones_values():
    class Tile(collections.namedtuple("Tile", "x y")):
        @shared_cache("1MiB")
        def load(self):
            return self.x

    first = Tile(0, 0)
    assert [tile.load() for tile in [Tile(x, 0) for x in range(200)]] == list(range(200))
    assert [tile.load() for tile in [first._replace(x=-x) for x in range(200)]] == list(range(0, -200, -1))


@dataclasses.dataclass
class Config:
    size: int
    guard: object = None

    @shared_cache
    def unrelated(self):
        return 0


def test_a_dataclass_with_a_cached_method_still_goes_by_value_as_an_argument():
    size, calls = counted(lambda config: config.size)
    config = Config(224)
    assert size(config) == size(Config(224)) == 224 and len(calls) == 1
    config.size = 512
    assert size(config) == 512
    assert [size(Config(number, threading.Lock())) for number in range(3)] == [0, 1, 2]


def test_a_class_keeps_its_own_new():
    class Tagged(int):
        def __new__(cls, number, tag):
            made = super().__new__(cls, number)
            made.tag = tag
            return made

        @shared_cache("1MiB")
        def describe(self):
            return f"{self.tag}{int(self)}"

    assert [Tagged(1, "a").describe(), Tagged(1, "b").describe()] == ["a1", "b1"]


class Reader:
    scale = 2

    @staticmethod
    @shared_cache
    def static(number):
        return number + 1

    @classmethod
    @shared_cache
    def of_class(cls, number):
        return cls.scale * number


class OtherReader(Reader):
    scale = 3


def test_static_and_class_methods():
    assert Reader.static(1) == Reader().static(1) == 2
    assert [kind.of_class(5) for kind in (Reader, OtherReader, Reader())] == [10, 15, 10]
    assert Reader.static.cache_info().currsize == 1
    assert Reader.of_class.cache_info().currsize == 2


def test_plain_pickle_gives_a_named_function_back_and_any_other_an_empty_cache():
    assert pickle.loads(pickle.dumps(cache_jobs.square)) is copy.deepcopy(cache_jobs.square) is cache_jobs.square
    cached = shared_cache("1MiB")(abs)
    cached(-1)
    for other in pickle.loads(pickle.dumps(cached)), copy.deepcopy(cached):
        assert other.cache_info() == (0, 0, MIB, 0, 0)
        assert other(-2) == other(-2) == 2
        assert other.cache_info()[:2] == (1, 1)
    assert cached.cache_info()[:2] == (0, 1)


@pytest.mark.parametrize(
    ("max_bytes", "message"),
    [(128, "counts bytes, not values"), *((bad, "is not a size") for bad in (None, 0, -1, "lots", "120%", True))],
)
def test_a_bad_size_is_explained(max_bytes, message):
    with pytest.raises(ValueError, match=message) as caught:
        shared_cache(max_bytes=max_bytes)
    assert isinstance(caught.value, flatload.FlatloadError)


async def _coroutine():
    return 1


def _generator():
    yield 1


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (_generator, "generator or coroutine"),
        (_coroutine, "generator or coroutine"),
        (staticmethod(abs), "Swap the two"),
        (classmethod(abs), "Swap the two"),
        (property(abs), "Swap the two"),
    ],
)
def test_what_cannot_be_cached_is_refused(target, message):
    for decorate in shared_cache, shared_cache("1MiB"):
        with pytest.raises(TypeError, match=message):
            decorate(target)


def test_a_cached_function_needs_neither_torch_nor_zarr_nor_h5py():
    script = (
        "import sys, flatload; flatload.CachedArray; assert flatload.shared_cache(abs)(-1) == 1;"
        "print(sorted({'torch', 'zarr', 'h5py'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
