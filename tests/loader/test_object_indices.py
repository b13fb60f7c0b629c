"""A state is plain data whatever the sampler yields, and loading one builds only what that sampler might yield."""

import collections
import dataclasses
import datetime
import decimal
import enum
import io
import itertools
import logging.config
import pickle
import random
import sys
import types
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import flatload
from flatload.loader.sampling import plain_indices
from flatload.objects.state import from_portable


@dataclasses.dataclass
class Cut:
    number: int
    source: object = None


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    number: int


class Span(NamedTuple):
    start: int
    stop: int


class Split(enum.Enum):
    TRAIN = object()


class Channel(enum.IntFlag):
    LEFT, RIGHT = 1, 2


class Name(str):
    def __str__(self):
        return "another"


class Group(list):
    def __init__(self, label, items):
        super().__init__(items)
        self.label = label


def opened(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


INDICES = [
    *(Cut(1, Cut(2, np.arange(3))), Frozen(1), Span(1, 2), Name("a"), Group("g", [Frozen(2)])),
    *(Split.TRAIN, Channel.LEFT | Channel.RIGHT, [1, Channel.LEFT], Path("a/b"), range(1, 9, 2), (slice(1, None), ...)),
    *(b"", bytearray(b"a"), 1j, {1}, frozenset({Frozen(1)}), {Frozen(1): 2}, {"flatload.numpy": 1, "flatload.part": 2}),
    *(collections.OrderedDict(a=Cut(1)), collections.deque([1], 2), types.SimpleNamespace(a=1), torch.Size([1])),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date(2020, 1, 2), datetime.timedelta(1, 2)),
    *(decimal.Decimal("1.10"), uuid.UUID(int=1), np.array([[Cut(1), None]]), np.random.SeedSequence(1).spawn(2)[1]),
    Cut(1, torch.arange(3)),
]


@pytest.mark.parametrize("index", INDICES, ids=lambda index: type(index).__name__)
def test_an_index_comes_back_as_it_was(index):
    again = plain_indices.decode(opened(plain_indices.encode(index)))
    assert type(again) is type(index) and repr(again) == repr(index)
    assert getattr(again, "__dict__", {}).keys() == getattr(index, "__dict__", {}).keys()


def test_instances_that_refer_to_one_another_and_a_class_of_a_function():
    class Node:
        def __init__(self):
            self.itself = self

    first, second = plain_indices.decode(opened(plain_indices.encode([Node()] * 2)))
    assert type(first) is Node and first is second is first.itself


def test_a_tensor_is_saved_without_the_permutation_that_it_is_a_view_of():
    assert len(pickle.dumps(plain_indices.encode(torch.randperm(100_000)[:4]))) < 1000


@dataclasses.dataclass
class Cuts:
    is_noisy: bool = True

    def __len__(self):
        return 24

    def __getitem__(self, cut):
        return cut.number + self.is_noisy * random.random()


class Shuffled:
    def __iter__(self):
        return (Cut(number, Span(number, 1)) for number in torch.randperm(24).tolist())


class Stateful:
    position = 0

    def __iter__(self):
        while self.position < 24:
            self.position += 1
            yield Cut(self.position, Path("a"))
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


MODES = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "threads": {"num_workers": 2, "worker_method": "thread"},
    "seeded": {"num_workers": 2, "seeding": "sample"},
}


@pytest.mark.parametrize("taken", [3, 7])
@pytest.mark.parametrize("sampler", [Shuffled, Stateful])
@pytest.mark.parametrize("mode", MODES)
def test_a_resume_from_plain_data(mode, sampler, taken):
    def epochs(loader):
        return (batch.tolist() for batch in itertools.chain.from_iterable(itertools.repeat(loader)))

    dataset = Cuts(is_noisy=mode != "threads")  # Threads share the global RNGs.
    first, second = (flatload.DataLoader(dataset, 4, sampler=sampler(), **MODES[mode]) for _ in range(2))
    list(itertools.islice(batches := epochs(first), taken))
    state, rngs = opened(first.state_dict()), (random.getstate(), torch.get_rng_state())
    expected = list(itertools.islice(batches, 8))
    second.load_state_dict(state)
    random.setstate(rngs[0]), torch.set_rng_state(rngs[1])
    assert list(itertools.islice(epochs(second), 8)) == expected


def test_a_batch_that_is_regrouped_twice():
    seen, state = [], {}
    for size in (5, 3, 2):
        loader = flatload.DataLoader(Cuts(), size, sampler=Stateful(), num_workers=1, seeding="sample")
        loader.load_state_dict(state)
        seen += [number for batch in itertools.islice(loader, 99 if size == 2 else 1) for number in batch.tolist()]
        state = opened(loader.state_dict())
    assert list(map(int, seen)) == list(range(1, 25))


def loader_of(indices, **options):
    return flatload.DataLoader(Cuts(), 2, sampler=indices, **{"num_workers": 1, **options})


def state_after_one(indices, **options):
    next(iter(loader := loader_of(indices, **options)))
    return opened(loader.state_dict())


def test_what_cannot_be_saved_is_said_at_once_and_refused_later():
    cuts = [Cut(number, len) for number in range(8)]
    with pytest.warns(flatload.FlatloadWarning, match="hold a builtin_function_or_method"):
        state = state_after_one(cuts)
    (loader := loader_of(cuts)).load_state_dict(state)
    with pytest.raises(flatload.FlatloadError, match="hold a builtin_function_or_method"):
        list(loader)
    # The end of an epoch needs no indices, and nor does a loader without workers.
    loader.load_state_dict({})
    list(loader)
    loader.load_state_dict(opened(loader.state_dict()))
    assert len(list(loader)) == 4
    (loader := loader_of(cuts, num_workers=0)).load_state_dict(state_after_one(cuts, num_workers=0))
    assert len(list(loader)) == 3


def test_a_class_that_the_sampler_has_no_use_for_is_refused():
    state = state_after_one([Cut(number) for number in range(8)])
    with pytest.raises(ValueError, match=r"\.Cut, which isn't from a package that the sampler uses"):
        loader_of(list(range(8))).load_state_dict(state)


def test_a_long_list_of_objects_shows_its_classes():
    cuts = [Cut(number) for number in range(1000)]
    (loader := loader_of(cuts)).load_state_dict(state_after_one(cuts))
    assert next(iter(loader)).long().tolist() == [2, 3]


class Finalized:
    def __del__(self):
        pass


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (("this", "Cut"), "hasn't defined"),
        (("os", "getpid"), "hasn't defined"),
        ((logging.config.__name__, "ConvertingList"), "can't be made from its fields"),
        ((__name__, "Finalized"), "can't be made from its fields"),
        ((__name__, "Split"), "can't be made from its fields"),
    ],
)
def test_a_state_imports_nothing_and_makes_no_object_that_acts_by_itself(name, words):
    ((key, (_, tree)),) = plain_indices.encode(Cut(1)).items()
    with pytest.raises(ValueError, match=words):
        plain_indices.decode({key: ((name,), tree)})
    assert "this" not in sys.modules


def test_bytes_are_never_taken_for_objects():
    with pytest.raises(ValueError, match="damaged"):
        from_portable({"flatload.numpy": ("|O", (1,), bytes(8))})
