"""Giving pages back frees memory, and changes nothing that a program can see."""

import ctypes
import gc
import mmap
import os
import random
import struct
import threading

import numpy as np
import pytest
from native_support import in_a_fork

from flatload.memory import heap, mirror
from flatload.memory.usage import private_bytes

native = pytest.importorskip("flatload.memory._give_back")
MIB = 1 << 20
# Under a debug allocator pymalloc can't be asked about its arenas, and under AddressSanitizer the brk heap isn't used.
HOOKED = "PYTHONMALLOC" in os.environ
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
PAGE, POOL, GUARD_INSTALL = 4096, 16384, 102
libc = ctypes.CDLL(None, use_errno=True)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p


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
            assert HOOKED or private_bytes(os.getpid()) < copied - 25 * MIB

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
    assert HOOKED or shared.states.any()


@in_a_fork
def test_another_allocators_memory_between_arenas_still_reads_as_zeros_once_dropped():
    foreign, records = [], []
    for _ in range(24):
        foreign.append(mmap.mmap(-1, MIB, mmap.MAP_PRIVATE))
        foreign[-1].write(b"x" * MIB)
        records.append([i / 2 for i in range(50_000)])
    shared = mirror.HeapMirror(3, None)
    assert give_back(shared) >= 0 and (HOOKED or shared.states.any())
    for mapping in foreign:
        mapping.madvise(mmap.MADV_DONTNEED)
        assert mapping[:] == bytes(MIB)


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def is_mirrored(address):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "flatload-mirror" in line]
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def in_the_brk_heap():
    """The address of a whole page in the middle of a few megabytes from malloc."""
    blocks = sorted(libc.malloc(60_000) for _ in range(100))
    return blocks[50] + PAGE & -PAGE


def in_the_brk_heap_or_skip(test):
    return pytest.mark.skipif(SANITIZED, reason="the sanitizer has a heap of its own")(in_a_fork(test))


@in_the_brk_heap_or_skip
def test_glibcs_heap_is_mirrored():
    page = in_the_brk_heap()
    assert give_back(mirror.HeapMirror(3, None)) >= 0 and is_mirrored(page)


@pytest.mark.parametrize("is_last", [True, False])
@in_the_brk_heap_or_skip
def test_a_brk_heap_that_another_allocator_uses_too_is_left_alone(is_last):
    foreign = libc.sbrk(2 * MIB) + PAGE & -PAGE
    ctypes.memset(foreign, 7, MIB)
    while not is_last and libc.malloc(60_000) < foreign:
        pass
    assert give_back(mirror.HeapMirror(3, None)) >= 0
    assert not libc.madvise(ctypes.c_void_p(foreign), MIB, mmap.MADV_DONTNEED)
    assert ctypes.string_at(foreign, MIB) == bytes(MIB)


@in_a_fork
def test_memory_that_only_looks_like_pymallocs_is_left_alone():
    foreign = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE)
    record = [0.5]
    pool = ctypes.string_at(id(record) & -POOL, POOL) if not HOOKED else b"x" * POOL
    for offset in range(-address_of(foreign) % POOL, 4 * MIB - POOL, POOL):
        foreign[offset : offset + POOL] = pool
    assert give_back(mirror.HeapMirror(3, None)) >= 0
    foreign.madvise(mmap.MADV_DONTNEED)
    assert foreign[:] == bytes(4 * MIB)


def has_guard_pages():
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as page:
        return not libc.madvise(ctypes.c_void_p(address_of(page)), PAGE, GUARD_INSTALL)


@pytest.mark.skipif(not has_guard_pages(), reason="needs Linux 6.13")
@in_the_brk_heap_or_skip
def test_a_guard_page_is_never_read_and_still_guards():
    stack, in_heap = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE), in_the_brk_heap()
    shared = mirror.HeapMirror(3, None)
    in_a_fork(give_back)(shared)  # Another worker, which has no guard there, has written the mirror.
    stack.madvise(GUARD_INSTALL)
    assert not libc.madvise(ctypes.c_void_p(in_heap), PAGE, GUARD_INSTALL)
    assert give_back(shared) >= 0 and is_mirrored(in_heap + PAGE)
    assert libc.write(os.pipe()[1], ctypes.c_void_p(in_heap), 1) == -1


def new_ring():
    """An io_uring, which is listed in /proc/self/maps only once it has been mapped. -1 if there can be none."""
    parameters = bytearray(120)
    return libc.syscall(*map(ctypes.c_long, (425, 4, address_of(parameters))))


def has_io_uring():
    return (ring := new_ring()) >= 0 and not os.close(ring)


@pytest.mark.parametrize("held", ["locked", "a ring", "pinned by a ring that another process holds"])
@in_the_brk_heap_or_skip
def test_nothing_is_done_while_the_kernel_may_hold_a_page(held):
    page, shared = in_the_brk_heap(), mirror.HeapMirror(3, None)
    if held == "locked" or not has_io_uring():
        assert not libc.mlock(ctypes.c_void_p(page), PAGE)
    elif (ring := new_ring()) and held != "a ring":
        vector = bytearray(struct.pack("QQ", page, PAGE))
        assert not libc.syscall(*map(ctypes.c_long, (427, ring, 0, address_of(vector), 1)))
        reader, writer = os.pipe()
        if not os.fork():
            os.close(writer), os.read(reader, 1), os._exit(0)
        os.close(ring)
    assert give_back(shared) == -1 and not is_mirrored(page)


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
