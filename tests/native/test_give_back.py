"""Giving pages back frees memory, and changes nothing that a program can see."""

import asyncio
import ctypes
import gc
import math
import mmap
import multiprocessing
import os
import queue
import random
import signal
import struct
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from native_support import in_a_fork

from flatload.memory import heap, mirror
from flatload.memory.pages import Demand
from flatload.memory.usage import kernel_fields, private_bytes

native = pytest.importorskip("flatload.memory._give_back")
MIB = 1 << 20
# Under a debug allocator pymalloc can't be asked about its arenas, and under AddressSanitizer the brk heap isn't used.
HOOKED = "PYTHONMALLOC" in os.environ
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
PAGE, POOL, GUARD_INSTALL, MAP_FIXED, M_MMAP_THRESHOLD = 4096, 16384, 102, 16, -3
libc = ctypes.CDLL(None, use_errno=True)
libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p


def give_back(shared):
    """Mirror all that can be, whether it pays or not."""
    bitmaps = vars(shared).setdefault(f"of {os.getpid()}", np.zeros((3, len(shared.chunks)), np.uint64))
    with open("/proc/self/pagemap", "rb") as pagemap:
        shared.states[shared.states == mirror.EMPTY] = mirror.CLAIMED
        native.look(pagemap.fileno(), shared.chunks, bitmaps[0])
        everything = np.ones(len(shared.chunks), bool)
        result = native.give_back(shared.file.fd, pagemap.fileno(), shared.chunks, everything, shared.states, bitmaps)
        shared.states[shared.states == mirror.CLAIMED] = mirror.EMPTY
        return result


def make_records(count):
    return [{"name": f"name {i}", "box": [i / 2], "bytes": bytearray([i % 256]) * 600} for i in range(count)]


def read(records):
    return sum(len(record["name"]) + record["box"][0] + record["bytes"][0] for record in records)


def test_pages_that_were_only_read_are_given_back():
    records, shared = make_records(100_000), mirror.HeapMirror(Demand(3))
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
    records, shared = make_records(15_000), mirror.HeapMirror(Demand(3))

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
    shared = mirror.HeapMirror(Demand(3))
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
    assert give_back(mirror.HeapMirror(Demand(3))) >= 0 and is_mirrored(page)


@pytest.mark.parametrize("is_last", [True, False])
@in_the_brk_heap_or_skip
def test_a_brk_heap_that_another_allocator_uses_too_is_left_alone(is_last):
    foreign = libc.sbrk(2 * MIB) + PAGE & -PAGE
    ctypes.memset(foreign, 7, MIB)
    while not is_last and libc.malloc(60_000) < foreign:
        pass
    assert give_back(mirror.HeapMirror(Demand(3))) >= 0
    assert not libc.madvise(ctypes.c_void_p(foreign), MIB, mmap.MADV_DONTNEED)
    assert ctypes.string_at(foreign, MIB) == bytes(MIB)


@in_a_fork
def test_memory_that_only_looks_like_pymallocs_is_left_alone():
    foreign = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE)
    record = [0.5]
    pool = ctypes.string_at(id(record) & -POOL, POOL) if not HOOKED else b"x" * POOL
    for offset in range(-address_of(foreign) % POOL, 4 * MIB - POOL, POOL):
        foreign[offset : offset + POOL] = pool
    assert give_back(mirror.HeapMirror(Demand(3))) >= 0
    foreign.madvise(mmap.MADV_DONTNEED)
    assert foreign[:] == bytes(4 * MIB)


def has_guard_pages():
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as page:
        return not libc.madvise(ctypes.c_void_p(address_of(page)), PAGE, GUARD_INSTALL)


@pytest.mark.skipif(not has_guard_pages(), reason="needs Linux 6.13")
@in_the_brk_heap_or_skip
def test_a_guard_page_is_never_read_and_still_guards():
    stack, in_heap = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE), in_the_brk_heap()
    shared = mirror.HeapMirror(Demand(3))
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
    page, shared = in_the_brk_heap(), mirror.HeapMirror(Demand(3))
    if held == "locked" or not has_io_uring():
        assert not libc.mlock(ctypes.c_void_p(page), PAGE)
    elif (ring := new_ring()) and held != "a ring":
        vector = bytearray(struct.pack("QQ", page, PAGE))
        assert not libc.syscall(*map(ctypes.c_long, (427, ring, 0, address_of(vector), 1)))
        if not kernel_fields(os.getpid(), "status")["VmPin"]:  # Some kernels don't count what root pins.
            assert not libc.mlock(ctypes.c_void_p(page), PAGE)
        reader, writer = os.pipe()
        if not os.fork():
            os.close(writer), os.read(reader, 1), os._exit(0)
        os.close(ring)
    assert give_back(shared) == -1 and not is_mirrored(page)


