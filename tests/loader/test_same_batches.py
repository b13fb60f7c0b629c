"""Differential tests of the arguments: torch's loader is the oracle."""

import inspect
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from support.datasets import Computed, OwnGenerators, Stream, as_list, augmented, make_late_generator, worker_id
from support.drawing import drawn
from support.oracle import assert_same, epochs_of, same_as_torch
from torch.utils import data

import flatload


class SharesGlobalGenerator(data.Sampler):
    """Draws at each step, so its order shows when each index was asked for."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return (int(torch.randint(self.length, ())) for _ in range(self.length))

    def __len__(self):
        return self.length


class EagerBatches:
    """Shuffles inside `iter()`, which torch calls twice."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        order = random.sample(range(self.length), self.length)
        return iter([order[start : start + 1 + start % 3] for start in range(0, self.length, 3)])


ORDERS = {
    "sequential": lambda dataset, generator: {},
    "shuffle": lambda dataset, generator: {"shuffle": True},
    "own generator": lambda dataset, generator: {"sampler": data.RandomSampler(dataset, generator=generator)},
    "more than all": lambda dataset, generator: {
        "sampler": data.RandomSampler(dataset, num_samples=2 * len(dataset) + 1)
    },
    "replacement": lambda dataset, generator: {"sampler": data.RandomSampler(dataset, replacement=True)},
    "distributed": lambda dataset, generator: {"sampler": data.DistributedSampler(dataset, 3, 2, seed=5)},
    "trimmed": lambda dataset, generator: {"sampler": data.DistributedSampler(dataset, 2, 1, drop_last=True)},
    "weighted": lambda dataset, generator: {"sampler": data.WeightedRandomSampler([1.0] * len(dataset), 9)},
    "stepwise": lambda dataset, generator: {"sampler": SharesGlobalGenerator(len(dataset))},
    "list": lambda dataset, generator: {"sampler": [0, 0, len(dataset) - 1]},
    "ours": lambda dataset, generator: {"sampler": flatload.ShuffleSampler(dataset)},
}


@st.composite
def worker_options(draw):
    workers = draw(st.integers(0, 3))
    if not workers:
        return {}
    return {
        "num_workers": workers,
        "prefetch_factor": draw(st.sampled_from([None, 1, 3])),
        "persistent_workers": draw(st.booleans()),
    }


@st.composite
def batching(draw):
    size = draw(st.sampled_from([None, 1, 3, 4, 50]))
    return {"batch_size": size, "drop_last": size is not None and draw(st.booleans())}


@drawn(
    30, st.integers(1, 24), st.sampled_from(list(ORDERS)), batching(), worker_options(), st.booleans(), st.booleans()
)
def test_map_style(length, order, batching, workers, own_generator, interrupted):
    dataset = Computed(length, augmented)
    generator = torch.Generator().manual_seed(7) if own_generator else None
    same_as_torch(
        dataset,
        consume=lambda loader: epochs_of(loader, 3, 1 if interrupted else None),
        generator=generator,
        **ORDERS[order](dataset, generator),
        **batching,
        **workers,
    )


@drawn(15, st.integers(0, 12), batching(), worker_options(), st.booleans())
def test_iterable(length, batching, workers, interrupted):
    consume = lambda loader: epochs_of(loader, 3, 1 if interrupted else None)  # noqa: E731
    # How far torch's workers have read ahead depends on timing once a stream has ended, so none ends before the break.
    same_as_torch(Stream(length + 40 * interrupted), consume=consume, **batching, **workers)


@pytest.mark.parametrize(
    ("method", "persistent"),
    [*itertools.product(["fork", "forkserver"], [False, True]), pytest.param("spawn", True, marks=pytest.mark.slow)],
)
def test_each_start_method(method, persistent):
    options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": persistent}
    same_as_torch(OwnGenerators(20), batch_size=3, shuffle=True, worker_init_fn=make_late_generator, **options)


def test_iterable_under_each_start_method(start_method):
    same_as_torch(Stream(7), batch_size=2, num_workers=2, multiprocessing_context=start_method, persistent_workers=True)


@pytest.mark.parametrize("workers", [0, 2])
def test_batch_sampler_that_shuffles_in_iter(workers):
    same_as_torch(Computed(20, augmented), batch_sampler=EagerBatches(20), num_workers=workers)


def test_empty_dataset():
    assert list(flatload.DataLoader([], num_workers=2)) == []


class Batched(Computed):
    def __getitems__(self, indices):
        return {"whole": list(indices), "kind": type(indices).__name__}


