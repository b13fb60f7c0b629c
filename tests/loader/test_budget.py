import gc
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import Computed, Holder, OwnGenerators, image, records
from support.oracle import same_as_torch
from support.processes import MIB, descendants, eventually

import flatload
from flatload import FlatloadWarning, MemoryBudgetError
from flatload.loader.budget import controller, policy
from flatload.loader.budget.policy import MemoryReading, WorkerMemory
from flatload.memory.limits import Headroom
from flatload.memory.usage import anonymous_bytes, footprint

METHODS = ["multiprocessing", "thread"]


def large(index):
    return torch.full((2048, 1024), float(index))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_prefetch_is_bounded_in_bytes(method):
    def made_ahead(memory_budget, at_least):
        made = torch.zeros(200, dtype=torch.bool).share_memory_()
        dataset = Computed(200, lambda i: (made[i].fill_(True).item(), large(i)))
        batches = iter(
            flatload.DataLoader(
                dataset, num_workers=2, prefetch_factor=16, memory_budget=memory_budget, worker_method=method
            )
        )
        for _ in range(4):
            next(batches)
        assert eventually(lambda: made.sum() >= 4 + at_least, 30)
        time.sleep(0.3)
        return made.sum() - 4

    assert made_ahead(None, 32) == made_ahead("auto", 32) == 32
    assert made_ahead("128MiB", 2) * 8 <= 128


@pytest.mark.parametrize("method", METHODS)
def test_a_consumer_that_holds_every_batch_never_stalls(method):
    loader = flatload.DataLoader(
        Computed(40, large), num_workers=2, memory_budget="100MiB", worker_method=method, timeout=60
    )
    assert [batch[0, 0, 0] for batch in list(loader)] == list(range(40))


def test_blocks_that_the_consumer_drops_all_at_once_are_not_kept_beyond_the_budget():
    loader = flatload.DataLoader(Computed(60, large), num_workers=2, memory_budget="100MiB")
    batches = iter(loader)
    held = [next(batches) for _ in range(30)]
    del held
    next(batches), next(batches)
    assert loader.stats().prefetched_bytes < 100 * MIB


def test_a_budget_that_cannot_be_met_names_one_that_can():
    def epoch(memory_budget):
        return sum(1 for _ in flatload.DataLoader(Computed(24, large), 4, num_workers=2, memory_budget=memory_budget))

    with pytest.raises(
        MemoryBudgetError, match=r"is 16 MiB, but one batch takes 32 MiB \(4 x 2048x1024 float32\)"
    ) as caught:
        epoch("16MiB")
    assert epoch(str(caught.value).split("at least ")[1].split(",")[0]) == 6


def test_freed_memory_does_not_count_in_a_workers_first_batch():
    script = """
from flatload.loader.budget.growth import GrowthGuard
from flatload.memory.usage import private_bytes
import os
guard, before = GrowthGuard(forked=False), private_bytes(os.getpid())
kept = [bytearray(b"x" * 65536) for _ in range(1024)][-1]  # It keeps the heap from shrinking by itself.
print(private_bytes(os.getpid()) - before)
guard.begin_batch(1 << 40)
guard.note_peak()
print(guard.end_batch(0, int).memory - before)
"""
    held, counted = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert held > 48 * MIB and counted < 16 * MIB


def test_without_workers_there_is_nothing_to_bound():
    assert len(list(flatload.DataLoader(Computed(2, large), memory_budget=1))) == 2


@pytest.fixture
def small_machine(monkeypatch):
    """Makes the loader see a machine that has 600 MiB beyond what this process uses now."""
    gc.collect()
    at_first, others = anonymous_bytes(os.getpid()), descendants()

    def headroom():
        # A forked worker starts with its parent's total. The footprint would take most of this test's time to read.
        used = sum(max(anonymous_bytes(pid) - at_first, 0) for pid in {os.getpid(), *descendants()} - others)
        return Headroom(600 * MIB, max(600 * MIB - used, 0))

    monkeypatch.setattr(controller, "headroom", headroom)
    return headroom


@pytest.mark.slow
def test_auto_keeps_leaking_workers_within_the_machine(small_machine):
    loader = flatload.DataLoader(OwnGenerators(900, seconds=0.012, leak=MIB), 5, num_workers=2)
    with pytest.warns(FlatloadWarning) as caught:
        least_free = min(small_machine().available for step, _ in enumerate(loader) if step % 3 == 0)
    assert least_free > 0 and loader.stats().replacements
    assert sum("workers are growing by" in str(warning.message) for warning in caught) == 1


@pytest.mark.slow
def test_auto_warns_once_of_a_growing_training_process_and_never_raises(small_machine):
    kept = []
    with pytest.warns(FlatloadWarning, match=r"training process is growing by .* a minute") as caught:
        for _ in flatload.DataLoader(range(160), num_workers=2):
            kept.append(bytearray(b"x") * 4 * MIB)
            time.sleep(0.03)
    assert len(kept) == 160
    assert sum(warning.category is FlatloadWarning for warning in caught) == 1