@in_the_brk_heap_or_skip
def test_a_file_that_is_mapped_inside_the_heap_is_left_alone():
    page, shared = in_the_brk_heap(), mirror.HeapMirror(Demand(3))
    in_a_fork(give_back)(shared)  # Another worker, which has the heap there, has written the mirror.
    file = libc.memfd_create(b"slots", 0)
    os.write(file, b"x" * PAGE)
    flags = mmap.MAP_PRIVATE | MAP_FIXED
    libc.mmap(ctypes.c_void_p(page), ctypes.c_size_t(PAGE), 3, flags, file, ctypes.c_long(0))
    ctypes.memset(page, 0, PAGE)
    assert give_back(shared) >= 0 and not is_mirrored(page) and ctypes.string_at(page, PAGE) == bytes(PAGE)
    libc.madvise(ctypes.c_void_p(page), PAGE, mmap.MADV_DONTNEED)
    assert ctypes.string_at(page, PAGE) == b"x" * PAGE


def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def give_back_soon(shared):
    """A thread that has just been started or woken may take a while to get to its wait."""
    return any(give_back(shared) >= 0 for _ in range(20))


def test_waiting_threads_never_notice_and_the_programs_signals_stay_its_own():
    records, shared = make_records(5000), mirror.HeapMirror(Demand(3))

    @in_a_fork
    def worker():
        results, tasks, loop = [], queue.Queue(), asyncio.new_event_loop()
        semaphore, poller, (reader, writer) = ctypes.create_string_buffer(600), libc.epoll_create(1), os.pipe()
        libc.sem_init(semaphore, 0, 0)
        libc.epoll_ctl(poller, 1, reader, struct.pack("IQ", 1, 0))
        later = struct.pack("qq", int(time.time()) + 1000, 0)
        signal.signal(signal.SIGRTMAX, lambda *_: results.append("handled"))
        # libc returns EINTR from these calls, where Python would hide it.
        threads = [
            start(lambda: results.append(libc.sem_timedwait(semaphore, later))),
            start(lambda: results.append(libc.epoll_wait(poller, ctypes.create_string_buffer(16), 1, -1))),
            start(lambda: results.append(tasks.get())),
        ]
        start(lambda: results.append(libc.clock_nanosleep(0, 1, later, None)))
        start(lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX - 1]) or threading.Event().wait())
        start(loop.run_forever)
        for _ in range(3):
            read(records)
            assert give_back_soon(shared) and not results
        assert HOOKED or shared.states.any()
        wakers = lambda: libc.sem_post(semaphore), lambda: os.write(writer, b"x"), lambda: tasks.put("task")
        for thread, wake in zip(threads, wakers, strict=True):
            wake(), thread.join()
        signal.raise_signal(signal.SIGRTMAX)
        assert results == [0, 1, "task", "handled"]

    worker()


@in_a_fork
def test_a_signal_that_the_program_has_blocked_stays_pending():
    shared = mirror.HeapMirror(Demand(3))
    start(threading.Event().wait)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX])
    signal.raise_signal(signal.SIGRTMAX)
    assert give_back_soon(shared) and signal.sigpending() == {signal.SIGRTMAX}


@in_the_brk_heap_or_skip
def test_no_write_is_lost_of_a_thread_that_computes():
    """The thread works without the GIL, and its bytes keep returning to those in the mirror."""
    libc.mallopt(M_MMAP_THRESHOLD, 32 * MIB)
    counters, lost, rounds = np.zeros(4 * MIB, np.uint8), [], []
    shared = mirror.HeapMirror(Demand(3))
    assert give_back(shared) >= 0 and is_mirrored(counters.ctypes.data + MIB)

    def flip():
        while True:
            np.bitwise_xor(counters, 1, out=counters)
            rounds.append(1 - rounds[-1] if rounds else 1)
            if not counters.min() == counters.max() == rounds[-1]:
                lost.append(len(rounds))

    start(flip)
    for _ in range(40):
        assert give_back_soon(shared)
        time.sleep(0.002)
    assert not lost and len(rounds) > 2


def block_all_signals():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Event().wait()


@pytest.mark.parametrize("kind", ["sleeping for a time", "blocking signals"])
@in_a_fork
def test_nothing_is_done_beside_a_thread_that_cannot_be_parked(kind):
    shared = mirror.HeapMirror(Demand(3))
    thread = start(block_all_signals) if kind == "blocking signals" else start(libc.sleep, 1000)
    time.sleep(0.1)  # It may still be waiting for the GIL, and could then be parked.
    assert give_back(shared) == -1 and not shared.file.allocated and thread.is_alive()


