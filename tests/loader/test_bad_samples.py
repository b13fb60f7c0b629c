"""Samples that raise, kill their worker or never return."""

import ctypes
import faulthandler
import itertools
import json
import operator
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from support.datasets import Holder, records
from support.oracle import assert_same, seed_all
from support.processes import eventually, running
from support.seeded import Noisy, by_index, indices_in
from torch.utils import data

import flatload

pytestmark = pytest.mark.filterwarnings("ignore::flatload.FlatloadWarning")
either_seeding = pytest.mark.parametrize("seeding", ["worker", "sample"])


def corrupt():
    raise OSError("broken data stream")


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def spin_with_the_gil():
    return sum(itertools.repeat(0))


class Faulty(Noisy):
    """Calls a function before it returns some samples. With a folder, it counts those calls there."""

    def __init__(self, length, faults, folder=None, times=99):
        super().__init__(length)
        self.faults, self.folder, self.times = faults, folder, times
        for rng in (self.python, self.transforms[0]["legacy"]):
            rng.seed(1)
        del self.modern, self.tensors, self.transforms[1]

    def __getitem__(self, index):
        sample = index, torch.tensor([torch.rand(()), self.python.random()])
        if index in self.faults and self.tries(index, add=True) <= self.times:
            self.faults[index]()
        return sample

    def tries(self, index, add=False):
        if self.folder is None:
            return 0
        with open(self.folder / str(index), "ab") as file:
            file.write(b"x" * add)
            return file.tell()


class FaultyTogether(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def load(dataset, batch_size=4, **options):
    seed_all()
    return flatload.DataLoader(dataset, batch_size, **options)


def failed(loader):
    return sorted(error.index for error in loader.stats().errors)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "seeding": "sample"}, {"num_workers": 1, "worker_method": "thread"}],
    ids=["no workers", "workers", "sample seeding", "threads"],
)
def test_an_exception_keeps_its_type_and_message_and_names_the_sample(options):
    batches = iter(load(data.Subset(Faulty(12, {6: corrupt}), range(12)), **options))
    next(batches)
    with pytest.raises(OSError) as raised:
        next(batches)
    assert str(raised.value).strip().endswith("broken data stream") and "index 6" not in str(raised.value)
    assert raised.value.__notes__ == ["It was raised while reading the sample at index 6."]
    assert indices_in(batches) == [8, 9, 10, 11]


def test_an_exception_from_getitems_names_the_batch_and_one_from_collate_fn_no_sample():
    batches = iter(load(FaultyTogether(8, {2: corrupt}), num_workers=1, collate_fn=lambda _: 1 / 0))
    with pytest.raises(OSError) as raised:
        next(batches)
    assert "[0, 1, 2, 3]" in raised.value.__notes__[0]
    with pytest.raises(ZeroDivisionError) as raised:
        next(batches)
    assert not hasattr(raised.value, "__notes__")


@either_seeding
@pytest.mark.parametrize("kind", [Faulty, FaultyTogether])
def test_a_death_names_the_sample(kind, seeding):
    with pytest.raises(flatload.WorkerCrashError, match=r"SIGSEGV while reading the sample at index 6\..*on_error"):
        list(load(kind(12, {6: segfault}), num_workers=2, seeding=seeding))


