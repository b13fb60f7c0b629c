"""How much memory a cache takes, as the kernel counts it."""

import gc
import os
import random

import pytest
from cache_support import KIB, MIB, allocated, finish, start, value_of

import flatload
from flatload import shared_cache
from flatload.cache import handle
from flatload.cache.storage import policy
from flatload.memory import limits, usage
from flatload.memory.limits import Headroom


def blank(key, size):
    return bytes(size)


@pytest.fixture
def machine(monkeypatch):
    """A machine of 64 MiB, on which the pool of "auto" caches and `others` are all that use memory."""
    monkeypatch.setattr(handle, "_auto_pools", type(handle._auto_pools)())

    class Machine:
        cached = shared_cache(blank)
        others = 0

    def headroom():
        return Headroom(64 * MIB, 64 * MIB - Machine.others - allocated(Machine.cached))

    monkeypatch.setattr(limits, "headroom", headroom)
    return Machine


def test_memory_is_taken_as_it_fills_and_given_back_by_a_clear():
    cached = shared_cache("256MiB")(blank)
    assert allocated(cached) == 0
    for key in range(8):
        cached(key, MIB)
        assert (key + 1) * MIB < allocated(cached) < (key + 1.1) * MIB
    cached.cache_clear()
    assert allocated(cached) < 32 * KIB


def churn(cached, seed, sizes):
    generator = random.Random(seed)
    for _ in range(400):
        key = generator.randrange(2000)
        assert (cached(key, sizes[key % len(sizes)]) == value_of(key, sizes[key % len(sizes)])).all()
        assert allocated(cached) <= 2 * MIB


@pytest.mark.parametrize("sizes", [[3000], [200 * KIB], [1, 100, 5000, 20_000, 150_000], range(1, 50_000, 37)], ids=len)
def test_the_limit_holds_for_all_processes_together(sizes):
    cached = shared_cache("2MiB")(value_of)
    finish(*[start("fork", churn, cached, seed, sizes) for seed in range(3)])
    info = cached.cache_info()
    assert info.hits + info.misses == 1200
    assert 1.5 * MIB < info.nbytes < allocated(cached) <= 2 * MIB


def test_the_index_of_tiny_values_counts_against_the_limit():
    cached = shared_cache("256KiB")(abs)
    for key in range(6000):
        assert cached(-key) == key
        assert allocated(cached) <= 256 * KIB
    assert 800 < cached.cache_info().currsize < 6000


def test_reading_adds_nothing_to_a_workers_own_memory():
    cached = shared_cache("64MiB")(blank)
    for key in range(200):
        cached(key, 256 * KIB)

    def read():
        before = usage.kernel_fields(os.getpid(), "status")["VmRSS"]
        for key in range(200):
            cached(key, 256 * KIB)
        assert usage.kernel_fields(os.getpid(), "status")["VmRSS"] - before < 12 * MIB

    finish(start("fork", read))
    assert cached.cache_info()[:2] == (200, 200)


def test_auto_caches_share_one_pool_that_leaves_a_reserve(machine):
    first, second, apart = machine.cached, shared_cache(lambda key: b"2" * MIB), shared_cache("8MiB")(blank)
    for key in range(40):
        assert (first(key, MIB), second(key), apart(key, MIB)) == (bytes(MIB), b"2" * MIB, bytes(MIB))
    assert 45 * MIB < first.cache_info().nbytes + second.cache_info().nbytes < allocated(first) <= 48 * MIB
    assert 6 * MIB < apart.cache_info().nbytes < allocated(apart) <= 8 * MIB

    kept = second.cache_info()
    first.cache_clear()
    assert (first.cache_info().currsize, second.cache_info().currsize) == (0, kept.currsize)


def test_the_auto_pool_gives_way_when_others_need_memory_and_grows_again(machine, monkeypatch):
    monkeypatch.setattr("flatload.cache.pool._LOOK_NANOSECONDS", 0)
    keys = iter(range(10_000))
    for machine.others, least, most in (0, 46, 48), (30 * MIB, 22, 26), (0, 46, 48):
        for _ in range(200):
            machine.cached(next(keys), 256 * KIB)
        # The pool counts its whole header as used, while the kernel gives it those pages one by one.
        assert least * MIB < allocated(machine.cached) <= most * MIB + 64 * KIB


def test_a_dropped_auto_cache_frees_its_part_of_the_pool(machine):
    dropped = shared_cache(blank)
    dropped(0, 8 * MIB)
    machine.cached(0, MIB)
    assert allocated(machine.cached) > 9 * MIB
    del dropped
    gc.collect()
    assert MIB < allocated(machine.cached) < 2 * MIB


def test_a_worker_that_drops_its_copy_frees_nothing(machine):
    caches = [shared_cache(blank)]
    caches[0](0, MIB)
    finish(start("fork", caches.clear))
    assert caches[0].cache_info().currsize == 1


def test_a_dropped_pool_leaves_no_descriptor_or_mapping():
    gc.collect()
    before = set(usage.shared_segments([os.getpid()]))
    cached = shared_cache("4MiB")(blank)
    cached(0, MIB)
    assert len(set(usage.shared_segments([os.getpid()])) - before) == 1
    del cached
    assert set(usage.shared_segments([os.getpid()])) <= before


def test_a_size_beyond_the_free_memory_warns_and_still_works(machine):
    with pytest.warns(flatload.FlatloadWarning, match=r"max_bytes is 1 GiB, but only 64 MiB .* Lower") as caught:
        cached = shared_cache(max_bytes="1GiB")(abs)
    assert caught[0].filename == __file__
    assert cached(-1) == 1


@pytest.mark.parametrize(
    ("used", "available", "limit"),
    [(0, 1000, 750), (500, 500, 750), (500, 250, 500), (500, 130, 500), (500, 120, 495), (800, 0, 750), (0, 0, 1)],
)
def test_the_auto_limit_on_a_machine_of_1000_mib(used, available, limit):
    assert policy.auto_limit(used * MIB, Headroom(1000 * MIB, available * MIB)) == limit * MIB
