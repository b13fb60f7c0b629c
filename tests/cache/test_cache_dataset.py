"""`CachedDataset`."""

import copy
import gc
import pickle
import random
import time
import warnings

import numpy as np
import pytest
import torch
from cache_support import KIB, LOADER_METHODS, MIB, allocated, loader_class, note, noted, worker_options
from support.datasets import Computed

import flatload
from flatload import CachedDataset


class Images(torch.utils.data.Dataset):
    def __init__(self, log=None, length=24, size=16):
        self.log, self.length, self.size = log, length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if not 0 <= index < self.length:
            raise IndexError(index)
        if self.log:
            note(self.log, int(index))
        return {"image": torch.full((self.size,), float(index)), "label": int(index)}


def augment(sample):
    sample["image"] += torch.rand(()) + random.random() + np.random.rand()
    return sample["image"], sample["label"]


class Augmented(Images):
    def __getitem__(self, index):
        return augment(super().__getitem__(index))


def epochs(loader, count):
    torch.manual_seed(0)
    return [batch for _ in range(count) for batch in loader]


@pytest.mark.parametrize("method", LOADER_METHODS)
@pytest.mark.parametrize("loader", ["torch", "flatload"])
def test_batches_equal_the_uncached_ones_and_each_sample_loads_once(loader, method, tmp_path):
    dataset = CachedDataset(Images(tmp_path / "log"), transform=augment)
    options = {"batch_size": 4, "shuffle": True, **worker_options(method)}
    got = epochs(loader_class(loader)(dataset, **options), 2)
    expected = epochs(torch.utils.data.DataLoader(Augmented(), **options | {"multiprocessing_context": "fork"}), 2)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert noted(tmp_path / "log") == {str(index): 1 for index in range(24)}
    assert dataset.cache_info()[:2] == (24, 24)


def test_worker_threads_share_it_and_an_honest_transform_is_not_blamed():
    class Slow(Images):
        def __getitem__(self, index):
            time.sleep(0.002)
            return super().__getitem__(index)

    dataset = CachedDataset(Slow(), transform=augment)
    batches = epochs(flatload.DataLoader(dataset, batch_size=4, num_workers=3, worker_method="thread"), 2)
    assert torch.cat([labels for _, labels in batches]).tolist() == [*range(24)] * 2
    assert dataset.cache_info()[:2] == (24, 24)


def test_half_of_a_shuffled_data_set_gives_nearly_half_hits():
    dataset = CachedDataset(Images(length=400, size=4 * KIB), max_bytes=200 * 16 * KIB)
    loader = flatload.DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2)
    hits = []
    for _ in range(4):
        assert sorted(label for batch in loader for label in batch["label"].tolist()) == [*range(400)]
        hits.append(dataset.cache_info().hits)
    assert min(np.diff(hits)) >= 0.45 * 400


def test_it_reads_as_the_dataset_does(tmp_path):
    dataset = CachedDataset(images := Images(tmp_path / "log", length=3))
    assert [sample["label"] for sample in dataset] == [0, 1, 2]
    assert dataset[np.int64(1)]["label"] == dataset[torch.tensor(1)]["label"] == 1
    assert noted(tmp_path / "log") == dict.fromkeys("012", 1)
    assert (len(dataset), len(dataset + dataset), dataset.dataset) == (3, 6, images)
    dataset.cache_clear()
    dataset[0]
    assert noted(tmp_path / "log")["0"] == 2


def test_keys_need_not_be_numbers():
    dataset = CachedDataset({"a": 1, ("a", 1): 2, 10: 3})
    assert [dataset[key] for key in ["a", ("a", 1), 10] * 2] == [1, 2, 3] * 2
    assert dataset.cache_info()[:2] == (3, 3)


@pytest.mark.parametrize("size", [4, MIB])
def test_a_transform_that_works_in_place_never_reaches_the_dataset(size):
    samples = [torch.zeros(size)]
    dataset = CachedDataset(samples, max_bytes="1MiB", transform=lambda sample: sample.add_(1))
    assert [float(dataset[0][0]) for _ in range(3)] == [1, 1, 1]


