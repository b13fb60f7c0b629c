"""Hit rates, beside those of an LRU cache that holds as many values."""

import functools

import numpy as np
import pytest
from cache_support import KIB, MIB

from flatload import shared_cache


def hit_rates(rounds, size=4 * KIB, limit=2 * MIB):
    """Ours in each round of keys, LRU's in each, and how many values fit."""
    ours = shared_cache(limit)(lambda key: bytes(size))
    mine = [rate(ours, keys) for keys in rounds]
    held = ours.cache_info().currsize
    lru = functools.lru_cache(held)(abs)
    return mine, [rate(lru, keys) for keys in rounds], held


def rate(cached, keys):
    before = cached.cache_info().hits
    for key in keys:
        cached(int(key))
    return (cached.cache_info().hits - before) / len(keys)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("shuffled", [True, False])
def test_epochs_over_twice_what_fits_hit_nearly_half(shuffled, rng):
    ours, lru, held = hit_rates([rng.permutation(960) if shuffled else range(960) for _ in range(6)])
    assert 460 < held < 500
    assert min(ours[1:]) > 0.45
    assert max(lru) < 0.2


def test_a_few_repeats_in_each_epoch_cost_little(rng):
    """As when a distributed sampler pads an epoch, or one sample stands in for unreadable ones."""
    epochs = [rng.permutation([*range(960), *[rng.integers(960)] * 8]) for _ in range(6)]
    ours, _, _ = hit_rates(epochs)
    assert min(ours[1:]) > 0.45


def test_a_pass_over_other_data_does_not_flush_the_training_set(rng):
    ours, lru, _ = hit_rates([rng.permutation(400), range(1000, 3000), rng.permutation(400)])
    assert (ours[2], lru[2]) == (1, 0)


def test_a_new_data_set_takes_the_place_of_an_old_one(rng):
    ours, _, _ = hit_rates([rng.permutation(400) + 1000 * (epoch >= 2) for epoch in range(7)])
    assert ours[1] == 1
    assert ours[-1] > 0.95


@pytest.mark.parametrize(("size", "limit", "width"), [(4 * KIB, 2 * MIB, 250), (256 * KIB, 8 * MIB, 15)])
def test_a_sliding_window_is_followed(size, limit, width, rng):
    reads = np.arange(width * 240)
    ours, lru, held = hit_rates(np.split(reads // 30 + rng.integers(0, width, len(reads)), 4), size, limit)
    assert width < held < 2.2 * width
    assert np.mean(ours[1:]) > 0.9 * np.mean(lru[1:])


def test_popular_values_stay(rng):
    ours, lru, _ = hit_rates([rng.zipf(1.1, 3000) for _ in range(3)])
    assert ours[-1] > 0.95 * lru[-1]


def test_bursts_are_served_by_a_full_cache():
    """As when the rows of one chunk are read in turn."""
    ours, _, _ = hit_rates([range(1000), np.arange(1000, 1500).repeat(4)])
    assert ours[1] == 0.75
