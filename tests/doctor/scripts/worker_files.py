"""A worker opens a file for each sample and closes none, until it can open no more."""

import resource

from common import STEPS, train
from torch.utils.data import DataLoader, Dataset


class Shards(Dataset):
    def __init__(self):
        self.handles = {}

    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, index):
        self.handles[index] = open(__file__, "rb")  # noqa: SIM115
        return self.handles[index].read(1)[0]


resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
train(DataLoader(Shards(), 4, num_workers=2))
