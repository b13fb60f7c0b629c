"""What reading changes in a dataset travels, is shown not to matter, is rebuilt, or is warned of before any batch."""

import argparse
import collections
import gc
import itertools
import multiprocessing
import random
import time
import types
import warnings
import weakref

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
from flatload.objects import plain_pickle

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


@pytest.mark.parametrize("other", ["a_leak", "a large cache of decoded samples"])
def test_a_set_of_seen_samples_travels_apart_from_what_another_object_keeps(other):
    habits = (other, "helper", 0), ("distinct_samples", "collate", 230)
    assert is_exact_and_quiet(Run(habits, workers=0, events=((22, "resume"),)))


@pytest.mark.parametrize("name", LARGE)
def test_a_large_change_that_matters_is_rebuilt_in_the_first_epoch_and_warned_of_later(name):
    habits = ((name, "dataset", 0),)
    assert outcome(Run(habits, workers=1, persistent=True, batch_size=2, events=((90, "resume"),)))[0] == "exact"
    assert outcome(Run(habits, workers=0, events=SECOND_EPOCH))[0] == "warned"


class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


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


class Options(dict):
    pass


def count_on_itself(_, *, calls=[0]):  # noqa: B006
    count_on_itself.calls += 1
    calls[0] += 1
    return min(count_on_itself.calls, calls[0])


def count_in(counts, key="n"):
    counts[key] += 1
    return counts[key]


KEEPERS = {
    "short rows": (lambda: [{"n": 0} for _ in range(80)], lambda rows: count_in(rows[50])),
    "many numbers": (lambda: dict.fromkeys(range(5000), 0), lambda counts: count_in(counts, 4321)),
    "a dict's subclass": (lambda: Options(n=0), count_in),
    "a UserDict": (lambda: collections.UserDict(n=0), count_in),
    "arguments": (lambda: argparse.Namespace(n=0), lambda arguments: count_in(vars(arguments))),
    "a function": (lambda: None, count_on_itself),
}


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_counter_travels_in_any_small_keeper(keeper):
    def make():
        count_on_itself.calls = count_on_itself.__kwdefaults__["calls"][0] = 0
        dataset = Holder(40, lambda self, _: self.count(self.kept) > 30, kept=new(), count=count)
        return flatload.DataLoader(dataset, None)

    new, count = KEEPERS[keeper]
    list(itertools.islice(first := make(), 20))
    state = through_a_file(first.state_dict())
    (second := make()).load_state_dict(state)
    assert list(second) == [False] * 10 + [True] * 10


class Adding:
    def __init__(self, number):
        self.number = number

    def __call__(self, index):
        return index + self.number


def test_a_transform_that_was_swapped_since_the_last_check_is_warned_of():
    def read(dataset, index):
        if index == 19:
            dataset.transform = Adding(1000)
        return dataset.transform(index)

    first, second = (flatload.DataLoader(Holder(40, read, transform=Adding(0)), None) for _ in range(2))
    list(itertools.islice(first, 21))
    second.load_state_dict(through_a_file(first.state_dict()))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert next(iter(second)) == 1021 or said


@pytest.mark.parametrize("make", [lambda: np.str_(""), lambda: torch.tensor([1j]).conj()], ids=["no text", "conjugate"])
def test_a_value_that_is_not_just_its_bytes_travels(make):
    def read(dataset, index):
        if index == 0:
            dataset.kept = make()
        return index

    first, second = (flatload.DataLoader(Holder(40, read, kept=None), None) for _ in range(2))
    list(itertools.islice(first, 20))
    second.load_state_dict(through_a_file(first.state_dict()))
    assert list(second) == list(range(20, 40)) and second.dataset.kept == make()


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


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Streamed], ids=["map-style", "a stream"])
def test_what_the_program_sets_for_the_next_epoch_is_kept(wrap):
    def make():
        inner = Holder(100, lambda self, index: self.order[index] + self.offset, order=list(range(100)), offset=0)
        return inner, flatload.DataLoader(wrap(inner), None)

    (inner, first), (resumed, second) = make(), make()
    for epoch in (0, 1):
        inner.order, inner.offset = random.Random(epoch).sample(range(100), 100), 1000 * epoch
        list(first)
    second.load_state_dict(first.state_dict())
    resumed.order, resumed.offset = list(reversed(range(100))), 0
    assert list(second) == resumed.order == list(reversed(range(100)))


