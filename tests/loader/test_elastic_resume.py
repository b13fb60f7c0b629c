"""Under `seeding="sample"` a state loads with other workers, another batch size or another number of ranks."""

import io
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import Holder
from support.oracle import assert_same, global_draws
from support.seeded import Noisy, by_index, indices_in, seeded
from torch.utils import data

import flatload


def saved_after(loader, count):
    """Return the first batches, the state as it comes back from a file, and the rest."""
    batches = iter(loader)
    head = list(itertools.islice(batches, count))
    torch.save(loader.state_dict(), file := io.BytesIO())
    file.seek(0)
    return head, torch.load(file, weights_only=True), batches


def resumed(loader, state):
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("after", [0, 3, 13])
@pytest.mark.parametrize(
    "workers",
    [{"num_workers": 1}, {}, {"num_workers": 2, "prefetch_factor": 5, "persistent_workers": True}],
    ids=["one", "none", "persistent"],
)
def test_saved_with_four_workers_and_resumed_with_others(workers, after):
    def make(**options):
        return seeded(Noisy(50), shuffle=True, generator=torch.Generator().manual_seed(1), **options)

    _, state, rest = saved_after(first := make(num_workers=4), after)
    expected = [epoch for epoch in (list(rest), list(first)) if epoch]
    second = resumed(make(**workers), state)
    assert_same([list(second) for _ in expected], expected)


def test_only_one_delivered_batch_is_read_again():
    def make(reads):
        return seeded(Holder(40, lambda self, i: self.reads.append(i) or i, reads=reads), shuffle=True)

    head, state, _ = saved_after(make([]), 5)
    rest = torch.cat(list(resumed(make(reads := []), state))).tolist()
    assert reads[:4] in [batch.tolist() for batch in head] and reads[4:] == rest
    assert sorted(rest + torch.cat(head).tolist()) == list(range(40))


class Lazy(data.Sampler):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        left = list(range(self.length))
        while left:
            yield left.pop(np.random.randint(len(left)))


SAMPLERS = {
    "shuffle": lambda length: data.RandomSampler(range(length)),
    "lazy": Lazy,
    "ShuffleSampler": flatload.ShuffleSampler,
    "DistributedSampler": lambda length: data.DistributedSampler(range(length), 1, 0),
}


@settings(max_examples=60)
@given(
    st.sampled_from(sorted(SAMPLERS)),
    st.integers(1, 40),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), min_size=1, max_size=3),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
)
def test_any_series_of_batch_sizes_gives_the_same_samples(sampler, length, stretches, last_size, drop_last, in_order):
    def make(size, drop_last=drop_last):
        return seeded(Noisy(length), size, sampler=SAMPLERS[sampler](length), drop_last=drop_last, in_order=in_order)

    # A lazy sampler's RNGs are seeded for each group that it gives, so its order depends on the first batch size.
    expected, seen, state = list(make(stretches[0][0], drop_last=False)), [], {}
    for size, count in stretches:
        head, state, _ = saved_after(resumed(make(size), state), count)
        seen += head
        if state["finished"]:
            break
    else:
        rest = list(resumed(make(size := last_size), state))
        assert all(len(batch[0]) == size for batch in rest[: None if drop_last else -1])
        seen += rest
    count = len(indices_in(seen))
    assert count == length or (drop_last and length - count < size)
    assert indices_in(seen) == indices_in(expected)[:count]
    assert by_index(seen).items() <= by_index(expected).items()


def test_another_batch_size_when_workers_had_drawn_the_dropped_tail():
    def make(size, **options):
        return seeded(data.TensorDataset(torch.arange(23)), size, drop_last=True, **options)

    _, state, _ = saved_after(make(8, num_workers=4), 1)
    assert indices_in(resumed(make(5), state)) == list(range(8, 23))


def sharded(kind, length, ranks, rank, size, drop_last=False, **options):
    sampler = kind(range(length), num_replicas=ranks, rank=rank, seed=5, drop_last=drop_last)
    return seeded(Noisy(length), size, sampler=sampler, **options)


KINDS = [flatload.ShuffleSampler, data.DistributedSampler]


@pytest.mark.parametrize("kind", KINDS)
def test_saved_on_two_ranks_and_resumed_on_three(kind):
    loaders = [sharded(kind, 61, 2, rank, 4, num_workers=2) for rank in range(2)]
    runs = []
    for loader in loaders:
        loader.sampler.set_epoch(3)
        torch.manual_seed(0)
        runs.append(saved_after(loader, 2))
    before = [batch for head, _, _ in runs for batch in head]
    unbroken = by_index([batch for _, _, rest in runs for batch in rest])
    loaders = [resumed(sharded(kind, 61, 3, rank, 4, num_workers=1), runs[rank % 2][1]) for rank in range(3)]
    after = [list(loader) for loader in loaders]
    assert list(map(len, after)) == [4, 4, 4]
    after = [batch for batches in after for batch in batches]
    assert sorted(indices_in(before + after)) == list(range(61))
    assert by_index(after).items() <= unbroken.items()
    for loader in loaders:
        loader.sampler.set_epoch(4)
    assert {index for loader in loaders for index in indices_in(loader)} == set(range(61))


