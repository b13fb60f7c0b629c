"""Samplers resume with the indices of an unbroken run, whatever they do to get them."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.oracle import global_draws, seed_all
from support.resumable import LENGTH, OWN_SAMPLERS, DrawsEachIndexLate, ShufflesEachBucketLate, ShufflesInPlace
from support.state_machine import rng_states, set_rng_states, through_a_file
from torch.utils import data

import flatload
from flatload.loader.sampling.lengths import safe_length
from flatload.objects import rng_log


def train(loader, epochs):
    """The model draws from the global RNGs after each batch."""
    for _ in range(epochs):
        for batch in loader:
            yield batch.tolist(), global_draws()


def check_resume(make, stop, per_epoch, epochs=3):
    seed_all()
    first = make()
    run = train(first, epochs)
    list(itertools.islice(run, stop))
    state, rngs = through_a_file(first.state_dict()), rng_states()
    expected, second = list(run), make()
    second.load_state_dict(state)
    set_rng_states(rngs)
    assert list(train(second, epochs - (stop - (not state["finished"])) // per_epoch)) == expected


@pytest.mark.parametrize(("workers", "stop"), [(0, 1), (0, 23), (0, 32), (1, 19), (1, 30), (1, 32)])
@pytest.mark.parametrize("kind", [*OWN_SAMPLERS, lambda: flatload.ShuffleSampler(LENGTH)])
def test_three_epochs(kind, workers, stop):
    options = {"num_workers": workers, "worker_method": "thread"}
    check_resume(lambda: flatload.DataLoader(range(LENGTH), 3, sampler=kind(), **options), stop, LENGTH // 3)


def test_a_late_draw_at_each_of_many_steps():
    check_resume(lambda: flatload.DataLoader(range(2000), 2, sampler=DrawsEachIndexLate(2000)), 901, 1000, 1)


def test_more_late_draws_than_a_state_has_room_for(monkeypatch):
    monkeypatch.setattr(rng_log, "_MOST_BYTES", 20_000)
    check_resume(lambda: flatload.DataLoader(range(800), 4, sampler=ShufflesEachBucketLate(800)), 181, 200, 1)
    with pytest.raises(flatload.FlatloadError, match="more often than a state has room for"):
        check_resume(lambda: flatload.DataLoader(range(800), 4, sampler=DrawsEachIndexLate(800)), 181, 200, 1)


@pytest.mark.parametrize("nested", [False, True])
def test_a_long_list_that_is_shuffled_in_place(nested):
    def make():
        sampler = ShufflesInPlace(5000)
        sampler.order = [[index] for index in sampler.order] if nested else sampler.order
        return flatload.DataLoader(np.arange(5000), 500, sampler=sampler)

    check_resume(make, 13, 10)


def test_a_state_that_holds_only_the_epoch():
    class Epochs(data.DistributedSampler):
        def state_dict(self):
            return {"epoch": self.epoch}

        def load_state_dict(self, state):
            self.epoch = state["epoch"]

    check_resume(lambda: flatload.DataLoader(range(24), 2, sampler=Epochs(range(24), 1, 0)), 6, 12)


def test_the_callers_weights_stay_the_callers():
    def make(weights):
        return flatload.DataLoader(range(9), None, sampler=data.WeightedRandomSampler(weights, 20))

    first, second = make(old := torch.ones(9).double()), make(new := torch.ones(9).double())
    list(first)
    old[0] = 5
    list(itertools.islice(batches := iter(first), 4))
    old[:] = new[:] = torch.eye(9)[3]
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches) and list(second) == [3] * 20
    new[:] = torch.eye(9)[4]
    assert list(second) == [4] * 20


def test_odd_samplers_that_torch_accepts():
    class Odd:
        def __init__(self):
            self.order, self.scores, self.sparse = (
                torch.empty(0, dtype=torch.long),
                torch.ones(6),
                torch.eye(2).to_sparse(),
            )

        def __iter__(self):
            torch.randperm(6, out=self.order)
            self.scores[0] = torch.ones((), requires_grad=True) * 2
            return ((int(index) for index in pair) for pair in self.order.view(3, 2))

    loader = flatload.DataLoader(range(6), batch_sampler=Odd())
    assert [sorted(torch.cat([batch.resize_(9)[:2] for batch in loader]).tolist()) for _ in range(2)] == [
        [*range(6)]
    ] * 2


def test_a_sampler_that_cannot_be_repeated_raises():
    class Unseeded(ShufflesInPlace):
        def __iter__(self):
            return iter(random.SystemRandom().sample(self.order, len(self)))

    with pytest.raises(flatload.FlatloadError, match="its Unseeded was run again it gave other indices"):
        check_resume(lambda: flatload.DataLoader(range(LENGTH), 3, sampler=Unseeded()), 5, LENGTH // 3)


def test_weights_that_the_training_loop_keeps_changing():
    class Adaptive:
        def __init__(self):
            self.offset = self.position = 0

        def __iter__(self):
            while self.position < 20:
                self.position += 1
                yield self.position + self.offset

        def state_dict(self):
            return dict(vars(self))

        def load_state_dict(self, state):
            vars(self).update(state)

    first, second = (flatload.DataLoader(range(99), 2, sampler=Adaptive()) for _ in range(2))
    batches = iter(first)
    for _ in range(6):
        next(batches)
        first.sampler.offset += 5
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat(list(second)), torch.cat(list(batches)))


def test_what_the_caller_set_for_the_next_epoch_is_kept():
    class Reordered(ShufflesInPlace):
        def set_epoch(self, number):
            self.order = random.Random(number).sample(range(LENGTH), LENGTH)

        def __iter__(self):
            return iter(self.order)

    first, second = (flatload.DataLoader(range(LENGTH), None, sampler=Reordered()) for _ in range(2))
    for number in range(2):
        first.sampler.set_epoch(number)
        list(first)
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(2)
    assert list(second) == random.Random(2).sample(range(LENGTH), LENGTH)


def test_a_trainer_that_the_sampler_refers_to_is_left_alone():
    class Trainer:
        def __init__(self, epoch):
            self.epoch, self.step = epoch, 0

    def make(trainer):
        sampler = ShufflesInPlace()
        sampler.trainer = trainer
        return flatload.DataLoader(range(LENGTH), 3, sampler=sampler)

    first, second = make(Trainer(3)), make(trainer := Trainer(7))
    for _ in itertools.islice(itertools.chain(first, first), 20):
        first.sampler.trainer.step += 1
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 12 and vars(trainer) == {"epoch": 7, "step": 0}


class Sized:
    def __init__(self):
        self.buckets, self.size, self.calls, self.inner = [[1, 2], [3, 4, 5, 6]], 2, 0, data.RandomSampler(range(3))

    def __iter__(self):
        self.calls += 1
        return iter(range(3))

    @property
    def total(self):
        return sum(len(bucket) // self.size for bucket in self.buckets)

    def count(self):
        self.calls += 1
        return 3


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (lambda self: self.total, 3),
        (lambda self: len(self.inner), 3),
        (lambda self: len(list(iter(self))), None),
        (lambda self: sum(1 for _ in self), None),
        (lambda self: sum(1 for _ in self.inner), None),
        (lambda self: self.count(), None),
    ],
)
def test_a_length_is_asked_for_only_if_that_is_harmless(length, expected):
    sampler, before = type("Sampler", (Sized,), {"__len__": length})(), torch.get_rng_state()
    assert safe_length(sampler, None) == expected
    assert safe_length(data.BatchSampler(sampler, 3, False), None) == (expected and 1)
    assert sampler.calls == 0 and torch.equal(torch.get_rng_state(), before)
