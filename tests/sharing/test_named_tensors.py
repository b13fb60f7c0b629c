"""Under torch's file_system strategy a shared tensor is a named file, which is removed when its count reaches zero."""

import gc
import os

import pytest
import torch
from support.datasets import Holder
from support.processes import eventually

import flatload


def read_row(dataset, index):
    return dataset.table[index].clone().share_memory_()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_file_lasts_as_long_as_the_tensor_and_no_longer(monkeypatch, method):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", "file_system")
    dataset = Holder(12, read_row, table=torch.arange(12.0).share_memory_())
    path = f"/dev/shm{dataset.table.untyped_storage()._share_filename_cpu_()[1].decode()}"
    loader = flatload.DataLoader(dataset, 2, num_workers=2, multiprocessing_context=method)
    assert torch.cat(list(loader)).tolist() == list(range(12)) and os.path.exists(path)
    del loader, dataset
    gc.collect()
    assert eventually(lambda: not os.path.exists(path))