@settings(max_examples=40)
@given(
    st.sampled_from(KINDS),
    st.integers(4, 70),
    st.lists(st.tuples(st.integers(1, 4), st.sampled_from([None, 1, 3]), st.integers(1, 4)), min_size=2, max_size=3),
    st.booleans(),
)
def test_any_series_of_jobs_gives_each_sample_once_but_for_padding(kind, length, jobs, drop_last):
    seen, state = Counter(), {}
    for number, (ranks, size, count) in enumerate(jobs, 1):
        if state and (size is None) != (jobs[0][1] is None):
            size = jobs[0][1]
        loaders = (resumed(sharded(kind, length, ranks, rank, size, drop_last), state) for rank in range(ranks))
        runs = [saved_after(loader, None if number == len(jobs) else count) for loader in loaders]
        assert len({len(head) for head, _, _ in runs}) == 1
        seen.update(index for head, _, _ in runs for batch in head for index in np.ravel(batch[0]).tolist())
        if (state := runs[-1][1])["finished"]:
            break
    spare = length - len(seen) if drop_last else seen.total() - length
    assert spare < ranks and (seen.total() == len(seen) if drop_last else len(seen) == length)


@pytest.mark.parametrize("kind", KINDS)
def test_a_finished_epoch_is_followed_by_the_next_on_other_ranks(kind):
    _, state, _ = saved_after(sharded(kind, 20, 2, 0, 5), 2)
    loader, expected = resumed(sharded(kind, 20, 4, 3, 5), state), sharded(kind, 20, 4, 3, 5)
    for one in (loader, expected):
        one.sampler.set_epoch(1)
    assert indices_in(loader) == indices_in(expected)


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("kind", [data.DistributedSampler, None])
def test_another_ranks_state_gives_this_ranks_own_remaining_samples(monkeypatch, kind, in_order):
    def make(rank):
        sampler = kind(range(80), 2, rank) if kind else range(rank, 80, 2)
        return seeded(Noisy(80), 4, sampler=sampler, in_order=in_order)

    _, state, _ = saved_after(make(0), 3)
    monkeypatch.setattr("flatload.distributed.ranks.rank", lambda: 1)
    with pytest.warns(flatload.FlatloadWarning, match="saved by rank 0"):
        assert indices_in(resumed(make(1), state)) == indices_in(make(1))[12:]


def test_the_loops_own_rngs_are_left_alone():
    _, state, _ = saved_after(seeded(Noisy(20), sampler=Lazy(20)), 2)
    loader = seeded(Noisy(20), sampler=Lazy(20))
    expected = global_draws()
    loader = resumed(seeded(Noisy(20), sampler=Lazy(20)), state)
    assert len(list(loader)) == 3 and global_draws() == expected


class Curriculum(Noisy):
    stage = 0

    def __getitem__(self, index):
        return self.stage

    def state_dict(self):
        return {"stage": self.stage}

    def load_state_dict(self, state):
        self.stage = state["stage"]


def test_the_datasets_own_state_is_restored():
    loader = seeded(Curriculum(8), num_workers=1)
    loader.dataset.stage = 2
    _, state, _ = saved_after(loader, 1)
    assert next(iter(resumed(seeded(Curriculum(8)), state))).tolist() == [2] * 4


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({"seeding": "worker"}, {"seeding": "worker", "num_workers": 1}, 'saved under seeding="sample" allows this'),
        ({"seeding": "worker"}, {}, "seeding was 'worker' and is 'sample'"),
        ({}, {"seeding": "worker"}, "seeding was 'sample' and is 'worker'"),
        ({}, {"drop_last": True}, "drop_last"),
        *(
            (
                {"sampler": flatload.ShuffleSampler(20, num_replicas=2, rank=0), **both},
                {"sampler": flatload.ShuffleSampler(20, num_replicas=3, rank=0, seed=seed), **both},
                words,
            )
            for both, seed, words in [({"in_order": False}, 0, "in_order=True"), ({}, 1, "sampler seed")]
        ),
    ],
)
def test_what_can_not_change_is_refused(before, after, words):
    first, second = (flatload.DataLoader(Noisy(20), 2, **{"seeding": "sample"} | one) for one in (before, after))
    _, state, _ = saved_after(first, 1)
    with pytest.raises(ValueError, match=words):
        second.load_state_dict(state)
