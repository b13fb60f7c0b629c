import collections
import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import flatload
from flatload import ShuffleSampler


@pytest.mark.parametrize("length", [0, 1, 2, 3, 97, 16_384, 16_385, 65_537, 100_003, 2**20 + 1])
def test_it_is_a_permutation(length):
    sampler = ShuffleSampler(length, seed=3)
    assert len(sampler) == length
    assert np.array_equal(np.sort(np.fromiter(sampler, np.int64)), np.arange(length))


def chi_square_score(a, b, length, bins=32):
    """Standard deviations from what independent, uniform values would give."""
    counts = np.bincount(a * bins // length * bins + b * bins // length, minlength=bins * bins)
    freedom = (bins - 1) ** 2
    return (((counts - counts.mean()) ** 2 / counts.mean()).sum() - freedom) / np.sqrt(2 * freedom)


@pytest.mark.parametrize("length", [10_000, 20_011, 2**18 + 1])
def test_it_is_well_mixed(length):
    sampler = ShuffleSampler(length)
    first, second, other_seed = (
        np.fromiter(one, np.int64) for one in (sampler, sampler, ShuffleSampler(length, seed=1))
    )
    pairs = [(np.arange(length), first), (first, second), (first, other_seed)]
    pairs += [(first[:-lag], first[lag:]) for lag in (1, 2, int(length**0.5), int(length**0.5) + 1)]
    assert all(abs(chi_square_score(a, b, length)) < 4.5 for a, b in pairs)
    assert chi_square_score(np.arange(length), np.arange(length) * 7919 % length, length) < -4.5  # A stride fails it.


def test_the_order_that_saved_states_rely_on_is_fixed():
    firsts = [list(itertools.islice(ShuffleSampler(length, seed=1), 4)) for length in (10, 10**9)]
    assert firsts == [[1, 5, 8, 0], [886014252, 935686022, 419411716, 472691523]]


def test_each_pass_is_new_unless_set_epoch_chooses():
    sampler = ShuffleSampler(range(50))
    first, _, third = list(sampler), next(iter(sampler)), list(sampler)
    assert first != third
    sampler.set_epoch(2)
    assert list(sampler) == third


@pytest.mark.parametrize("length", [0, 2, 12, 13, 20_001])
@pytest.mark.parametrize("drop_last", [False, True])
def test_shards_cover_it(length, drop_last):
    whole = list(ShuffleSampler(length))
    shards = [list(ShuffleSampler(length, num_replicas=4, rank=rank, drop_last=drop_last)) for rank in range(4)]
    merged = list(itertools.chain(*zip(*shards, strict=True)))
    assert merged == (whole[: length - length % 4] if drop_last else (whole * 4)[: length + -length % 4])


def test_ranks_come_from_torch_distributed():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=2, world_size=3, store=FakeStore())
    try:
        assert list(ShuffleSampler(10)) == list(ShuffleSampler(10, num_replicas=3, rank=2))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("taken", [0, 7, 30])
def test_saved_state(taken):
    sampler, resumed = ShuffleSampler(30), ShuffleSampler(30)
    expected = [*sampler, *sampler][taken:]
    sampler.set_epoch(0)
    collections.deque(itertools.islice(sampler, taken), maxlen=0)
    resumed.load_state_dict(sampler.state_dict())
    assert [*resumed, *resumed][: len(expected)] == expected
    with pytest.raises(flatload.FlatloadError, match="length"):
        ShuffleSampler(31).load_state_dict(sampler.state_dict())


def test_memory_is_constant():
    tracemalloc.start()
    try:
        assert len(set(itertools.islice(ShuffleSampler(10**15), 1000))) == 1000
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{"seed": 0.5}, {"rank": 2, "num_replicas": 2}, {"num_replicas": 2}])
def test_bad_arguments(options):
    with pytest.raises(flatload.FlatloadError, match=next(iter(options))):
        ShuffleSampler(5, **options)
