"""Under `seeding="sample"` the batches don't depend on the workers."""

import itertools
import random

import numpy as np
import pytest
import torch
from support.datasets import Computed, Holder, Stream
from support.oracle import assert_same, epochs_of, global_draws, seed_all
from support.seeded import Noisy, indices_in, noisy_collate, seeded
from torch.utils import data

import flatload
from flatload.objects.seeding import RngSeeder


def same_for_any_workers(make, counts=(0, 1, 3), consume=epochs_of, **options):
    results = []
    for workers in counts:
        extra = {name: value() if name in ("generator", "sampler") else value for name, value in options.items()}
        if not workers:
            extra.pop("persistent_workers", None)
        results.append(consume(seeded(make(), num_workers=workers, **extra)))
    for result in results[1:]:
        assert_same(result, results[0])
    return results[0]


def test_batches_and_the_loops_own_draws_are_the_same_for_any_workers(any_start_method):
    counts = (0, 1) if any_start_method == "spawn" else (0, 1, 3, 8)
    options = {"shuffle": True, "collate_fn": noisy_collate, "multiprocessing_context": any_start_method}
    same_for_any_workers(lambda: Noisy(50), counts, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"persistent_workers": True, "shuffle": True},
        {"batch_size": None, "shuffle": True},
        {"drop_last": True, "shuffle": True, "generator": lambda: torch.Generator().manual_seed(3)},
        {"sampler": lambda: flatload.ShuffleSampler(30, num_replicas=2, rank=1)},
        {"batch_size": 1, "batch_sampler": [range(3), (4, 5), [9]]},
    ],
    ids=["persistent", "unbatched", "generator", "ShuffleSampler", "batch_sampler"],
)
def test_options_that_change_torchs_schedule_with_workers(options):
    same_for_any_workers(lambda: Noisy(30), (0, 2), **options)


def test_a_loop_that_never_asks_for_the_end_of_an_epoch():
    def consume(loader):
        return [list(itertools.islice(loader, len(loader))) for _ in range(2)]

    same_for_any_workers(lambda: Noisy(8), (0, 2), consume, shuffle=True, generator=torch.Generator)


def test_the_order_and_the_global_rngs_are_those_of_torch_without_workers():
    seed_all()
    expected = epochs_of(data.DataLoader(range(30), 4, shuffle=True))
    assert_same(epochs_of(seeded(range(30), shuffle=True, num_workers=2)), expected)


def test_seeding_without_workers_keeps_the_loops_spare_normal_deviates():
    def draws():
        return random.gauss(0, 1), np.random.randn()

    seed_all()
    expected = [draws() for _ in range(5)]
    assert [draws() for _ in seeded(Noisy(20))] == expected


def test_no_two_draws_are_alike_even_of_one_sample():
    loader = seeded(Noisy(1), sampler=[0] * 12, num_workers=2, persistent_workers=True)
    draws = torch.cat([batch[1] for _ in range(2) for batch in loader])
    floats = draws[:, [column for column in range(draws.shape[1]) if column != 6]]
    assert floats.unique().numel() == floats.numel()


def test_ranks_that_are_seeded_alike_get_different_draws():
    samplers = [data.DistributedSampler(range(8), 2, rank) for rank in (0, 1)]
    draws = torch.cat([batch[1][:, 0] for sampler in samplers for batch in seeded(Noisy(8), sampler=sampler)])
    assert draws.unique().numel() == 8


class DrawsAsItGoes:
    def __iter__(self):
        for _ in range(40):
            yield (np.random.randint(10) + random.randrange(10) + int(torch.randint(10, ()))) % 30


def test_a_sampler_that_shares_the_global_rngs_with_the_model():
    seen = same_for_any_workers(lambda: Noisy(30), sampler=DrawsAsItGoes)
    first, second = (indices_in(batch for batch, _ in epoch) for epoch in (seen[:10], seen[11:21]))
    assert first != second and len(set(first)) > 10


class Cursor:
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position % 999


@pytest.mark.parametrize("sampler", [data.RandomSampler(range(999), True, generator=torch.Generator()), Cursor()])
def test_leaving_an_epoch_warns_if_the_sampler_has_run_ahead(sampler):
    loader = seeded(Noisy(999), 64, sampler=sampler, num_workers=1)
    next(iter(loader))
    with pytest.warns(flatload.FlatloadWarning, match="left early"):
        iter(loader)


class Together(Noisy):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def noisy_rows(batch):
    return batch + torch.rand(len(batch))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Together(30),
        lambda: data.Subset(Together(30), range(20)),
        lambda: flatload.ArrayDataset(torch.arange(30.0), batch_transform=lambda batch: [noisy_rows(batch[0])]),
        lambda: data.TensorDataset(torch.arange(30)),
    ],
    ids=["__getitems__", "Subset", "batch_transform", "TensorDataset"],
)
def test_datasets_that_read_a_batch_in_one_call(make):
    same_for_any_workers(make, (0, 3), shuffle=True)


def test_a_subset_is_seeded_by_the_sample():
    in_twos, in_fives = (torch.cat([b[1] for b in seeded(data.Subset(Noisy(20), range(10)), size)]) for size in (2, 5))
    assert torch.equal(in_twos, in_fives)


def lazily(dataset, index):
    if dataset.rng is None:
        dataset.rng = np.random.default_rng()
    return dataset.rng.random()


def test_an_rng_that_is_created_on_first_use():
    same_for_any_workers(lambda: Holder(30, lazily, rng=None))


