"""Datasets that several test modules use."""

import os
import random
import time

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


def worker_id():
    info = get_worker_info()
    return -1 if info is None else info.id


class Computed(Dataset):
    """Sample i is `function(i)`."""

    def __init__(self, length, function):
        self.length, self.function = length, function

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


def augmented(index):
    """Shows the index's type, the worker and all three global generators."""
    return index, type(index).__name__, worker_id(), random.random(), np.random.rand(), torch.rand(2)


def image(index):
    return torch.full((3, 64, 64), float(index)), index


def pid(index):
    return os.getpid()


class OwnGenerators(Dataset):
    """Draws from the global generators and from one of each kind of its own, and can be slow or leak."""

    def __init__(self, length, seconds=0.0, leak=0):
        self.length, self.seconds, self.leak, self.leaked = length, seconds, leak, []
        self.python, self.modern = random.Random(1), np.random.default_rng(2)
        self.transforms = [{"legacy": np.random.RandomState(3)}]
        self.late = None

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        if self.leak:
            self.leaked.append(bytearray(b"x") * self.leak)
        own = self.python.random(), self.modern.random(), self.transforms[0]["legacy"].rand()
        return *augmented(index), *own, torch.rand((), generator=self.late and self.late[0])


def make_late_generator(worker):
    info = get_worker_info()
    info.dataset.late = (torch.Generator().manual_seed(info.seed + 1),)


class Stream(IterableDataset):
    """Each worker's share is of a different length."""

    def __init__(self, length, leak=0):
        self.length, self.leak, self.leaked = length, leak, []

    def mine(self):
        return range(self.length + 3 * max(worker_id(), 0))

    def sample(self, index):
        if self.leak:
            self.leaked.append(bytearray(b"x") * self.leak)
        return augmented(index)

    def __iter__(self):
        return map(self.sample, self.mine())


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.mine()):
            self.position += 1
            yield self.sample(self.position - 1)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def records(count):
    return [{"path": f"images/{i:08d}.jpg", "label": i % 1000, "box": [i / 2, i / 3, 5.0, i / 7]} for i in range(count)]


class Holder(Dataset):
    """Holds anything, and reads it with `read(dataset, index)`."""

    def __init__(self, length, read, **held):
        self.length, self.read = length, read
        vars(self).update(held)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self, index)


def read_record(dataset, index):
    return dataset.records[index]


def as_list(samples):
    """A collate function that changes nothing."""
    return samples
