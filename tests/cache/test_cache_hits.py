"""A hit reads under a flag in shared memory. Writers wait for it while its thread lives, and no longer."""

import ctypes
import fcntl
import itertools
import multiprocessing
import os
import signal
import sys
import threading

import pytest
from cache_support import KIB, MIB, at_line, finish, no_collections, start, value_of
from support.processes import eventually

from flatload import shared_cache
from flatload.cache.storage import locks

FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.timeout(120)


def expected(key, size=100):
    return value_of(key, size).tobytes()


def flags_up(cached):
    return sum(map(bool, cached._cache.pool._locks._words[locks._FIRST_FLAG :]))


def writes(cached):
    return cached._cache.pool._locks._words[locks._WRITES]


@pytest.fixture
def cached():
    if not (locks._HAS_BARRIER and locks.has_open_file_locks()):
        pytest.skip("every read takes the flock here")
    cached = shared_cache(MIB)(expected)
    cached(0)
    return cached


def during_a_hit(cached, action):
    """Reads key 0, and takes an action just before its bytes are copied."""

    def profile(_, event, function):
        if event == "c_call" and function is os.pread:
            sys.setprofile(None)
            action()

    cached(0)
    sys.setprofile(profile)
    try:
        return cached(0)
    finally:
        sys.setprofile(None)


def test_only_the_first_hit_after_anothers_write_takes_the_flock(cached, monkeypatch):
    finish(start("fork", cached, 1))
    taken, flock = [], fcntl.flock
    monkeypatch.setattr(fcntl, "flock", lambda fd, kind: taken.append(kind) or flock(fd, kind))
    with no_collections():
        assert [cached(key) for key in (1, 0, 1)] == [expected(key) for key in (1, 0, 1)]
    assert taken == [fcntl.LOCK_SH, fcntl.LOCK_UN]


def test_a_writer_waits_for_a_hit_in_another_process(cached):
    reading, may_go_on = FORK.Event(), FORK.Event()

    def read():
        assert during_a_hit(cached, lambda: (reading.set(), may_go_on.wait(60))) == expected(0)

    reader = start("fork", read)
    assert reading.wait(60) and flags_up(cached) == 1
    before = writes(cached)
    writer = start("fork", lambda: (cached.cache_clear(), cached(1)))  # Its value takes the place of the other.
    assert eventually(lambda: writes(cached) > before, 60)
    writer.join(0.2)
    assert writer.is_alive()
    may_go_on.set()
    finish(reader, writer)


def test_death_at_any_line_of_a_hit_blocks_nobody(cached):
    def die_at(count):
        cached(0)
        at_line(count, lambda: os.kill(os.getpid(), signal.SIGKILL), lambda: cached(0))

    left_up = 0
    for count in itertools.count(1):
        reader = start("fork", die_at, count)
        reader.join()
        if reader.exitcode != -signal.SIGKILL:
            break
        left_up += flags_up(cached)
        assert cached.cache_info().currsize == 1
    assert reader.exitcode == 0 and left_up > 10


def test_a_dead_readers_flag_is_not_taken_for_that_of_its_successor(cached):
    reader = start("fork", during_a_hit, cached, lambda: os.kill(os.getpid(), signal.SIGKILL))
    reader.join()

    def succeed():
        assert cached._cache.pool._locks.for_thread().thread_number == 1 == flags_up(cached)
        writer = threading.Thread(target=cached.cache_clear)
        writer.start()
        writer.join()

    finish(start("fork", succeed))


@no_collections()
@pytest.mark.parametrize("like_arm", [False, True])
def test_ctrl_c_at_any_point_of_a_hit_lowers_the_flag(cached, like_arm, monkeypatch):
    monkeypatch.setattr(locks, "_STORES_OVERTAKE", locks._STORES_OVERTAKE or like_arm)
    for count in itertools.count(1):
        points = itertools.count(1)

        def interrupt(_, event, __, points=points, count=count):
            if event in ("call", "c_return") and next(points) == count:  # Where Python runs signal handlers.
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            cached(0)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert not flags_up(cached)
        hits = cached.cache_info().hits
        assert cached(0) == expected(0)
        assert cached.cache_info()[:2] == (hits + 1, 1)
    assert count > 10


def test_a_child_that_is_forked_during_a_hit_leaves_its_parents_flag_up(cached):
    parent, seen = os.getpid(), []

    def fork():
        if child := os.fork():
            os.waitpid(child, 0)
            seen.append(flags_up(cached))

    try:
        assert during_a_hit(cached, fork) == expected(0)
    finally:
        if os.getpid() != parent:
            os._exit(0)
    assert seen == [1]


@pytest.mark.parametrize("kernel_tells", [True, False])
def test_a_child_that_c_code_forks_has_a_flag_of_its_own(cached, kernel_tells, monkeypatch):
    def fork_without_hooks():
        if not kernel_tells:
            monkeypatch.setattr(locks, "_MADV_WIPEONFORK", -1)
            monkeypatch.setattr(locks, "_not_forked", locks._byte_that_forks_clear())
        mine = cached._cache.pool._locks.for_thread().thread_number
        if (child := ctypes.PyDLL(None).fork()) == 0:
            os._exit(cached._cache.pool._locks.for_thread().thread_number == mine)
        assert os.waitpid(child, 0)[1] == 0

    finish(start("fork", fork_without_hooks))


@pytest.mark.parametrize("has_barrier", [True, False])
def test_hits_among_evictions_are_right_and_all_counted(has_barrier, monkeypatch):
    monkeypatch.setattr(locks, "_HAS_BARRIER", locks._HAS_BARRIER and has_barrier)
    sizes = [100, 100, 2 * KIB, 9 * KIB]
    right = [expected(key, sizes[key % 4]) for key in range(400)]
    cached, wrong = shared_cache(128 * KIB)(right.__getitem__), []

    def read(first):
        # Most reads hit. Every 50th is of a key that has to evict another, which moves slots and values.
        keys = (step % 8 if step % 50 else (first + step // 50) % 400 for step in range(5000))
        wrong.extend(key for key in keys if cached(key) != right[key])

    def read_in_two_threads(first):
        thread = threading.Thread(target=read, args=(first + 100,))
        thread.start()
        read(first)
        thread.join()
        assert not wrong

    finish(*[start("fork", read_in_two_threads, first) for first in (0, 200)])
    info = cached.cache_info()
    assert info.hits + info.misses == 20_000 and info.hits > 18_000 and info.currsize < 400


def test_a_writer_copes_with_flags_that_keep_changing(cached):
    done = FORK.RawValue("b")

    def read():
        right = expected(0)
        while not done.value:
            assert cached(0) == right

    reader = start("fork", read)
    try:
        assert eventually(lambda: cached.cache_info().hits, 60)
        for _ in range(10_000):
            assert cached.cache_info().currsize == 1
    finally:
        done.value = 1
        finish(reader)


def test_more_threads_than_flags(cached):
    count = locks._FLAGS + 4
    all_alive, results = threading.Barrier(count, timeout=60), []

    def read():
        cached(0)
        all_alive.wait()
        results.extend([cached(0), cached(0)])
        all_alive.wait()

    threads = [threading.Thread(target=read) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [expected(0)] * 2 * count
    assert cached.cache_info()[:2] == (3 * count, 1)
