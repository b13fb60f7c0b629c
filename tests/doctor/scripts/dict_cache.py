"""Each worker keeps all that it has decoded."""

from common import KIB, block, train
from torch.utils.data import DataLoader, Dataset


class Tiles(Dataset):
    def __init__(self):
        self.seen = {}

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if index not in self.seen:
            self.seen[index] = block(192 * KIB)
        return self.seen[index][0]


train(DataLoader(Tiles(), 8, num_workers=2))