def test_a_trainer_that_the_dataset_counts_in_keeps_what_the_program_sets():
    def read(dataset, index):
        dataset.trainer.samples += 1
        return dataset.trainer.samples

    runs = [types.SimpleNamespace(samples=0, rate=1.0) for _ in range(2)]
    first, second = (flatload.DataLoader(Holder(8, read, trainer=run), None) for run in runs)
    for _ in itertools.islice(first, 5):
        runs[0].rate /= 2
    second.load_state_dict(first.state_dict())
    runs[1].rate = 0.7
    assert list(second) == [6, 7, 8] and runs[1].rate == 0.7


def test_attributes_that_hold_the_same_list_still_do():
    def read(dataset, index):
        dataset.current.append(index)
        return len(dataset.lists["a"])

    def make():
        lists = {"a": []}
        return flatload.DataLoader(Holder(400, read, lists=lists, current=lists["a"]), None, num_workers=1)

    first, second = make(), make()
    list(itertools.islice(first, 300))
    second.load_state_dict(first.state_dict())
    with warnings.catch_warnings(action="ignore", category=FlatloadWarning):
        assert list(second) == list(range(301, 401))


@pytest.mark.filterwarnings("ignore:DataLoader worker")
def test_a_replacement_neither_writes_to_shared_memory_nor_loses_it():
    def read(dataset, index):
        dataset.kept["reads"] += 1
        time.sleep(0.002)
        return dataset.weight.item(), dataset.kept["weight"].item()

    weight = np.frombuffer(multiprocessing.RawArray("d", 1))
    dataset = Holder(600, read, weight=torch.from_numpy(weight), kept={"reads": 0, "weight": weight})
    batches = iter(flatload.DataLoader(dataset, None, num_workers=1))
    for value in (1, 2):
        weight[0] = value
        list(itertools.islice(batches, 250 // value**4))
    with warnings.catch_warnings(action="ignore", category=FlatloadWarning):
        batches._workers[0].kill()
        list(itertools.islice(batches, 20))
        assert weight[0] == 2
        weight[0] = 3
        assert list(batches)[-1] == [3, 3]


class Configured(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parameters = {"strength": 1}


@pytest.mark.parametrize("workers", [0, 1])
def test_no_object_that_a_dataset_holds_ends_a_run(workers):
    tree = {"children": [{}]}
    tree["children"][0]["parent"] = tree
    odd = {"sparse": torch.eye(3).to_sparse(), "tree": tree, "nameless": eval("lambda: 0", {}), "module": Configured()}
    first, second = (
        flatload.DataLoader(Holder(90, lambda _, i: i, **odd), None, num_workers=workers) for _ in range(2)
    )
    list(itertools.islice(first, 80))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(range(80, 90))


def test_what_a_dataset_lets_go_of_is_freed():
    def read(dataset, index):
        dataset.chunk = {"rows": np.zeros(9)}
        return index

    loader = flatload.DataLoader(Holder(9, read, chunk={"rows": np.zeros(9)}), None)
    rows = weakref.ref(loader.dataset.chunk["rows"])
    list(loader), list(loader)
    gc.collect()
    assert rows() is None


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


class Unrepeatable(torch.utils.data.IterableDataset):
    position = 0

    def __iter__(self):
        self.leaked = []
        while self.position < 120:
            self.position += 1
            self.leaked.append(bytearray(b"x") * (2 << 20))
            yield random.SystemRandom().getrandbits(60)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_the_default_budget_does_not_end_a_run_whose_stream_is_never_the_same(short_of_memory):
    loader = flatload.DataLoader(Unrepeatable(), 4, num_workers=1)
    with pytest.warns(FlatloadWarning) as caught:
        assert len(list(loader)) == 30
    assert loader.stats().replacements == 0 and any("other samples each time" in str(one.message) for one in caught)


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


@pytest.mark.parametrize("wrap", [list, lambda rows: {"rows": rows}])
def test_a_large_container_is_found_too_large_from_a_few_of_its_items(wrap, monkeypatch):
    reduce, read = plain_pickle.reduce_bare_tensor, []
    monkeypatch.setattr(plain_pickle, "reduce_bare_tensor", lambda tensor: read.append(tensor) or reduce(tensor))
    with pytest.raises(plain_pickle.TooLargeError):
        plain_pickle.dumps(wrap([torch.ones(4) for _ in range(10_000)]), 16 << 10, {})
    assert 0 < len(read) <= 16
    small = wrap(list(range(3000)))
    assert plain_pickle.loads(plain_pickle.dumps(small, 16 << 10, {}), {}) == small
