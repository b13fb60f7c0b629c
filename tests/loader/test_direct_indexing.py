import os

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from support.datasets import worker_id
from support.drawing import drawn
from support.oracle import assert_same, epochs_of, same_as_torch
from torch.utils.data import DistributedSampler, Subset, TensorDataset

import flatload
from flatload import ArrayDataset
from flatload.loader.fetch.direct import DirectIndexer

FEATURES, LABELS = np.arange(240, dtype=np.float32).reshape(40, 2, 3), np.arange(40) % 3
DATASETS = {
    "tensors": lambda: TensorDataset(torch.tensor(FEATURES).transpose(1, 2), torch.tensor(LABELS).bool()),
    "by position": lambda: ArrayDataset(FEATURES[:, ::-1], torch.tensor(LABELS).bfloat16()),
    "by name": lambda: ArrayDataset(x=np.asfortranarray(FEATURES), y=LABELS.astype(">i2")),
    "one": lambda: ArrayDataset(LABELS),
    "transformed": lambda: ArrayDataset(
        FEATURES, LABELS, batch_transform=lambda b: (b[0].flatten(1) / 2, {"y": b[1].numpy()})
    ),
}
SUBSETS = [
    [5, -1, 7, 7, 0, 3, 9],
    range(9, 0, -1),
    np.array([1, 2, 3, 4, 5, 6, 0]),
    torch.tensor([6, 5, 4, 3, 2, 1, 0]),
]


@drawn(25, st.sampled_from(list(DATASETS)), st.none() | st.sampled_from(SUBSETS), st.data())
def test_same_batches_as_torch(name, indices, data):
    dataset = DATASETS[name]()
    if indices is not None:
        dataset = Subset(Subset(dataset, range(2, 40, 2)), indices)
    orders = [{}, {"shuffle": True}, {"sampler": DistributedSampler(dataset, 2, 1)}, {"sampler": [-1, 0, 2]}]
    options = data.draw(st.sampled_from([*orders, {"sampler": flatload.ShuffleSampler(dataset)}]))
    options |= data.draw(st.sampled_from([{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]))
    options |= data.draw(
        st.sampled_from([{"batch_size": 3}, {"batch_size": 4, "drop_last": True}, {"batch_size": None}])
    )
    stop_after = data.draw(st.sampled_from([None, 1]))
    same_as_torch(dataset, consume=lambda loader: epochs_of(loader, 2, stop_after), **options)


def mapped(folder):
    np.save(folder / "x.npy", FEATURES)
    return TensorDataset(torch.from_numpy(np.load(folder / "x.npy", mmap_mode="c")))


@pytest.mark.parametrize("name", [*DATASETS, "mapped"])
def test_workers_gather_with_one_call_for_each_array(name, tmp_path, monkeypatch):
    dataset = Subset(mapped(tmp_path) if name == "mapped" else DATASETS[name](), range(12))
    expected = list(torch.utils.data.DataLoader(dataset, 4))
    trainer, gather = os.getpid(), DirectIndexer.gather
    monkeypatch.setattr(type(dataset.dataset), "__getitem__", None)
    monkeypatch.setattr(DirectIndexer, "gather", lambda *given: os.getpid() != trainer and gather(*given))
    assert_same(list(flatload.DataLoader(dataset, 4, num_workers=2)), expected)


@pytest.mark.parametrize("dtype", ["f4", "?", "c8", ">i2", "u2"])
def test_rows_that_are_gathered_into_shared_blocks(dtype):
    array = (np.arange(20 * 40_000).reshape(20, 200, 200) % 251).astype(dtype)
    dataset = ArrayDataset(array, array[:, ::2], torch.rand(20, 200, 200).transpose(1, 2))
    same_as_torch(dataset, batch_size=3, sampler=[4, 19, 0, 7, -1, 2, 5], num_workers=1)


CHANGES = {
    "through numpy": lambda array, subset: array.fill(-1),
    "in place": lambda array, subset: subset.dataset.tensors[0].add_(100),
    "other tensors": lambda array, subset: setattr(subset.dataset, "tensors", (torch.zeros(32),)),
    "other indices": lambda array, subset: subset.indices.reverse(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_workers_see_a_change_only_if_torchs_do(change, start_method):
    def run(kind):
        subset = Subset(TensorDataset(torch.from_numpy(array := np.arange(32))), list(range(32)))
        # Only the second batch is under way when the change is made, and it is left out.
        batches = iter(kind(subset, 4, num_workers=1, prefetch_factor=1, multiprocessing_context=start_method))
        next(batches)
        change(array, subset)
        return list(batches)[1:]

    assert_same(run(flatload.DataLoader), run(torch.utils.data.DataLoader))


def test_a_batch_is_gathered_in_one_call():
    sizes = []
    dataset = ArrayDataset(LABELS, batch_transform=lambda batch: sizes.append(len(batch[0])) or batch)
    list(flatload.DataLoader(dataset, 16))
    assert sizes == [16, 16, 8]


class Overridden(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__(index), worker_id()


def test_a_subclass_with_its_own_getitem_takes_the_ordinary_path():
    same_as_torch(Overridden(torch.arange(9)), batch_size=2, num_workers=2)


def test_nothing_is_copied_and_batches_are_the_consumers_own():
    array = np.zeros((4, 2))
    dataset = ArrayDataset(array)
    array[1] = 7
    (batch,) = next(iter(flatload.DataLoader(dataset, 2)))
    batch += 1
    assert_same([batch[1], dataset[1]], [torch.full((2,), 8.0).double(), (torch.full((2,), 7.0).double(),)])


@pytest.mark.parametrize("name", ["tensors", "by name"])
def test_a_row_out_of_range(name):
    with pytest.raises(IndexError):
        list(flatload.DataLoader(DATASETS[name](), 2, sampler=[0, 40]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ArrayDataset(x=FEATURES, y=LABELS[1:]), "x has 40, y has 39"),
        (lambda: ArrayDataset(FEATURES, y=LABELS), "all by position or all by name"),
        (lambda: ArrayDataset([1, 2]), "numpy.asarray"),
        (lambda: ArrayDataset(names=np.array(["a"])), "names.*dtype"),
        (lambda: ArrayDataset(LABELS, batch_transform=lambda batch: batch[0].sum())[0], "first dimension"),
    ],
)
def test_bad_arrays_are_named(make, message):
    with pytest.raises(flatload.FlatloadError, match=message):
        make()


def workers_memory_after_a_split(rows):
    dataset = torch.utils.data.random_split(TensorDataset(torch.zeros(rows)), [0.9, 0.1])[0]
    loader = flatload.DataLoader(dataset, 4096, True, num_workers=2, persistent_workers=True)
    assert sum(len(batch) for (batch,) in loader) == len(dataset)
    return loader.stats().worker_bytes


@pytest.mark.slow
def test_workers_copy_nothing_of_a_splits_indices():
    small, large = map(workers_memory_after_a_split, (100_000, 2_000_000))
    assert large - small < 12 << 20  # The list's slots alone take 14 MiB in each worker.
