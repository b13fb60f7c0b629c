"""Each sample is computed slowly, in as many workers as there are cores."""

import os

from common import train
from torch.utils.data import DataLoader, Dataset


class Table(Dataset):
    def __len__(self):
        return 100_000

    def lookup(self, index):
        return sum(row == index for row in range(400_000))

    def __getitem__(self, index):
        return self.lookup(index)


os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
train(DataLoader(Table(), 16, num_workers=1), steps=30)
