"""Giving pages back frees memory, and changes nothing that a program can see."""

import gc
import mmap
import os
import random
import threading

import numpy as np
import pytest
from native_support import in_a_fork

from flatload.memory import heap, mirror
from flatload.memory.usage import private_bytes

native = pytest.importorskip("flatload.memory._give_back")
MIB = 1 << 20
# Under AddressSanitizer neither Python's pools nor the brk heap is in use, so the extension runs and finds nothing.
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")


def give_back(shared):
    with open("/proc/self/pagemap", "rb") as pagemap:
        everything = np.ones(len(shared.chunks), bool)
        return native.give_back(shared.file.fd, pagemap.fileno(), shared.chunks, everything, shared.states)


def make_records(count):
    return [{"name": f"name {i}", "box": [i / 2], "bytes": bytearray([i % 256]) * 600} for i in range(count)]


def read(records):
    return sum(len(record["name"]) + record["box"][0] + record["bytes"][0] for record in records)


def test_pages_that_were_only_read_are_given_back():
    records, shared = make_records(100_000), mirror.HeapMirror(3, None)
    expected = read(records)

    @in_a_fork
    def worker():
        gc.freeze()
        for _ in range(2):
            assert read(records) == expected
            copied = private_bytes(os.getpid())
            assert give_back(shared) >= 0
            assert SANITIZED or private_bytes(os.getpid()) < copied - 25 * MIB

    worker()
    allocated = shared.file.allocated
    worker()
    assert shared.file.allocated < allocated + 4 * MIB  # The second worker uses the first one's mirror.


def test_workers_that_write_free_and_allocate_each_keep_their_own_view():
    records, shared = make_records(15_000), mirror.HeapMirror(3, None)

    @in_a_fork
    def worker(seed):
        draw, changed, extra = random.Random(seed), {}, []
        for _ in range(4):
            for i in draw.sample(range(len(records)), 500):
                records[i]["box"][0] = changed[i] = draw.random()
                records[i]["bytes"][599] = seed
            del records[-2000:]  # Whole arenas are unmapped, and the brk heap shrinks.
            heap.trim()
            extra = [*extra[-3:], np.zeros(draw.randrange(1, 300_000)), [str(i) for i in range(draw.randrange(20_000))]]
            assert give_back(shared) >= 0
            assert not any(one.any() for one in extra if isinstance(one, np.ndarray))
            for i, record in list(enumerate(records))[::3]:
                tail = seed if i in changed else i % 256
                expected = {
                    "name": f"name {i}",
                    "box": [changed.get(i, i / 2)],
                    "bytes": bytes([i % 256] * 599 + [tail]),
                }
                assert record == expected

    for seed in range(2):
        worker(seed)
    assert SANITIZED or shared.states.any()


@in_a_fork
def test_another_allocators_memory_between_arenas_still_reads_as_zeros_once_dropped():
    foreign, records = [], []
    for _ in range(24):
        foreign.append(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))
        foreign[-1].write(b"x" * MIB)
        records.append([i / 2 for i in range(50_000)])
    shared = mirror.HeapMirror(3, None)
    assert give_back(shared) >= 0 and (SANITIZED or shared.states.any())
    for mapping in foreign:
        mapping.madvise(mmap.MADV_DONTNEED)
        assert mapping[:] == bytes(MIB)


@in_a_fork
def test_nothing_is_done_beside_another_thread():
    shared, done = mirror.HeapMirror(3, None), threading.Event()
    threading.Thread(target=done.wait).start()
    assert give_back(shared) == -1 and not shared.states.any()


def copies(workers, pages_each, pick):
    """Bitmaps of 100 chunks. `pick` gives the pages that a worker has copied."""
    flags = np.zeros((workers, 6400), bool)
    for worker in range(workers):
        flags[worker, pick(worker, pages_each)] = True
    return np.packbits(flags, axis=1).view(np.uint64)


def test_only_what_several_workers_would_copy_is_mirrored():
    rng = np.random.default_rng(0)
    order = rng.permutation(6400)

    def small_objects(worker, count):
        return rng.choice(6400, count)

    def large_objects(worker, count):
        return order[worker * count :][:count]

    assert mirror.worth_mirroring(copies(8, 400, small_objects), 100)[0].mean() > 0.8
    assert not mirror.worth_mirroring(copies(8, 40, small_objects), 100)[0].any()  # Too early to tell.
    assert not mirror.worth_mirroring(copies(8, 400, small_objects), 1.5)[0].any()  # The epoch is nearly over.
    assert not mirror.worth_mirroring(copies(8, 400, large_objects), 100)[0].any()
    are_apart = [mirror.worth_mirroring(copies(8, 400, kind), 100)[1] for kind in (small_objects, large_objects)]
    assert are_apart == [False, True]
