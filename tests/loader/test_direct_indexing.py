import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from support.datasets import worker_id
from support.drawing import drawn
from support.oracle import assert_same, epochs_of, same_as_torch
from support.processes import descendants
from torch.utils.data import DistributedSampler, Subset, TensorDataset

import flatload
from flatload import ArrayDataset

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


@drawn(40, st.sampled_from(list(DATASETS)), st.none() | st.sampled_from(SUBSETS), st.data())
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


def started_workers(dataset, **options):
    before = descendants()
    batches = iter(flatload.DataLoader(dataset, 4, num_workers=2, **options))
    next(batches)
    return bool(descendants() - before)


def test_workers_start_only_when_there_is_work_for_them(tmp_path):
    np.save(tmp_path / "x.npy", FEATURES)
    assert not started_workers(DATASETS["tensors"]())
    assert not started_workers(Subset(DATASETS["by name"](), [1, 2]))
    assert started_workers(DATASETS["transformed"]())
    assert started_workers(DATASETS["tensors"](), worker_init_fn=int)
    assert started_workers(DATASETS["tensors"](), collate_fn=len)
    assert started_workers(ArrayDataset(np.load(tmp_path / "x.npy", mmap_mode="r")))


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
