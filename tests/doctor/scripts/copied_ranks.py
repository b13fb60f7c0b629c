"""Each rank builds the whole dataset."""

import numpy as np
import torch.distributed as dist
from common import train
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Thumbnails(Dataset):
    def __init__(self):
        self.pixels = np.ones((40_000, 4096), np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index, :8].copy()


dataset = Thumbnails()
dist.init_process_group("gloo")
train(DataLoader(dataset, 8, sampler=DistributedSampler(dataset)))
dist.destroy_process_group()
