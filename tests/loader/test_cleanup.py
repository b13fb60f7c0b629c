"""Nothing is left behind."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
from support.datasets import Computed, Holder, image, pid, read_record, records
from support.processes import MIB, descendants, eventually, in_fresh_process, running, start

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


def test_packed_data_and_the_collectors_freeze_end_with_the_epoch(left_over):
    frozen = gc.get_freeze_count()
    loader = flatload.DataLoader(Holder(5000, read_record, records=records(5000)), 100, num_workers=1)
    assert all(gc.get_freeze_count() > frozen for _ in loader)
    assert gc.get_freeze_count() <= frozen
    assert eventually(lambda: not left_over())


def test_arrays_that_were_sent_to_workers_end_with_the_epoch(left_over):
    dataset = Holder(2, read_record, records=np.zeros((2, 100_000)))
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


@pytest.mark.parametrize("how", ["SIGKILL", "Ctrl-C"])
def test_ending_the_main_process(start_method, how):
    named = set(os.listdir("/dev/shm"))
    with start(train_for_ever, start_method, start_new_session=True, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "running\n"
        children = descendants(process.pid)
        assert len(children) >= 2
        if how == "SIGKILL":
            process.kill()
        else:
            os.killpg(process.pid, signal.SIGINT)
        process.wait()
        # Segments have no names, so they go with the last process that holds them.
        assert eventually(lambda: not running(children))
        assert process.stderr.read().count("KeyboardInterrupt") == (how == "Ctrl-C")
    assert not [name for name in set(os.listdir("/dev/shm")) - named if str(process.pid) in name]


def build_and_drop_loaders():
    dataset, readings = Holder(4000, lambda self, i: (self.records[i], image(i)), records=records(4000)), []
    for number in range(220):
        loader = flatload.DataLoader(dataset, 2, num_workers=1, persistent_workers=number % 2 == 0)
        next(iter(loader))
        del loader
        if number in (19, 219):
            readings.append((psutil.Process().num_fds(), len(descendants()), footprint().total))
    return readings


@pytest.mark.slow
def test_200_loaders_leak_nothing():
    (*before, early_bytes), (*after, late_bytes) = in_fresh_process(build_and_drop_loaders)
    assert after == before
    assert late_bytes - early_bytes < 4 * MIB
