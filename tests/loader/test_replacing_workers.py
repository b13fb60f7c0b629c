"""Workers that outgrow the budget or die are replaced, and the batches stay torch's."""

import contextlib
import ctypes
import faulthandler
import functools
import os
import random
import signal
import time

import h5py
import numpy as np
import pytest
import torch
from support.datasets import (
    Computed,
    Holder,
    OwnGenerators,
    StatefulStream,
    Stream,
    augmented,
    make_late_generator,
    records,
)
from support.oracle import assert_same, epochs_of, same_as_torch, seed_all
from support.processes import MIB, descendants, eventually, running

import flatload
from flatload import FlatloadWarning, WorkerCrashError


def test_a_leaking_worker_is_replaced(start_method):
    with pytest.warns(FlatloadWarning, match="was replaced.*forgets") as caught:
        loader = same_as_torch(
            OwnGenerators(200, leak=MIB),
            batch_size=2,
            shuffle=True,
            num_workers=2,
            persistent_workers=True,
            worker_init_fn=make_late_generator,
            multiprocessing_context=start_method,
            memory_budget="150MiB",
        )
    assert loader.stats().replacements >= 2
    assert sum(warning.category is FlatloadWarning for warning in caught) == 1


GLOBAL_GENERATOR = random.Random(5)


class MoreGenerators(OwnGenerators):
    shared_by_class = random.Random(6)

    def __getitem__(self, index):
        if not hasattr(self, "lazy"):
            self.lazy = random.Random(7)
        return super().__getitem__(index), self.lazy.random(), self.shared_by_class.random(), GLOBAL_GENERATOR.random()


@pytest.mark.filterwarnings("ignore::flatload.FlatloadWarning")
class TestUnderATightBudget:
    def replaced(self, dataset, **options):
        return same_as_torch(dataset, num_workers=2, memory_budget="80MiB", **options).stats().replacements

    @pytest.mark.slow
    def test_generators_made_on_first_use_or_kept_in_a_class_or_module(self):
        assert self.replaced(MoreGenerators(150, leak=MIB))

    def test_a_replacement_sees_the_dataset_as_the_first_worker_did(self):
        def consume(loader):
            batches = iter(loader)
            loader.dataset.records[140]["label"] = loader.dataset.offset = -1
            return list(batches)

        def read(dataset, index):
            dataset.leaked.append(bytearray(b"x") * MIB)
            return dataset.records[index]["label"] + dataset.offset

        assert self.replaced(Holder(150, read, records=records(5000), offset=0, leaked=[]), consume=consume)

    def test_a_stream_that_saves_its_state(self):
        assert self.replaced(StatefulStream(70, leak=MIB), batch_size=2, persistent_workers=True)

    def test_copied_module_globals(self):
        TABLE[:] = [f"{i:0300d}" for i in range(400_000)]
        try:
            assert self.replaced(Computed(200, read_global), consume=list, auto_share=False)
        finally:
            TABLE.clear()


TABLE = []


def read_global(index):
    return sum(map(len, TABLE[index * 2000 : index * 2000 + 2000]))


@pytest.mark.slow
def test_a_stream_without_state_is_warned_of_and_not_replaced():
    with pytest.warns(FlatloadWarning, match="can't be replaced.*state_dict"):
        loader = same_as_torch(Stream(60, leak=MIB), num_workers=2, memory_budget="80MiB")
    assert loader.stats().replacements == 0


class Large(OwnGenerators):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        return sample, torch.full((100_000,), sample[3])


@pytest.mark.slow
def test_50_kills_at_random_moments_change_nothing():
    def digest(loader):
        return [(small, large.min(), large.max()) for small, large in loader]

    options = {"batch_size": 4, "shuffle": True, "num_workers": 3, "worker_init_fn": make_late_generator}
    loader, kills, chance = flatload.DataLoader(Large(600, seconds=0.001), **options), 0, random.Random(0)

    def kill_later(pid):
        time.sleep(chance.random() / 100)
        with contextlib.suppress(ProcessLookupError):  # The last kill had yet to take effect.
            os.kill(pid, signal.SIGKILL)

    def under_fire():
        nonlocal kills
        batches = iter(loader)
        for step, batch in enumerate(batches):
            yield batch
            if kills < 50 and step % 2 and (alive := running(worker.pid for worker in batches._workers)):
                kill_later(chance.choice(alive))
                kills += 1

    seed_all()
    with pytest.warns(FlatloadWarning, match="SIGKILL.*replaced") as caught:
        ours = digest(under_fire())
    seed_all()
    assert_same(ours, digest(torch.utils.data.DataLoader(Large(600), **options)))
    assert kills == 50 and loader.stats().crashes >= 25
    assert sum(warning.category is FlatloadWarning for warning in caught) == 1


