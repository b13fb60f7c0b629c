"""A process may die at any moment. No value is torn, nobody waits for ever, and no memory is lost."""

import itertools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from collections import Counter

import pytest
from cache_support import KIB, MIB, allocated, at_line, finish, no_collections, start, value_of

from flatload import shared_cache
from flatload.cache.storage import heap, table
from flatload.cache.storage.store import _SLOTS
from flatload.memory.segment import round_up

SIZES = [10, 10, 700, 700, 9 * KIB, 140 * KIB]
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.timeout(120)


def expected(key):
    return value_of(key, SIZES[key % len(SIZES)]).tobytes()


def assert_sound(cached, keys, limit):
    """The values are right, and the memory in use is just what they and the table need."""
    cached.cache_info()
    store = cached._cache.pool._store
    rows = store._table().rows[store._table().rows[:, table.KEY] != 0]
    assert len(rows) == len(set(rows[:, table.KEY])) == store._header[_SLOTS]
    sizes = rows[rows[:, table.KIND] != table.COUNTER, table.SIZE].tolist()
    shelves = Counter(heap._shelf(size) for size in sizes if size <= heap._LARGEST_SMALL)
    needed = [count * heap._CELLS[shelf] for shelf, count in shelves.items()]
    needed += [size for size in sizes if size > heap._LARGEST_SMALL]
    assert store.used == store._header_bytes + store._table_extent()[1] + sum(map(round_up, needed))
    assert allocated(cached) <= store.used <= limit
    for key in keys:
        assert cached(key) == expected(key)


def hammer(cached, seed, wrong, reads):
    generator = random.Random(seed)
    try:
        for step in itertools.count():
            key = generator.randrange(40) + int(time.monotonic() * 50) % 300
            wrong.value |= cached(key) != expected(key)
            reads.value += 1
            if step % 1000 == 999:
                cached.cache_clear()
    finally:
        wrong.value = 1


@pytest.mark.slow
def test_readers_and_writers_that_are_killed_at_random():
    cached, generator = shared_cache(MIB)(expected), random.Random(0)
    # A value that is only ever set needs no lock, which a killed process would keep.
    wrong = [FORK.RawValue("q") for _ in range(3)]
    reads = FORK.RawValue("q")
    workers = [start("fork", hammer, cached, seed, wrong[seed], reads) for seed in range(3)]
    try:
        for seed in range(3, 153):
            before = reads.value
            while reads.value == before and not any(flag.value for flag in wrong):
                time.sleep(0.001)
            time.sleep(generator.random() / 100)
            victim = generator.randrange(3)
            workers[victim].kill()
            workers[victim].join()
            assert workers[victim].exitcode == -signal.SIGKILL
            assert allocated(cached) <= MIB
            workers[victim] = start("fork", hammer, cached, seed, wrong[victim], reads)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    assert [flag.value for flag in wrong] == [0, 0, 0]
    assert_sound(cached, range(340), MIB)
    cached.cache_clear()
    assert allocated(cached) < 32 * KIB


@pytest.mark.parametrize("step", [401, pytest.param(151, marks=pytest.mark.slow)])
def test_death_at_any_line(step):
    """The script grows the table, fills the pool, evicts small and large values, and clears."""
    limit, before, after = 200 * KIB, range(48), range(48, 66)

    def prepared():
        cached = shared_cache(limit)(expected)
        for key in before:
            cached(key)
        return cached, lambda: ([cached(key) for key in after], cached.cache_clear(), cached(0))

    total = at_line(0, None, prepared()[1])
    assert total > 2000
    deaths = 0
    for count in range(1, total, step):
        cached, script = prepared()
        if (pid := os.fork()) == 0:
            try:
                at_line(count, lambda: os.kill(os.getpid(), signal.SIGKILL), script)
                os._exit(0)
            finally:
                os._exit(1)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert code in (0, -signal.SIGKILL)  # Keys are salted, so a script's length varies.
        deaths += bool(code)
        assert_sound(cached, range(66), limit)
    assert deaths > total / step / 2


@pytest.mark.parametrize("key", [0, 5])
def test_a_value_that_is_removed_at_any_line_of_a_read_comes_whole(key):
    cached = shared_cache(MIB)(expected)
    cached(key)
    results = []
    total = at_line(0, None, lambda: cached(key))
    for count in range(1, total + 1):
        cached(key)
        clearer = threading.Thread(target=cached.cache_clear)
        at_line(count, lambda one=clearer: (one.start(), one.join(0.01)), lambda: results.append(cached(key)))
        clearer.join()
    assert total > 30
    assert results == [expected(key)] * total


@no_collections()
def test_keyboard_interrupts_leave_the_cache_usable_and_unlocked(monkeypatch):
    cached, armed = shared_cache(MIB)(expected), False
    dropped = set()
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: dropped.add(unraisable.exc_type))

    def interrupt(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    interrupts, keys = 0, itertools.cycle(range(200))
    try:
        while interrupts < 150:
            key = next(keys)
            try:
                armed = True
                value = cached(key)
                armed = False
            except KeyboardInterrupt:
                interrupts += 1
            else:
                assert value == expected(key)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, earlier)
    assert not dropped
    finish(start("fork", assert_sound, cached, range(200), MIB))


def test_a_signal_handler_may_read_the_cache_that_it_interrupted():
    cached = shared_cache(MIB)(expected)
    total = at_line(0, None, lambda: cached(0))
    results = []
    for count in range(1, total // 2, 3):
        at_line(count, lambda: results.append(cached(1)), lambda count=count: cached(6 * count))
    assert len(results) > 20
    assert set(results) == {expected(1)}
    assert_sound(cached, range(0, 3 * total, 6), MIB)


def test_those_who_wait_for_a_killed_process_compute_the_value_themselves():
    computing, told = FORK.Pipe(duplex=False)

    @shared_cache(MIB)
    def load():
        if multiprocessing.current_process().name != "doomed":
            return "survivor's"
        # A helper that outlives it must not keep its lock.
        if (helper := os.fork()) != 0:
            told.send(helper)
        time.sleep(60)
        os._exit(0)

    doomed = FORK.Process(target=load, name="doomed", daemon=True)
    doomed.start()
    helper = computing.recv()
    try:
        waiter = start("fork", load)
        waiter.join(0.2)
        assert waiter.is_alive()
        doomed.kill()
        waiter.join(20)
        assert waiter.exitcode == 0
    finally:
        doomed.kill()
        os.kill(helper, signal.SIGKILL)
    assert load() == "survivor's"
    assert load.cache_info()[:2] == (1, 2)
