"""Each sample waits for storage, and one does for much longer."""

import time

import torch
from common import train
from torch.utils.data import DataLoader, Dataset


class Remote(Dataset):
    def __len__(self):
        return 1200

    def fetch(self, index):
        time.sleep(0.6 if index == 577 else 0.012)

    def __getitem__(self, index):
        self.fetch(index)
        return index


train(DataLoader(torch.utils.data.Subset(Remote(), range(50, 1200)), 40))