def kill_a_worker_midway(loader, steps=(5, 20)):
    batches, seen = iter(loader), []
    for step, batch in enumerate(batches):
        seen.append(batch)
        if step in steps and isinstance(loader, flatload.DataLoader):
            os.kill(batches._workers[0].pid, signal.SIGKILL)
    return seen


@pytest.mark.parametrize(
    "dataset", [OwnGenerators(200), StatefulStream(100), Stream(100)], ids=lambda dataset: type(dataset).__name__
)
def test_a_killed_worker(start_method, dataset):
    # The first kill comes before a map-style worker's first snapshot, and the second after it.
    consume = functools.partial(kill_a_worker_midway, steps=(5, 170))
    with pytest.warns(FlatloadWarning, match="exited unexpectedly"):
        loader = same_as_torch(dataset, consume=consume, num_workers=2, multiprocessing_context=start_method)
    assert loader.stats().crashes == 2


def test_a_worker_killed_between_epochs():
    def consume(loader):
        first = epochs_of(loader, 1)
        if isinstance(loader, flatload.DataLoader):
            os.kill(loader._iterator._workers[1].pid, signal.SIGKILL)
        return first, epochs_of(loader, 1)

    for dataset in (OwnGenerators(9), StatefulStream(9), Stream(9)):
        with pytest.warns(FlatloadWarning, match="exited unexpectedly"):
            same_as_torch(dataset, consume=consume, num_workers=2, persistent_workers=True)


def test_killing_every_child_at_once():
    before = descendants()

    def consume(loader):
        batches = iter(loader)
        first = next(batches)
        if isinstance(loader, flatload.DataLoader):
            for pid in descendants() - before:
                os.kill(pid, signal.SIGKILL)
        return first, list(batches)

    with pytest.warns(FlatloadWarning) as caught:
        same_as_torch(OwnGenerators(40), consume=consume, num_workers=2)
    assert any("see the dataset as it is now" in str(warning.message) for warning in caught)
    assert eventually(lambda: not running(descendants() - before))


def test_a_batch_that_always_kills_its_worker(tmp_path):
    def read(index):
        if index == 7:
            (tmp_path / str(os.getpid())).touch()
            faulthandler.disable()
            ctypes.string_at(0)
        return augmented(index)

    batches = iter(flatload.DataLoader(Computed(20, read), batch_size=2, num_workers=2))
    told = r"^DataLoader worker \(pid \d+\) is killed by signal: Seg.*SIGSEGV.* memory was last \d.*3 times.*\[6, 7\]"
    with pytest.warns(FlatloadWarning), pytest.raises(WorkerCrashError, match=told):
        list(batches)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_worker_that_cannot_start_is_not_retried_for_ever():
    with pytest.raises(WorkerCrashError, match=r"exit code 3.*starting"):
        list(flatload.DataLoader(range(4), num_workers=1, worker_init_fn=lambda worker: os._exit(3)))


def lock_a_file(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.file = h5py.File(dataset.path, "r+")


def read_and_leak(dataset, index):
    if dataset.file is None:
        lock_a_file(0)
    dataset.leaked.append(np.ones(1 << 18))
    return dataset.file["x"][index]


@pytest.mark.parametrize("worker_init_fn", [lock_a_file, None], ids=["at the start", "on first use"])
def test_a_replacement_can_lock_the_file_that_the_old_worker_had(tmp_path, worker_init_fn):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = np.arange(200)
    dataset = Holder(200, read_and_leak, path=tmp_path / "data.h5", file=None, leaked=[])
    loader = flatload.DataLoader(dataset, 4, num_workers=1, worker_init_fn=worker_init_fn, memory_budget="150MiB")
    with pytest.warns(flatload.FlatloadWarning, match="and was replaced"):
        assert torch.cat(list(loader)).tolist() == list(range(200))
