"""Workers change an inherited array in place."""

import numpy as np
from common import STEPS, train
from torch.utils.data import DataLoader, Dataset


class Signals(Dataset):
    def __init__(self):
        self.signals = np.ones((32 * STEPS, 8192), np.float32)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        row = self.signals[index]
        row -= 1
        return row[:8].copy()


train(DataLoader(Signals(), 32, num_workers=2))
