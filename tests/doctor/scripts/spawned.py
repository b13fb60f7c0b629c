"""Each spawned worker is sent the whole array."""

import numpy as np
from common import train
from torch.utils.data import DataLoader, Dataset


class Thumbnails(Dataset):
    def __init__(self):
        self.pixels = np.ones((40_000, 4096), np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index, :8].copy()


if __name__ == "__main__":
    train(DataLoader(Thumbnails(), 8, num_workers=2, multiprocessing_context="spawn"))
