"""Datasets and loops for `seeding="sample"`, whose samples don't show the worker that read them."""

import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

import flatload
from support.oracle import global_draws, seed_all


class Noisy(Dataset):
    """A sample is its index, and draws from the global RNGs and from one of each kind of its own, none seeded."""

    def __init__(self, length, seconds=None):
        self.length, self.seconds = length, seconds or {}
        self.python, self.modern = random.Random(), np.random.default_rng()
        self.transforms = [{"legacy": np.random.RandomState()}, np.random.Generator(np.random.Philox())]
        self.tensors = np.random.Generator(np.random.MT19937())

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index in self.seconds:
            time.sleep(self.seconds[index])
        legacy, philox = self.transforms[0]["legacy"], self.transforms[1]
        own = self.python.gauss(0, 1), self.modern.integers(99, dtype=np.uint32), legacy.randn(), philox.random()
        return index, torch.tensor([*global_draws(), np.random.randn(), torch.randn(()), *own, self.tensors.random()])


def noisy_collate(samples):
    return [*default_collate(samples), torch.tensor(global_draws())]


def seeded(dataset, batch_size=4, **options):
    seed_all()
    if not options.get("num_workers"):
        options.pop("multiprocessing_context", None)
    return flatload.DataLoader(dataset, batch_size, seeding="sample", **options)


def indices_in(batches):
    return [index for batch in batches for index in batch[0].tolist()]


def by_index(batches):
    return {index: row for batch in batches for index, row in zip(batch[0].tolist(), batch[1].tolist(), strict=True)}
