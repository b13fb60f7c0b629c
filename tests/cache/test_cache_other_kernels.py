"""Caches where the kernel, like gVisor's, can't punch holes in a file and has no locks for open files."""

import os
import random
import signal
import threading
import time

import pytest
from cache_support import KIB, MIB, finish, no_collections, note, noted, start, value_of
from support.processes import eventually

from flatload import shared_cache
from flatload.cache.storage import locks, space


@pytest.fixture(autouse=True)
def like_gvisor(monkeypatch):
    monkeypatch.setattr(space, "can_punch_holes", lambda: False)
    monkeypatch.setattr(locks, "has_open_file_locks", lambda: False)


def size_of(cached):
    return cached._cache.pool._space.segment.size


def churn(cached, seed, sizes, reads=400):
    generator = random.Random(seed)
    for step in range(reads):
        key = step // 4 + generator.randrange(12)
        assert (cached(key, sizes[key % len(sizes)]) == value_of(key, sizes[key % len(sizes)])).all()
        assert size_of(cached) <= 2 * MIB + max(sizes) + 32 * KIB


@pytest.mark.parametrize("sizes", [[40_000], [0, 100, 5000, 20_000, 150_000]], ids=len)
def test_the_limit_holds_and_a_moving_working_set_is_served(sizes):
    cached = shared_cache("2MiB")(value_of)
    finish(*[start("fork", churn, cached, seed, sizes, 1200) for seed in range(2)])
    info = cached.cache_info()
    assert info.hits > info.misses and info.nbytes > MIB
    cached.cache_clear()
    assert size_of(cached) < 32 * KIB


def test_writers_that_are_killed_leave_no_wrong_value():
    cached, sizes = shared_cache("2MiB")(value_of), [100, 30_000, 170_000]
    for seed in range(12):
        process = start("fork", churn, cached, seed, sizes, 10**6)
        time.sleep(0.05 + seed / 200)
        os.kill(process.pid, signal.SIGKILL)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        churn(cached, seed, sizes, 60)


def slowly(log, key):
    note(log, key)
    time.sleep(0.02)
    return key


def read_in_threads(cached, log):
    threads = [threading.Thread(target=lambda: [cached(log, key) for key in range(8)]) for _ in range(2)]
    for thread in threads:
        thread.start()
    cached(log, 0)
    for thread in threads:
        thread.join()


def test_threads_and_processes_compute_each_value_once(tmp_path):
    cached = shared_cache("2MiB")(slowly)
    finish(*[start("fork", read_in_threads, cached, str(tmp_path / "log")) for _ in range(2)])
    assert noted(tmp_path / "log") == dict.fromkeys(map(str, range(8)), 1)


@no_collections()
def test_an_exception_from_a_signal_handler_ends_the_wait_for_a_lock(tmp_path):
    def give_up(*_):
        raise TimeoutError

    def compute(key):
        (tmp_path / "begun").touch()
        time.sleep(60 * (os.getpid() != parent))

    parent, cached = os.getpid(), shared_cache("2MiB")(compute)
    other = start("fork", cached, 1)
    assert eventually((tmp_path / "begun").exists, 20)
    previous = signal.signal(signal.SIGUSR1, give_up)
    timer = threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        with pytest.raises(TimeoutError):
            timer.start()  # On a busy machine the signal may come before this returns.
            cached(1)
    finally:
        timer.cancel()
        signal.signal(signal.SIGUSR1, previous)
        other.kill()
        other.join()