@pytest.mark.parametrize("workers", [0, 2])
def test_getitems_gets_the_whole_list(workers):
    same_as_torch(Batched(9, None), batch_size=4, shuffle=True, collate_fn=as_list, num_workers=workers)


def test_keys_may_be_any_object():
    table = {("a", 1): 1, "b": 2, frozenset({3}): 3}
    same_as_torch(table, sampler=list(table), batch_size=2, num_workers=1)


def describe_worker(index):
    info = data.get_worker_info()
    return (
        info.id,
        info.num_workers,
        str(info.seed),
        len(info.dataset),
        torch.get_num_threads(),
        str(torch.initial_seed()),
    )


def test_worker_info():
    same_as_torch(Computed(4, describe_worker), num_workers=2)
    assert data.get_worker_info() is None


def test_out_of_order_delivers_every_batch_and_does_not_wait_for_a_stuck_one():
    released = torch.multiprocessing.Event()
    dataset = Computed(12, lambda i: i if i or released.wait(60) else -1)
    batches = iter(flatload.DataLoader(dataset, batch_size=None, num_workers=2, in_order=False))
    early = list(itertools.islice(batches, 6))
    released.set()
    assert 0 not in early
    assert sorted([*early, *batches]) == list(range(12))


def test_several_iterators_at_once():
    same_as_torch(
        Computed(10, augmented),
        consume=lambda loader: list(zip(loader, loader, strict=True)),
        shuffle=True,
        num_workers=2,
    )


def test_attributes_are_read_when_the_iterator_is_built():
    def consume(loader):
        loader.collate_fn, loader.num_workers = len, 2
        loader.worker_init_fn = lambda worker: np.random.seed(worker)
        return list(loader)

    same_as_torch(Computed(10, augmented), consume=consume, batch_size=4, num_workers=1)


def test_signature_extends_torchs():
    theirs = list(inspect.signature(data.DataLoader).parameters.values())
    ours = list(inspect.signature(flatload.DataLoader).parameters.values())[: len(theirs)]
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]
    assert issubclass(flatload.DataLoader, data.DataLoader)


def test_iterator_has_a_length_and_refuses_pickling():
    batches = iter(flatload.DataLoader(range(10), batch_size=4, num_workers=1))
    assert len(batches) == 3
    with pytest.raises(NotImplementedError, match="state_dict"):
        batches.__reduce__()


class UnderReported(Stream):
    def __len__(self):
        return 2


def test_overrunning_a_reported_length_warns():
    loader = flatload.DataLoader(UnderReported(3), num_workers=1)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="reported to be 2"):
        assert len(list(loader)) == 3


def test_datapipes_run_on_torchs_iterator():
    pipe = data.datapipes.iter.IterableWrapper(range(4))
    loader = flatload.DataLoader(pipe, batch_size=2)
    with pytest.warns(flatload.FlatloadWarning, match="DataPipes") as caught:
        assert_same([*loader, *loader], [torch.tensor([0, 1]), torch.tensor([2, 3])] * 2)
    assert len(caught) == 1
    assert loader.state_dict() == {}
    with pytest.raises(flatload.FlatloadError, match="memory_budget"):
        flatload.DataLoader(pipe, memory_budget="1GiB")


def test_automatic_worker_count_is_an_int_that_the_budget_limits():
    assert flatload.DataLoader(range(4), num_workers="auto", memory_budget="300MiB").num_workers == 1
    loader = flatload.DataLoader(Computed(64, lambda i: worker_id()), batch_size=None, num_workers="auto")
    assert set(loader) == set(range(loader.num_workers))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"memory_budget": "lots"}, "memory_budget"),
        ({"memory_budget": -1}, "memory_budget"),
        ({"memory_budget": "120%"}, "memory_budget"),
        ({"worker_method": "fibre"}, "worker_method"),
        ({"num_workers": "many"}, "num_workers"),
        ({"cast": {"image": "half"}}, "cast"),
        ({"auto_share": "no"}, "auto_share"),
    ],
)
def test_bad_options_are_refused_when_the_loader_is_built(options, named):
    with pytest.raises(flatload.FlatloadError, match=named):
        flatload.DataLoader(range(4), **options)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine without an accelerator")
def test_pin_memory_without_an_accelerator_warns_and_goes_on():
    with pytest.warns(UserWarning, match="pin_memory"):
        assert_same(
            list(flatload.DataLoader(range(2), batch_size=2, pin_memory=True, num_workers=1)), [torch.arange(2)]
        )
