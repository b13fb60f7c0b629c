"""Nothing is left behind."""

import contextlib
import copy
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import torch
from support.datasets import Computed, Holder, image, pid, read_record, records
from support.processes import MIB, descendants, eventually, in_fresh_process, python, running, start

import flatload
from flatload.memory.usage import footprint, shared_segments


@pytest.fixture
def left_over():
    """Gives the processes and shared memory that have appeared since the test began. No collection may help."""
    gc.collect()
    gc.disable()
    processes, segments = descendants(), set(shared_segments([os.getpid()]))
    yield lambda: [*running(descendants() - processes), *set(shared_segments([os.getpid()])) - segments]
    gc.enable()


def fails_at_8(index):
    return image(1 // (index - 8))


def test_break(left_over):
    for _batch in flatload.DataLoader(Computed(1000, image), 4, num_workers=2):
        assert left_over()
        break
    del _batch
    assert eventually(lambda: not left_over())


def test_exception_in_a_worker(left_over):
    with pytest.raises(ZeroDivisionError):
        sum(len(batch) for batch in flatload.DataLoader(Computed(100, fails_at_8), 4, num_workers=2))
    assert eventually(lambda: not left_over())


def test_what_was_sent_to_workers_ends_with_the_epoch(left_over):
    dataset = Holder(2, read_record, records=np.zeros((2, 100_000)), packed=records(5000))
    assert sum(flatload.DataLoader(dataset, num_workers=1, collate_fn=len, multiprocessing_context="forkserver")) == 2
    assert eventually(lambda: not [thing for thing in left_over() if isinstance(thing, tuple)])


@pytest.mark.parametrize("how", ["close", "drop", "clear _iterator"])
def test_persistent_workers_stop(left_over, how):
    loader = flatload.DataLoader(Computed(4, pid), batch_size=None, num_workers=2, persistent_workers=True)
    assert set(loader) == set(loader)
    if how == "close":
        loader.close()
    elif how == "drop":
        del loader
    else:
        loader._iterator = None
    assert eventually(lambda: not left_over())


def test_a_stuck_worker_is_ended(left_over):
    loader = flatload.DataLoader(Computed(9, lambda i: i and time.sleep(600)), num_workers=1)
    batches = iter(loader)
    next(batches)
    loader.close()
    assert eventually(lambda: not left_over())
    with pytest.raises(flatload.FlatloadError, match="closed"):
        next(batches)


def test_a_worker_that_is_stopped_releases_its_lock():
    lock, inside = multiprocessing.Lock(), multiprocessing.Event()

    def read(index):
        with lock:
            inside.set()
            time.sleep(600)

    batches = iter(flatload.DataLoader(Computed(2, read), num_workers=1))
    assert inside.wait(60)
    del batches
    assert lock.acquire(timeout=1)


def test_a_worker_that_is_dismissed_releases_its_lock():
    """A stream's first worker dies, so its second is replaced after one batch, to see that it can be read twice."""
    lock, starts = multiprocessing.Lock(), multiprocessing.RawValue("i")

    class Locking(torch.utils.data.IterableDataset):
        def __iter__(self):
            starts.value += 1
            if starts.value == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            with lock:
                yield 0
                time.sleep(600 * (starts.value == 2))
                yield 1

    with pytest.warns(flatload.FlatloadWarning, match="was replaced"):
        assert list(flatload.DataLoader(Locking(), None, num_workers=1, timeout=30)) == [0, 1]
    assert starts.value == 3


@contextlib.contextmanager
def soon(handler):
    before = signal.signal(signal.SIGUSR1, lambda *_: handler())
    timer = threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
class TestDuringTheWait:
    @pytest.fixture
    def held_up(self, method):
        released = multiprocessing.Event()
        dataset = Computed(3, lambda i: eventually(released.is_set, 60) and i)
        yield flatload.DataLoader(dataset, None, num_workers=1, worker_method=method), released
        released.set()

    def test_ctrl_c_leaves_a_kept_iterator_usable(self, held_up):
        batches = iter(held_up[0])
        with soon(interrupt), pytest.raises(KeyboardInterrupt):
            next(batches)
        held_up[1].set()
        assert list(batches) == [0, 1, 2]

    def test_a_kept_traceback_keeps_no_worker(self, held_up):
        before = descendants()
        with pytest.raises(KeyboardInterrupt) as caught, soon(interrupt):
            list(held_up[0])
        assert caught.tb and eventually(lambda: not running(descendants() - before))

    def test_close_ends_it(self, held_up):
        batches = iter(held_up[0])
        with soon(held_up[0].close), pytest.raises(flatload.FlatloadError, match="closed"):
            next(batches)


def test_a_dropped_cycle_that_owns_a_persistent_loader_is_collected(left_over):
    cycle = [
        flatload.DataLoader(
            Holder(5000, read_record, records=records(5000)), 2500, num_workers=1, persistent_workers=True
        )
    ]
    cycle.append(cycle)
    assert len(list(cycle[0])) == 2 and cycle[0].stats().shared
    del cycle
    gc.collect()
    assert eventually(lambda: not left_over())


@pytest.mark.parametrize("method", ["multiprocessing", "thread"])
def test_a_used_loader_that_its_dataset_refers_to_is_collected(method):
    dataset = Computed(2, pid)
    dataset.loader = flatload.DataLoader(dataset, num_workers=1, worker_method=method)
    assert len(list(dataset.loader)) == 2
    watched = weakref.ref(dataset)
    del dataset
    assert eventually(lambda: gc.collect() >= 0 and watched() is None)


def test_a_model_that_is_dropped_during_an_epoch_is_collected():
    model = Holder(0, None)
    model.hook, watched = model, weakref.ref(model)
    loader = flatload.DataLoader(Holder(5000, read_record, records=records(5000)), 100, num_workers=1)
    next(batches := iter(loader))
    del model
    gc.collect()
    assert watched() is None and loader.stats().shared and next(batches)


def test_workers_outlive_the_thread_that_started_them():
    loader, made = flatload.DataLoader(range(50), batch_size=None, num_workers=2), []
    thread = threading.Thread(target=lambda: made.append(iter(loader)))
    thread.start()
    thread.join()
    assert list(made[0]) == list(range(50))


def test_a_used_loader_can_be_pickled():
    loader = flatload.DataLoader(range(3), batch_size=None, num_workers=1)
    assert list(loader) == list(pickle.loads(pickle.dumps(loader))) == [0, 1, 2]


def test_a_copy_of_a_loader_has_workers_of_its_own():
    loader = flatload.DataLoader(Computed(2, pid), batch_size=None, num_workers=1, persistent_workers=True)
    workers = set(loader)
    assert set(copy.copy(loader)).isdisjoint(workers)
    assert set(loader) == workers


def stuck_after_the_first(index):
    if index > 1:
        sum(range(10**12))  # In C, holding the GIL.
    return image(index)


def train_for_ever(start_method):
    loader = flatload.DataLoader(
        Computed(99, stuck_after_the_first), num_workers=2, multiprocessing_context=start_method
    )
    for step, _ in enumerate(loader):
        if step == 1:
            print("running", flush=True)


def files_in_dev_shm():
    """By device and inode. Other tests have files there too."""
    files = set()
    for entry in os.scandir("/dev/shm"):
        with contextlib.suppress(FileNotFoundError):
            files.add((entry.stat().st_dev, entry.inode()))
    return files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_method", "how"), [("fork", "SIGKILL"), ("fork", "Ctrl-C"), ("forkserver", "SIGKILL"), ("spawn", "Ctrl-C")]
)
def test_ending_the_main_process(start_method, how):
    with start(train_for_ever, start_method, start_new_session=True, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "running\n"
        children = descendants(process.pid)
        held = shared_segments([process.pid, *children])
        assert len(children) >= 2 and held
        if how == "SIGKILL":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(60)
        finally:
            process.kill()  # Or a failure would wait for it for ever.
        # Segments have no names, so they go with the last process that holds them.
        assert eventually(lambda: not running(children))
        assert process.stderr.read().count("KeyboardInterrupt") == (how == "Ctrl-C")
    assert eventually(lambda: not files_in_dev_shm() & held.keys())


def build_and_drop_loaders():
    dataset, readings = Holder(4000, lambda self, i: (self.records[i], image(i)), records=records(4000)), []
    for number in range(60):
        loader = flatload.DataLoader(dataset, 2, num_workers=1, persistent_workers=number % 2 == 0)
        next(iter(loader))
        del loader
        if number in (9, 59):
            readings.append((psutil.Process().num_fds(), len(descendants()), footprint().total))
    return readings


@pytest.mark.slow
def test_50_loaders_leak_nothing():
    (*before, early_bytes), (*after, late_bytes) = in_fresh_process(build_and_drop_loaders)
    assert after == before
    assert late_bytes - early_bytes < MIB


LEAVES_THREADS_BUSY = """
import torch, flatload

class Endless:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        while index:
            torch.rand(300, 300).sort()
        return index

loaders = [flatload.DataLoader(Endless(), num_workers=2, worker_method="thread") for _ in range(2)]
kept, dropped = map(iter, loaders)
print(int(next(kept)), int(next(dropped)))
del dropped
"""


def test_a_program_ends_cleanly_while_its_threads_are_inside_torch():
    program = python("-c", LEAVES_THREADS_BUSY)
    assert (*program.communicate(), program.returncode) == ("0 0\n", "", 0)
