"""Under `seeding="sample"` any worker reads any sample, and the number of workers can change."""

import itertools
import multiprocessing
import os
import threading
import time

import numpy as np
import pytest
import torch
from support.datasets import Computed, Holder, as_list
from support.oracle import assert_same
from support.seeded import Noisy, indices_in, noisy_collate, seeded

import flatload
from flatload.loader.budget.worker_count import WorkerLoad, adjust_workers


class Blocking(Noisy):
    """One sample can't be finished until some others have been read, which only other workers can do."""

    def __init__(self, length, blocked, needed):
        super().__init__(length)
        self.blocked, self.needed, self.read = blocked, needed, multiprocessing.RawArray("b", length)

    def __getitem__(self, index):
        deadline = time.monotonic() + 30
        while index == self.blocked and not all(self.read[other] for other in self.needed):
            assert time.monotonic() < deadline, "no other worker read them"
            time.sleep(0.002)
        self.read[index] = 1
        return super().__getitem__(index)


def test_other_workers_go_on_past_a_slow_sample():
    options = {"batch_size": 8, "collate_fn": noisy_collate}
    expected = list(seeded(Noisy(400), **options))
    assert_same(list(seeded(Blocking(400, 5, range(8, 400)), num_workers=3, **options)), expected)


def test_batches_are_the_same_whichever_workers_make_them():
    seconds = dict(enumerate(np.random.default_rng(0).choice([0, 0.001, 0.06], 200, p=[0.7, 0.2, 0.1]).tolist()))
    options = {"batch_size": 20, "shuffle": True, "collate_fn": noisy_collate}
    expected = list(seeded(Noisy(200), **options))
    assert_same(list(seeded(Noisy(200, seconds), num_workers=6, prefetch_factor=1, **options)), expected)


def test_samples_that_can_not_be_pickled_never_leave_their_worker():
    dataset = Computed(8, lambda index: time.sleep(0.03) or (index, threading.Lock()))
    loader = seeded(dataset, 8, num_workers=3, collate_fn=lambda samples: [index for index, _ in samples])
    assert list(loader) == [list(range(8))]


def slowly_with_a_late_rng(dataset, index):
    time.sleep(0.03)
    return vars(dataset).setdefault("rng", np.random.default_rng()).random()


def test_a_slow_first_batch_uses_no_rng_that_was_not_seeded():
    first, second = (list(seeded(Holder(8, slowly_with_a_late_rng), 8, num_workers=workers)) for workers in (0, 3))
    assert_same(second, first)


class FailsLate(Blocking):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index == 6:
            os._exit(1)
        return 1 / 0 if index == 7 else sample


def test_bad_samples_in_a_batch_that_was_taken_from_a_slow_worker():
    loader = seeded(FailsLate(9, 0, [7]), 3, num_workers=2, on_error="skip")
    with pytest.warns(flatload.FlatloadWarning):
        assert indices_in(loader) == [0, 1, 2, 3, 4, 5, 8]
    assert [error.index for error in loader.stats().errors] == [6, 7]


def test_a_samplers_error_comes_in_its_turn_under_a_budget():
    def failing():
        yield from range(3)
        raise LookupError

    batches = iter(seeded(range(9), 2, sampler=failing(), num_workers=2, memory_budget="1GiB", timeout=30))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(LookupError):
        next(batches)


def large(dataset, index):
    time.sleep(0.7 if index == 3 else 0)
    dataset.furthest[0] = max(dataset.furthest[0], index)
    return torch.zeros(16 << 20, dtype=torch.uint8)


def test_workers_run_only_a_little_ahead_if_batches_are_large():
    dataset = Holder(40, large, furthest=multiprocessing.RawArray("i", 1))
    batches = iter(seeded(dataset, 1, num_workers=2))
    assert sum(1 for _ in itertools.islice(batches, 4)) == 4
    assert dataset.furthest[0] <= 3 + 4 + 4