def keep_32_mib_more(dataset, index):
    dataset.kept.append(bytearray(b"x") * 32 * MIB)
    return large(dataset.records[index]["label"])


def test_stats_follow_what_each_part_holds():
    gc.collect()
    dataset = Holder(7, keep_32_mib_more, records=records(20_000), kept=[])
    loader = flatload.DataLoader(dataset, num_workers=2, persistent_workers=True, multiprocessing_context="forkserver")
    idle = loader.stats()
    held = list(loader)[:3]
    lighter = loader.stats()
    ballast = bytearray(b"x") * 100 * MIB
    stats = loader.stats()
    assert (idle.workers, stats.workers, stats.batches, stats.replacements) == (0, 2, 7, 0)
    assert stats.footprint == pytest.approx(footprint().total, abs=30 * MIB)
    assert 7 * 32 * MIB < stats.worker_bytes < (7 * 32 + 100) * MIB
    # Whatever else this process writes meanwhile copies pages that it shares with its workers.
    assert stats.main_bytes - lighter.main_bytes == pytest.approx(len(ballast), abs=30 * MIB)
    assert stats.held_bytes == sum(batch.nbytes for batch in held)
    assert stats.prefetched_bytes <= 4 * held[0].nbytes  # If batches came fast, those that were dropped are reused.
    assert stats.packed_bytes > len(dataset.records) * len(dataset.records[0]["path"])
    parts = stats.held_bytes + stats.prefetched_bytes + stats.packed_bytes
    assert stats.shared_bytes - idle.shared_bytes == pytest.approx(parts, abs=MIB)


@pytest.mark.parametrize(("reading", "training"), [(0.05, 0), (0, 0.05), (0.02, 0.02)])
def test_stats_tell_waiting_from_training(reading, training):
    loader = flatload.DataLoader(Computed(10, lambda index: time.sleep(reading) or index))
    started = time.monotonic()
    for _ in loader:
        time.sleep(training)
    # A sleep may last longer than it was asked to, but never less.
    seconds = time.monotonic() - started
    assert 10 * reading / seconds <= loader.stats().waiting_share <= 1 - 9 * training / seconds


@pytest.mark.parametrize("persistent", [False, True])
def test_the_waiting_share_counts_the_step_on_the_batch_at_which_a_loop_breaks_off(persistent):
    loader, started = flatload.DataLoader(range(8), num_workers=1, persistent_workers=persistent), time.monotonic()
    for _ in range(2):
        for _ in loader:
            time.sleep(0.2)
            break
    assert loader.stats().waiting_share <= 1 - 0.2 / (time.monotonic() - started)


sizes = st.integers(1, 500 * MIB)


@given(sizes, st.lists(sizes, min_size=1, max_size=8), st.integers(0, 4000 * MIB), st.integers(1, 64))
def test_the_limits_fit_the_budget(batch, baselines, extra, depth):
    workers = [WorkerMemory(size, size) for size in baselines]
    total = policy.least_budget(batch, workers) + extra
    at_first = policy.divide_budget(total, batch, workers, depth)
    assert 1 <= at_first.window <= depth and at_first.window * batch + sum(baselines) <= total
    grown = [WorkerMemory(size, int(limit)) for size, limit in zip(baselines, at_first.per_worker, strict=True)]
    assert policy.divide_budget(total, batch, grown, depth).window * batch + sum(at_first.per_worker) <= total


@pytest.mark.parametrize(
    ("main", "expected"),
    [([0, 100, 200, 300, 400], ("main", 100 * MIB)), ([0, 300, 400, 400, 400], None), ([0, 0, 0, 400, 400], None)],
)
def test_only_steady_growth_counts(main, expected):
    assert (
        policy.growth([MemoryReading(second, size * MIB, 0) for second, size in enumerate(main)], 1000 * MIB)
        == expected
    )


def test_threads_give_torchs_batches_without_a_copy():
    before = set(threading.enumerate())
    same_as_torch(Computed(30, image), batch_size=4, shuffle=True, num_workers=3, worker_method="thread")
    sample = torch.zeros(3)
    loader = flatload.DataLoader([sample], collate_fn=lambda samples: samples[0], num_workers=1, worker_method="thread")
    assert next(iter(loader)) is sample
    assert eventually(
        lambda: all(one in before for one in threading.enumerate() if one.name.startswith("flatload")), 30
    )


def test_threads_refuse_an_iterable_dataset():
    with pytest.raises(flatload.FlatloadError, match="map-style"):
        flatload.DataLoader(torch.utils.data.ChainDataset([]), num_workers=1, worker_method="thread")
