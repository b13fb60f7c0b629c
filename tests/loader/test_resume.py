"""An unbroken run is the oracle."""

import copy
import io
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import Computed, OwnGenerators, StatefulStream, Stream, make_late_generator
from support.drawing import drawn
from support.oracle import assert_same, global_draws, seed_all
from support.processes import in_fresh_process
from torch.utils import data

import flatload
from flatload import FlatloadError, FlatloadWarning
from flatload.distributed import ranks

FIXTURES = Path(__file__).parents[1] / "fixtures"
EPOCHS = 3


def steps(loader, first_epoch=0):
    """Yields the epoch with each batch, and once more at the epoch's end."""
    for epoch in range(first_epoch, EPOCHS):
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(epoch)
        for step, batch in enumerate(loader):
            yield epoch, step, batch, global_draws()
        yield epoch, None, None, None


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def check_resume(make_loader, stop):
    """Save after `stop` steps, and go on in a new loader."""
    seed_all()
    unbroken = make_loader()
    run = steps(unbroken)
    done = list(itertools.islice(run, stop))
    state = through_a_file(unbroken.state_dict())
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state()
    expected = [step[2:] for step in run if step[1] is not None]

    seed_all(99)
    resumed = make_loader()
    resumed.load_state_dict(state)
    random.setstate(generators[0]), np.random.set_state(generators[1]), torch.set_rng_state(generators[2])
    first_epoch = done[-1][0] + state["finished"] if done else 0
    assert_same([step[2:] for step in steps(resumed, first_epoch) if step[1] is not None], expected)


class StatefulSampler(data.Sampler):
    def __init__(self, length):
        self.length, self.position, self.passes = length, 0, 0

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            yield (self.position * 7 + self.passes) % self.length
        self.position, self.passes = 0, self.passes + 1

    def __len__(self):
        return self.length

    def state_dict(self):
        return {"position": self.position, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


ORDERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "generator": lambda n: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "distributed": lambda n: {"sampler": data.DistributedSampler(range(n), 2, 1)},
    "weighted": lambda n: {"sampler": data.WeightedRandomSampler([1.0] * n, n)},
    "ours": lambda n: {"sampler": flatload.ShuffleSampler(n)},
    "stateful": lambda n: {"sampler": StatefulSampler(n)},
}
WORKERS = [
    {},
    {"num_workers": 2},
    {"num_workers": 2, "persistent_workers": True, "worker_init_fn": make_late_generator},
]


@drawn(
    15,
    st.sampled_from(list(ORDERS)),
    st.sampled_from(WORKERS),
    st.sampled_from([None, 2, 3]),
    st.booleans(),
    st.integers(0, 16),
)
def test_map_style(order, workers, batch_size, direct, stop):
    def make_loader():
        dataset = (
            data.TensorDataset(torch.arange(20)) if direct and "worker_init_fn" not in workers else OwnGenerators(20)
        )
        return flatload.DataLoader(dataset, batch_size, **ORDERS[order](20), **workers)

    check_resume(make_loader, stop)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The iterable dataset can't save")
@settings(max_examples=8)
@given(
    st.sampled_from([Stream, StatefulStream]), st.sampled_from(WORKERS), st.sampled_from([None, 2]), st.integers(0, 12)
)
def test_streams(kind, workers, batch_size, stop):
    def make_loader():
        return flatload.DataLoader(kind(7), batch_size, **workers)

    check_resume(make_loader, stop)


def test_each_start_method(start_method):
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start_method}
    check_resume(lambda: flatload.DataLoader(OwnGenerators(200), 2, shuffle=True, **options), 90)


def test_a_stream_without_state_is_replayed_with_a_warning():
    with pytest.warns(FlatloadWarning, match="read again"):
        check_resume(lambda: flatload.DataLoader(Stream(9), num_workers=2), 5)


def test_little_is_loaded_again():
    reads = torch.zeros(2, dtype=torch.int64).share_memory_()

    def read(index):
        reads[data.get_worker_info().id] += 1
        return index

    loader, resumed = (flatload.DataLoader(Computed(9000, read), None, num_workers=2) for _ in range(2))
    assert sum(1 for _ in itertools.islice(loader, 8000)) == 8000
    resumed.load_state_dict(loader.state_dict())
    reads.zero_()
    assert list(resumed) == list(range(8000, 9000))
    assert reads.sum() < 5000