def grow(worker):
    torch.utils.data.get_worker_info().dataset.ballast = bytearray(b"x") * (60 << 20)


def test_a_budget_runs_as_many_workers_as_fit():
    options = {"num_workers": 6, "worker_init_fn": grow, "memory_budget": "300MiB"}
    with pytest.raises(flatload.MemoryBudgetError):
        list(flatload.DataLoader(Noisy(200), 4, **options))
    expected, seen, counts = list(seeded(Noisy(200))), [], set()
    for batch in (loader := seeded(Noisy(200, dict.fromkeys(range(200), 0.005)), **options)):
        seen.append(batch)
        if not len(seen) % 10:
            counts.add((stats := loader.stats()).workers)
            assert stats.worker_bytes < 300 << 20
    assert_same(seen, expected)
    assert 2 <= max(counts) <= 3


def test_a_budget_too_small_for_one_worker_raises():
    with pytest.raises(flatload.MemoryBudgetError, match="the 1 worker"):
        list(seeded(Noisy(8), num_workers=3, worker_init_fn=grow, memory_budget="40MiB"))


class Leaking(Noisy):
    def __getitem__(self, index):
        vars(self).setdefault("leaked", []).append(bytearray(b"x") * (2 << 20))
        return super().__getitem__(index)


def test_a_worker_that_leaks_is_replaced():
    expected = list(seeded(Noisy(200)))
    with pytest.warns(flatload.FlatloadWarning, match="was replaced"):
        assert_same(list(seeded(Leaking(200), num_workers=2, memory_budget="150MiB")), expected)


def test_auto_adds_workers_while_the_loop_waits_and_drops_them_when_it_does_not():
    loader = seeded(Computed(10**6, lambda index: time.sleep(0.02) or index), 1, num_workers="auto", collate_fn=as_list)
    batches, expected = iter(loader), itertools.count()

    def go_on_until(condition, seconds):
        deadline = time.monotonic() + 60
        while not condition(len(batches._workers)):
            assert next(batches) == [next(expected)] and time.monotonic() < deadline
            time.sleep(seconds)

    go_on_until(lambda workers: workers >= min(loader.num_workers + 1, 16), 0)
    most = len(batches._workers)
    go_on_until(lambda workers: workers < most, 0.05)


@pytest.mark.parametrize(
    ("workers", "load", "wanted"),
    [
        (2, WorkerLoad(waiting=0.9, busy=2, computing=2), 4),
        (4, WorkerLoad(waiting=0.9, busy=4, computing=4), 4),
        (4, WorkerLoad(waiting=0.9, busy=4, computing=0.1), 8),
        (12, WorkerLoad(waiting=0.9, busy=12, computing=0.1), 16),
        (2, WorkerLoad(waiting=0.9, busy=0.5, computing=0.5), 2),
        (4, WorkerLoad(waiting=0, busy=3, computing=3), 4),
        (4, WorkerLoad(waiting=0, busy=1, computing=1), 3),
        (1, WorkerLoad(waiting=0, busy=0, computing=0), 1),
    ],
)
def test_how_many_workers_auto_wants_on_four_cores(workers, load, wanted):
    assert adjust_workers(workers, load, 4) == wanted


def test_a_samplers_exception_comes_in_its_turn():
    class Breaks:
        def __iter__(self):
            yield from range(8)
            raise KeyError("no more")

    batches = iter(seeded(Noisy(8), sampler=Breaks(), num_workers=2))
    assert indices_in(itertools.islice(batches, 2)) == list(range(8))
    with pytest.raises(KeyError, match="no more"):
        next(batches)


def test_persistent_workers_after_an_epoch_that_was_left_early():
    def epochs(**options):
        loader = seeded(Noisy(60), shuffle=True, **options)
        return [list(itertools.islice(loader, 2)), list(loader)]

    assert_same(epochs(num_workers=2, persistent_workers=True), epochs())