def lazily_in_step(dataset, index):
    if not hasattr(dataset, "image"):
        dataset.image, dataset.mask = random.Random(5), random.Random(5)
    return dataset.image.random() - dataset.mask.random() + dataset.image.random() * dataset.mask.random()


def test_rngs_that_are_created_in_the_middle_of_an_epoch():
    def make():
        return data.ConcatDataset([Computed(20, float), Holder(10, lazily, rng=None), Holder(10, lazily_in_step)])

    seen = same_for_any_workers(make)
    assert all((batch >= 0).all() for batch, _ in seen[:10])


def test_a_new_bit_generator_in_the_middle_of_an_epoch():
    first = np.random.get_bit_generator()
    try:
        next(batches := iter(seeded(Noisy(20))))
        np.random.set_bit_generator(np.random.PCG64(1))
        assert [np.random.rand() for _ in batches] == np.random.RandomState(np.random.PCG64(1)).rand(4).tolist()
    finally:
        np.random.set_bit_generator(first)


def test_a_sample_can_return_its_seed():
    assert torch.cat(list(seeded(Computed(40, lambda _: torch.initial_seed())))).unique().numel() == 40


def reseed_alike(worker):
    dataset = data.get_worker_info().dataset
    dataset.image, dataset.mask = random.Random(worker), random.Random(worker)


def both(dataset, index):
    return dataset.image.random(), dataset.mask.random()


def test_an_rng_that_worker_init_fn_replaces():
    def make():
        return Holder(30, both, image=random.Random(), mask=random.Random())

    same_for_any_workers(make, worker_init_fn=reseed_alike)


def test_rngs_that_were_seeded_alike_stay_in_step():
    loader = seeded(Holder(12, both, image=random.Random(7), mask=random.Random(7)))
    for images, masks in [*loader, *loader]:
        assert torch.equal(images, masks) and images.unique().numel() == 4


def counting(dataset, index):
    dataset.count += 1
    return dataset.count


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "dataset",
    [
        Computed(12, lambda _: np.random.default_rng().random()),
        Holder(12, counting, count=0),
        flatload.ArrayDataset(np.zeros(12), batch_transform=lambda _: [np.random.default_rng().random(4)]),
    ],
)
def test_what_seeding_does_not_fix_gives_one_warning(dataset, workers):
    with pytest.warns(flatload.FlatloadWarning, match="read twice with the same seeds") as caught:
        loader = seeded(dataset, num_workers=workers)
        assert len([*loader, *loader]) == 6
    assert sum(one.category is flatload.FlatloadWarning for one in caught) == 1


def test_very_many_rngs_are_seeded_with_a_warning_of_the_cost():
    def make():
        return Holder(8, lambda self, i: self.rngs[i].random(), rngs=[random.Random() for _ in range(200)])

    with pytest.warns(flatload.FlatloadWarning, match="seeds them all"):
        same_for_any_workers(make, (0, 2))


def test_pythons_rng_is_given_a_whole_state():
    """Its memory is written directly."""
    rng = random.Random()
    rng.gauss(0, 1)
    (seeder := RngSeeder({"rng": rng})).seed(1 << 100)
    _, (*table, position), spare = rng.getstate()
    assert table == np.random.RandomState(table[0]).get_state()[1].tolist() and (position, spare) == (624, None)
    with seeder.preserved():
        first = rng.random()
    assert rng.random() == first


def test_the_seeds_never_change():
    """Users reproduce their runs from them."""
    loader = seeded(Computed(2, lambda _: global_draws()), generator=torch.Generator().manual_seed(1))
    assert [round(float(column[1]), 6) for column in next(iter(loader))] == [0.783731, 0.465474, 0.267752]


@pytest.mark.parametrize(
    ("dataset", "options", "error", "words"),
    [
        (range(4), {"seeding": "batch"}, ValueError, 'seeding must be "worker" or "sample"'),
        (range(4), {"seeding": "sample", "worker_method": "thread"}, ValueError, "threads share the global RNGs"),
        (Stream(4), {"seeding": "sample"}, ValueError, "map-style datasets only"),
        (range(4), {"on_error": None}, ValueError, "on_error must be"),
        (Stream(4), {"on_error": "skip"}, ValueError, "map-style datasets only"),
        (range(4), {"max_errors": -1}, ValueError, "0 or more"),
        (range(4), {"max_errors": 1.5}, TypeError, "whole number"),
        (range(4), {"sample_timeout": 0}, ValueError, "above 0"),
        (range(4), {"sample_timeout": float("nan")}, ValueError, "above 0"),
        (range(4), {"sample_timeout": "1m"}, TypeError, "number of seconds"),
        (range(4), {"sample_timeout": 1, "num_workers": 0}, ValueError, "needs workers"),
        (range(4), {"sample_timeout": 1, "worker_method": "thread"}, ValueError, "can't be stopped"),
    ],
)
def test_bad_options_are_refused_when_the_loader_is_built(dataset, options, error, words):
    with pytest.raises(error, match=words) as raised:
        flatload.DataLoader(dataset, **{"num_workers": 1} | options)
    assert isinstance(raised.value, flatload.FlatloadError)


def test_install_seeds_torchs_own_loader():
    expected = list(seeded(Noisy(12), shuffle=True))
    flatload.install(seeding="sample")
    try:
        seed_all()
        assert_same(list(data.DataLoader(Noisy(12), 4, shuffle=True, num_workers=2)), expected)
    finally:
        flatload.uninstall()