@either_seeding
def test_ten_corrupt_files_a_segfault_and_an_endless_loop(seeding, start_method, tmp_path):
    faults = {**dict.fromkeys(range(3, 100, 10), corrupt), 41: segfault, 42: spin_with_the_gil}
    dataset = Faulty(100, faults, tmp_path)
    options = {"seeding": seeding, "multiprocessing_context": start_method, "sample_timeout": 1}
    loader = load(dataset, 8, num_workers=3, on_error="skip", **options)
    with pytest.warns(flatload.FlatloadWarning) as caught:
        batches = list(loader)
    assert len(batches) == 13 and indices_in(batches) == [index for index in range(100) if index not in faults]
    messages = {error.index: error.message for error in loader.stats().errors}
    assert sorted(messages) == sorted(faults) and messages[3] == "OSError: broken data stream"
    assert "SIGSEGV" in messages[41] and re.search(r"line \d+ in spin_with_the_gil\n.*in __getitem__$", messages[42])
    assert dataset.tries(41) == dataset.tries(42) == 2
    assert sum("was skipped" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("fault", [corrupt, segfault])
def test_getitems_is_called_again_without_the_bad_samples(fault):
    loader = load(FaultyTogether(12, {5: fault, 6: fault}), num_workers=1, on_error="skip")
    assert indices_in(loader) == [0, 1, 2, 3, 4, 7, 8, 9, 10, 11] and failed(loader) == [5, 6]


class FailsByChance(FaultyTogether):
    def __getitem__(self, index):
        return corrupt() if torch.rand(()) < 0.2 else super().__getitem__(index)


def test_getitems_that_fails_by_chance():
    loader = load(FailsByChance(80, {}), 8, on_error="skip", seeding="sample")
    assert sorted(indices_in(loader) + failed(loader)) == list(range(80))


def test_under_sample_seeding_a_bad_sample_changes_no_other():
    expected = by_index(load(Faulty(20, {}), seeding="sample"))
    seen = by_index(load(Faulty(20, {1: corrupt, 9: segfault}), seeding="sample", num_workers=2, on_error="skip"))
    assert seen == {index: row for index, row in expected.items() if index not in (1, 9)}


@either_seeding
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_replacements_are_the_same_for_any_workers_and_no_batch_is_empty(on_error, seeding):
    bad = [4, 5, 6, 7, 13]
    loaders = (
        load(Faulty(20, dict.fromkeys(bad, corrupt)), on_error=on_error, seeding=seeding, num_workers=workers)
        for workers in (0, 2)
    )
    (first, errors), (second, _) = ((list(loader), failed(loader)) for loader in loaders)
    assert [len(batch[0]) for batch in first] == ([4, 1, 4, 3, 4] if on_error == "skip" else [4] * 5)
    assert indices_in(first) == indices_in(second) and errors == bad and not set(bad) & set(indices_in(first))
    if seeding == "sample":
        assert_same(second, first)


class Evens:
    def __iter__(self):
        return iter(range(0, 40, 2))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": data.SubsetRandomSampler(range(0, 40, 2))},
        {"sampler": data.WeightedRandomSampler([1.0, 0.0] * 20, 20, replacement=False)},
        {"batch_size": 1, "batch_sampler": [[index] for index in range(0, 40, 2)]},
        {"batch_size": None, "sampler": list(range(0, 40, 2))},
        {"sampler": Evens()},
    ],
    ids=["subset", "weighted", "batch_sampler", "unbatched", "unknown"],
)
def test_a_replacement_is_never_a_sample_that_the_sampler_leaves_out(options):
    loader = load(Faulty(40, dict.fromkeys(range(0, 40, 4), corrupt)), on_error="replace", **options)
    seen = [index for batch in loader for index in torch.as_tensor(batch[0]).flatten().tolist()]
    assert len(seen) == 20 and all(index % 4 == 2 for index in seen)


def test_a_replacement_from_beyond_an_unknown_sampler_warns():
    with pytest.warns(flatload.FlatloadWarning, match="from the whole dataset"):
        assert len(list(load(Faulty(40, {2: corrupt}), 1, sampler=Evens(), on_error="skip"))) == 20


def test_a_replacement_may_be_fatal_too():
    faults = {0: corrupt, 1: segfault, 2: segfault, 3: segfault}
    loader = load(Faulty(5, faults), 1, sampler=[0, 1, 2, 3, 4], num_workers=1, on_error="replace")
    assert indices_in(loader) == [4] * 5 and failed(loader) == [0, 1, 2, 3]


