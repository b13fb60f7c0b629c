"""What reading changes in a dataset travels, is shown not to matter, is rebuilt, or is warned of before any batch."""

import itertools
import multiprocessing
import random
import time
import types
import warnings

import numpy as np
import psutil
import pytest
import torch
from support.datasets import Computed, Holder
from support.oracle import assert_same, same_as_torch, seed_all
from support.programs.habits import HABITS, HARMLESS
from support.programs.interrupted import HOMES, Run, generate, outcome
from support.state_machine import through_a_file

import flatload
from flatload import FlatloadWarning

# A threshold of 230 reads is passed only after the resume, so the batches that are checked can't show a lost counter.
SECOND_EPOCH = ((55, "resume"),)
LARGE = [name for name in HABITS if name.startswith(("a large", "flagged", "memoised")) and name not in HARMLESS]


def is_exact_and_quiet(run):
    result, said, _ = outcome(run)
    return (result, [one for one in said if "can't save its place" not in one]) == ("exact", [])


@pytest.mark.parametrize("name", [name for name in HABITS if name not in LARGE])
def test_a_small_or_harmless_change_resumes_exactly_and_at_once(name):
    assert is_exact_and_quiet(Run(((name, "dataset", 230),), workers=0, events=SECOND_EPOCH))
    assert is_exact_and_quiet(Run(((name, "transform", 230),), workers=1, persistent=True, events=SECOND_EPOCH))


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("source", ["a subset", "a stream with state"])
def test_a_counter_is_found_wherever_it_is_kept(source, home):
    assert is_exact_and_quiet(Run((("warm_up", home, 230),), source, workers=0, events=SECOND_EPOCH))


@pytest.mark.parametrize("source", ["map-style", "a stream with state", "a stream"])
def test_a_counter_travels_beside_a_cache_that_does_not(source):
    habits = ("warm_up", "dataset", 230), ("an_lru_cache_with_accounts", "transform", 0)
    assert is_exact_and_quiet(Run(habits, source, workers=1, persistent=True, events=SECOND_EPOCH))


@pytest.mark.parametrize("name", LARGE)
def test_a_large_change_that_matters_is_rebuilt_in_the_first_epoch_and_warned_of_later(name):
    habits = ((name, "dataset", 0),)
    assert outcome(Run(habits, workers=1, persistent=True, batch_size=2, events=((90, "resume"),)))[0] == "exact"
    assert outcome(Run(habits, workers=0, events=SECOND_EPOCH))[0] == "warned"


READS = 0


def count_in_a_global(index):
    global READS
    READS += 1
    return READS > 30


def test_a_counter_in_a_global_travels():
    global READS
    READS, first = 0, flatload.DataLoader(Computed(40, count_in_a_global), None)
    list(itertools.islice(first, 20))
    state, second = through_a_file(first.state_dict()), flatload.DataLoader(Computed(40, count_in_a_global), None)
    READS = 0
    second.load_state_dict(state)
    assert list(second) == [False] * 10 + [True] * 10


def test_what_the_training_loop_owns_or_sets_is_left_alone():
    def make():
        dataset = Holder(8, lambda self, index: self.size, size=1, trainer=types.SimpleNamespace(step=0))
        return flatload.DataLoader(dataset, None)

    first, second = make(), make()
    for size in (2, 3):
        first.dataset.size = size
        for _ in first:
            first.dataset.trainer.step += 1
    second.load_state_dict(first.state_dict())
    second.dataset.size = 4
    assert list(second) == [4] * 8 and second.dataset.trainer.step == 0


def test_a_dataset_that_uses_up_its_records_still_resumes():
    def make():
        dataset = Holder(9000, lambda self, index: self.rows[index].pop("x"), rows=[{"x": n} for n in range(9000)])
        return flatload.DataLoader(dataset, 100, num_workers=1, in_order=False)

    first, second = make(), make()
    batches = iter(first)
    list(itertools.islice(batches, 85))
    second.load_state_dict(first.state_dict())
    with warnings.catch_warnings(action="ignore", category=FlatloadWarning):
        assert_same(list(second), list(batches))


def crop(dataset, index):
    if index not in dataset.cache:
        dataset.cache[index] = dataset.draw(), np.ones(25_000)
        time.sleep(0.001)
    return dataset.cache[index][0]


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=8 << 30, available=700 << 20))


def test_the_default_budget_leaves_a_cache_that_values_depend_on_and_names_it(short_of_memory):
    options = {"batch_size": 16, "num_workers": 1, "persistent_workers": True}
    with pytest.warns(FlatloadWarning) as caught:
        loader = same_as_torch(Holder(1200, crop, cache={}, draw=lambda: random.random()), **options)
    assert loader.stats().replacements == 0
    assert sum("can't be replaced" in str(one.message) and "dataset.cache" in str(one.message) for one in caught) == 1


def test_the_default_budget_still_recycles_for_a_cache_that_they_do_not_depend_on(short_of_memory):
    with pytest.warns(FlatloadWarning) as caught:
        loader = same_as_torch(Holder(1200, crop, cache={}, draw=float), batch_size=16, num_workers=1)
    assert loader.stats().replacements and not any("unbroken" in str(one.message) for one in caught)


def test_what_a_resume_has_to_say_comes_before_its_first_batch():
    def read(index):
        time.sleep(0.3 * (is_resumed.value and index % 2))
        return index + is_resumed.value * (index % 2)

    is_resumed = multiprocessing.RawValue("i")
    first, second = (flatload.DataLoader(Computed(8, read), None, num_workers=2) for _ in range(2))
    list(itertools.islice(first, 2))
    is_resumed.value = 1
    second.load_state_dict(first.state_dict())
    with pytest.warns(FlatloadWarning, match="came out differently"):
        assert next(iter(second)) == 2


@pytest.mark.parametrize(
    "options",
    [{"seeding": "sample"}, {"seeding": "sample", "num_workers": 2}, {"worker_method": "thread", "num_workers": 2}],
    ids=str,
)
def test_other_data_is_noticed_under_sample_seeding_and_threads(options):
    seed_all()
    first, same, other = (flatload.DataLoader(torch.arange(40) + start, 4, True, **options) for start in (0, 0, 1))
    batches = iter(first)
    list(itertools.islice(batches, 5))
    same.load_state_dict(state := through_a_file(first.state_dict()))
    assert_same(list(same), list(batches))
    other.load_state_dict(state)
    with pytest.warns(FlatloadWarning, match="data has changed"):
        next(iter(other))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_generated_run_never_differs_in_silence(seed):
    result, said, _ = outcome(generate(seed))
    assert result != "silent", (generate(seed), said)
