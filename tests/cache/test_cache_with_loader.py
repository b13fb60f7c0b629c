"""Wrapping a dataset in `CachedDataset` hides nothing from the loader."""

import os
import signal
import time

import numpy as np
import pytest
import torch

import flatload


class Records:
    def __init__(self, count):
        self.records = [{"path": f"{index}.jpg", "label": index} for index in range(count)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.records[index]["label"]


class Jitter:
    def __init__(self, fuse=None):
        self.rng, self.fuse = np.random.default_rng(0), fuse

    def __call__(self, label):
        time.sleep(0.3 * (label == 32))  # Long enough for a snapshot, or the replacement would replay from the start.
        if label == 50 and self.fuse and not self.fuse.exists():
            self.fuse.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return label + self.rng.random()


def test_the_wrapped_datasets_records_are_shared():
    loader = flatload.DataLoader(flatload.CachedDataset(Records(200_000)), batch_size=4, num_workers=2)
    batches = iter(loader)
    assert next(batches).tolist() == [0, 1, 2, 3]
    assert [part.path for part in loader.stats().shared] == ["dataset.dataset.records"]


def test_a_replacement_worker_continues_the_transforms_own_generator(tmp_path):
    def epoch(loader, fuse):
        return list(loader(flatload.CachedDataset(Records(80), transform=Jitter(fuse)), batch_size=4, num_workers=2))

    with pytest.warns(flatload.FlatloadWarning):
        got = epoch(flatload.DataLoader, tmp_path / "fuse")
    torch.testing.assert_close(got, epoch(torch.utils.data.DataLoader, None), rtol=0, atol=0)