def test_a_shallow_copy_shares_the_samples_under_another_transform():
    train = CachedDataset(Images(), transform=augment)
    val = copy.copy(train)
    val.transform = None
    assert (train[2][1], val[2]["image"].tolist()) == (2, [2.0] * 16)
    assert train.cache_info()[:2] == (1, 1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_saved_copy_starts_empty(duplicate):
    dataset = CachedDataset(Images())
    dataset[0]
    other = duplicate(dataset)
    assert other.cache_info().currsize == 0
    other.dataset.size = 2
    assert (len(other[0]["image"]), len(dataset[0]["image"])) == (2, 16)


class Noisy:
    def __init__(self, draw):
        self.draw = draw
        self.steps = [{"numpy": np.random.default_rng(0), "torch": torch.Generator(), "python": random.Random(0)}]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index + (self.draw(self.steps[0]) if index >= 3 else 0.0)


@pytest.mark.parametrize(
    ("draw", "source"),
    [
        (lambda _: random.random(), "Python's random"),
        (lambda _: np.random.rand(), "numpy.random"),
        (lambda _: float(torch.rand(())), "torch's generator"),
        (lambda own: own["numpy"].random(), r"dataset\.steps\[0\]\['numpy'\]"),
        (lambda own: float(torch.rand((), generator=own["torch"])), r"dataset\.steps\[0\]\['torch'\]"),
        (lambda own: own["python"].random(), r"dataset\.steps\[0\]\['python'\]"),
    ],
)
def test_freezing_an_augmentation_warns_once(draw, source):
    dataset = CachedDataset(Noisy(draw))
    with pytest.warns(flatload.FlatloadWarning, match=f"Noisy drew random numbers from {source}.*transform=") as caught:
        first = [dataset[index] for index in range(16)]
    assert sum(one.category is flatload.FlatloadWarning for one in caught) == 1
    assert [dataset[index] for index in range(16)] == first


@pytest.mark.parametrize("loader", ["torch", "flatload"])
def test_all_workers_and_epochs_give_one_warning_between_them(loader, tmp_path):
    dataset = CachedDataset(Noisy(lambda _: random.random()))

    def record_warnings(_):
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, category, *_: note(tmp_path / "log", category.__name__)

    epochs(loader_class(loader)(dataset, batch_size=2, num_workers=3, worker_init_fn=record_warnings), 2)
    assert noted(tmp_path / "log")["FlatloadWarning"] == 1


def test_the_cache_itself_draws_no_random_numbers():
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = states()
    dataset = CachedDataset(Images(length=100, size=KIB), max_bytes="128KiB")
    assert len(list(dataset) + list(dataset)) == 200
    assert states() == before


def test_bad_arguments_are_explained():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield 1

    for dataset in Stream(), iter([]):
        with pytest.raises(TypeError, match=r"read by index.*@shared_cache"):
            CachedDataset(dataset)
    with pytest.raises(TypeError, match=r"must be callable, not a list.*Compose"):
        CachedDataset([1], transform=[abs])
    with pytest.raises(ValueError, match="max_bytes='big' is not a size"):
        CachedDataset([1], max_bytes="big")


class Module:
    """Its datasets refer back to it, as those of a data module often do."""

    def __init__(self):
        self.datasets = [flatload.CachedDataset(Computed(8, self.decode)) for _ in range(3)]

    def decode(self, index):
        return np.ones(MIB, np.uint8)


def test_datasets_that_are_dropped_together_with_their_owner_free_their_values():
    survivor, module = flatload.CachedDataset(range(1)), Module()
    before = allocated(survivor)
    assert sum(dataset[index].nbytes for dataset in module.datasets for index in range(8)) == 24 * MIB
    assert allocated(survivor) > before + 20 * MIB
    del module
    gc.collect()
    assert allocated(survivor) < before + MIB
