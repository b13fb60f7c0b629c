"""Forked workers read two lists of a dataset, and never a third."""

from common import train
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __init__(self):
        self.unused = [f"never read {i:0100d}" for i in range(300_000)]
        self.captions = [f"a photo of {i:0100d}" for i in range(300_000)]
        self.paths = [f"/data/{i:060d}.jpg" for i in range(300_000)]

    def __len__(self):
        return len(self.captions)

    def __getitem__(self, index):
        return len(self.captions[index]) + len(self.paths[index])


train(DataLoader(Captions(), 256, True, num_workers=3))