def run_workers(records, use, *, mirrored, batches=60, expected_samples=math.inf):
    """Three workers take turns at batches. Returns the mirror's size after each round, and their memory in the end."""
    shared = mirror.HeapMirror(Demand(3, expected_samples))
    context = multiprocessing.get_context("fork")

    def work(number, pipe):
        gc.freeze()
        draw, pages = random.Random(number), mirror.PageReturner(shared, number)
        while (batch := pipe.recv()) is not None:
            for i in draw.sample(range(len(records)), 200):
                use(records[i], batch)
            if mirrored:
                pages.end_batch(200)
            pipe.send(None)
        pipe.send(all(record["name"] == f"name {i}" and record["box"][0] == i / 2 for i, record in enumerate(records)))

    pipes, sizes = [context.Pipe() for _ in range(3)], []
    workers = [context.Process(target=work, args=(i, pipe[1]), daemon=True) for i, pipe in enumerate(pipes)]
    for worker, (_, theirs) in zip(workers, pipes, strict=True):
        worker.start(), theirs.close()
    for batch in range(batches):
        for pipe, _ in pipes:
            pipe.send(batch), pipe.recv()
        sizes.append(shared.file.allocated)
    held = sum(private_bytes(worker.pid) for worker in workers) + sizes[-1]
    for worker, (pipe, _) in zip(workers, pipes, strict=True):
        pipe.send(None)
        assert pipe.recv()
        worker.join()
    return sizes, held


def only_read(record, batch):
    return record["name"], record["box"][0]


def rewrite(record, batch):
    record["name"], record["box"] = "".join(record["name"]), [*record["box"], batch]


def get_an_unparkable_thread_at(first):
    def use(record, batch):
        if batch >= first and threading.active_count() == 1:
            start(libc.sleep, 1000), time.sleep(0.05)
        only_read(record, batch)

    return use


WARM_UP_PAGES = mirror._WARM_UP_PAGES


def with_records(test):
    """A small heap, with thresholds in proportion. It takes a fresh process, since a mirror's room follows the heap."""

    @pytest.mark.skipif(HOOKED, reason="needs pymalloc")
    def run():
        code = f"import test_give_back as tests; tests.{test.__name__}.inside()"
        subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), check=True)

    def inside():
        mirror.LEAST_SAVING, mirror._PAGES_PER_PASS, mirror._WARM_UP_PAGES = 4 * MIB, 64, 0
        test([{"name": f"name {i}", "box": [i / 2]} for i in range(50_000)])

    run.inside = inside
    return run


@with_records
def test_the_mirror_saves_memory_where_workers_only_read(records):
    ours, theirs = (run_workers(records, only_read, mirrored=mirrored)[1] for mirrored in (True, False))
    assert ours < theirs - 8 * MIB


@with_records
def test_there_is_no_mirror_for_a_short_epoch_or_threads_that_cannot_be_parked(records):
    assert not any(run_workers(records, only_read, mirrored=True, batches=5, expected_samples=3000)[0])
    assert not any(run_workers(records, get_an_unparkable_thread_at(0), mirrored=True, batches=30)[0])


@with_records
def test_there_is_no_mirror_for_as_few_copies_as_any_worker_makes_in_warming_up(records):
    assert any(run_workers(records[:20_000], only_read, mirrored=True, batches=20)[0])
    mirror._WARM_UP_PAGES = WARM_UP_PAGES
    assert not any(run_workers(records[:20_000], only_read, mirrored=True, batches=20)[0])


@with_records
def test_the_mirror_stays_small_and_is_freed_where_workers_write(records):
    sizes, _ = run_workers(records, rewrite, mirrored=True, batches=100)
    assert 0 < max(sizes) < 8 * MIB and sizes[-1] < max(sizes) / 2


@with_records
def test_the_mirror_is_freed_when_such_threads_come_later(records):
    sizes, _ = run_workers(records, get_an_unparkable_thread_at(30), mirrored=True, batches=150)
    assert sizes[-1] < max(sizes) / 2 and max(sizes) > 10 * MIB


@with_records
def test_the_mirror_is_kept_for_a_workers_child(records):
    def use(record, batch):
        if batch == 30 and threading.active_count() == 1 and not libc.fork():
            os._exit(0)
        get_an_unparkable_thread_at(30)(record, batch)

    sizes, _ = run_workers(records, use, mirrored=True, batches=150)
    assert sizes[-1] == max(sizes) > 0