def test_a_dataset_with_no_good_sample_raises():
    with pytest.raises(flatload.FlatloadError, match=r"no batch to give.*broken data stream"):
        list(load(Faulty(4, dict.fromkeys(range(4), corrupt)), on_error="skip"))


def test_max_errors_is_for_each_epoch():
    dataset = Faulty(12, {1: corrupt, 5: corrupt})
    loader = load(dataset, on_error="skip", max_errors=2)
    assert len([*loader, *loader]) == 6 and failed(loader) == [1, 5]
    dataset.faults[9] = corrupt
    with pytest.raises(flatload.FlatloadError, match=r"3 samples .* max_errors is 2.* index 9: OSError"):
        list(loader)


def test_an_index_beyond_an_array_is_skipped():
    loader = load(data.TensorDataset(torch.arange(4)), sampler=[0, 9, 1], on_error="skip")
    assert indices_in(loader) == [0, 1] and failed(loader) == [9]


def dump_all(dataset, index):
    """The loader can't tell what is done with a container that is got this way, and so packs it."""
    return len(json.dumps(operator.attrgetter("records")(dataset))) if index == 2 else 0


def test_an_error_that_sharing_caused_is_not_skipped():
    dataset = Holder(4, dump_all, records=records(20_000))
    loader = load(dataset, num_workers=1, multiprocessing_context="forkserver", on_error="skip")
    with pytest.warns(flatload.FlatloadWarning, match="needs a real list"):
        assert len(next(iter(loader))) == 4 and not failed(loader)


@either_seeding
def test_a_state_from_after_a_fatal_sample_resumes(seeding):
    def make():
        return load(Faulty(40, {5: segfault, 6: corrupt}), num_workers=1, on_error="skip", seeding=seeding)

    batches = iter(first := make())
    assert indices_in(itertools.islice(batches, 3)) == [0, 1, 2, 3, 4, 7, 8, 9, 10, 11]
    second = make()
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))
    assert second.stats().crashes == 0


@either_seeding
@pytest.mark.parametrize("fault", [spin_with_the_gil, lambda: os.kill(os.getpid(), signal.SIGSTOP), segfault])
def test_a_sample_that_fails_once_is_no_error(fault, seeding, tmp_path):
    options = {"num_workers": 2, "seeding": seeding, "on_error": "skip", "sample_timeout": 0.5}
    expected = list(load(Faulty(24, {}), **options))
    loader = load(Faulty(24, {13: fault}, tmp_path, times=1), **options)
    assert_same(list(loader), expected)
    assert (failed(loader), loader.stats().crashes) == ([], 1)


def test_a_second_timeout_is_raised_in_its_batchs_turn_and_leaves_no_program_behind(tmp_path):
    def wait_for_a_decoder():
        program = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(99)"])
        (tmp_path / str(program.pid)).touch()
        program.wait()

    batches = iter(load(Faulty(12, {5: wait_for_a_decoder}), num_workers=2, sample_timeout=0.5))
    next(batches)
    with pytest.raises(flatload.WorkerCrashError, match=r"(?s)timed out .* at index 5.*in wait_for_a_decoder"):
        next(batches)
    assert indices_in(batches) == [8, 9, 10, 11]
    pids = [int(file.name) for file in tmp_path.iterdir()]
    assert len(pids) == 2 and eventually(lambda: not running(pids))


class Hangs(data.IterableDataset):
    def __iter__(self):
        yield from range(6)
        spin_with_the_gil()


@pytest.mark.parametrize(
    ("dataset", "collate_fn"), [(Hangs(), None), (range(4), lambda _: spin_with_the_gil())], ids=["stream", "collate"]
)
def test_a_timeout_with_no_sample_to_skip_raises(dataset, collate_fn):
    with pytest.raises(flatload.WorkerCrashError, match=r"(?s)timed out.*tried twice.*in spin_with_the_gil"):
        list(load(dataset, 1, num_workers=1, collate_fn=collate_fn, sample_timeout=0.4))