def test_saving_twice_over_and_the_state_is_a_copy():
    make = lambda: flatload.DataLoader(range(40), None, shuffle=True, num_workers=1, generator=torch.Generator())  # noqa: E731
    expected, seen, state = list(make()), [], {}
    for _ in range(4):
        loader = make()
        loader.load_state_dict(state)
        batches = iter(loader)
        seen += itertools.islice(batches, 10)
        state = loader.state_dict()
        frozen = copy.deepcopy(state)
        list(batches)
        assert_same(state, frozen)
        state["_iterator_finished"] = False
    assert seen == expected


def test_loading_leaves_the_global_generators_alone():
    loader, resumed = (flatload.DataLoader(range(99), shuffle=True, num_workers=1) for _ in range(2))
    next(iter(loader))
    seed_all(5)
    expected = global_draws()
    seed_all(5)
    resumed.load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert global_draws() == expected


@pytest.mark.parametrize("kind", [data.DistributedSampler, flatload.ShuffleSampler])
@pytest.mark.parametrize("workers", [0, 2])
def test_another_ranks_state_restores_the_position(monkeypatch, kind, workers):
    def loader_of(rank, epoch):
        loader = flatload.DataLoader(
            range(60), 2, sampler=kind(range(60), num_replicas=2, rank=rank), num_workers=workers
        )
        loader.sampler.set_epoch(epoch)
        return loader

    first = loader_of(0, 3)
    list(itertools.islice(first, 4))
    state, resumed = first.state_dict(), loader_of(1, 0)
    monkeypatch.setattr(ranks, "rank", lambda: 1)
    with pytest.warns(FlatloadWarning, match="saved by rank 0"):
        resumed.load_state_dict(state)
    assert_same(list(resumed), list(loader_of(1, 3))[4:])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 3}, "batch_size was 2 and is 3"),
        ({"num_workers": 1}, "num_workers was 0 and is 1"),
        ({"dataset": range(11)}, "dataset length was 10 and is 11"),
        ({"shuffle": True}, "sampler was 'SequentialSampler'"),
    ],
)
def test_a_state_that_does_not_fit(change, named):
    options = {"dataset": range(10), "batch_size": 2}
    with pytest.raises(FlatloadError, match=named):
        flatload.DataLoader(**options | change).load_state_dict(flatload.DataLoader(**options).state_dict())


def test_states_that_are_not_ours_or_are_too_new():
    loader = flatload.DataLoader(range(3))
    with pytest.raises(FlatloadError, match="not the state of"):
        loader.load_state_dict({"_snapshot": 1})
    with pytest.raises(FlatloadError, match="Upgrade"):
        loader.load_state_dict(loader.state_dict() | {"format": 99})


def fixture_loader(name):
    dataset, options = {
        "workers": (OwnGenerators(400), {"sampler": flatload.ShuffleSampler(400), "num_workers": 2}),
        "shuffle": (range(400), {"shuffle": True}),
        "stream": (StatefulStream(400), {"num_workers": 1}),
    }[name]
    seed_all()
    return flatload.DataLoader(dataset, 2, **options)


def fixture_state(name):
    loader = fixture_loader(name)
    list(itertools.islice(loader, 150))
    return loader.state_dict()


@pytest.mark.parametrize("name", ["workers", "shuffle", "stream"])
def test_a_state_of_format_1_opens(name):
    expected, resumed = list(fixture_loader(name))[150:], fixture_loader(name)
    resumed.load_state_dict(torch.load(FIXTURES / "loader-states-1.pt", weights_only=True)[name])
    assert_same(list(resumed), expected)


def go_on_from(path):
    loader = fixture_loader("workers")
    loader.load_state_dict(torch.load(path, weights_only=True))
    return [batch[3].tolist() for batch in loader]


@pytest.mark.slow
def test_a_new_process_goes_on(tmp_path):
    torch.save(fixture_state("workers"), tmp_path / "state.pt")
    expected = [batch[3].tolist() for batch in fixture_loader("workers")][150:]
    assert in_fresh_process(go_on_from, str(tmp_path / "state.pt")) == expected
