"""Each worker keeps a small crop of every image that it has decoded."""

from common import KIB, block, train
from torch.utils.data import DataLoader, Dataset


class Crops(Dataset):
    def __init__(self):
        self.crops = {}

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self.crops[index] = block(256 * KIB).reshape(512, 512)[:16, :16]
        return int(self.crops[index].sum())


train(DataLoader(Crops(), 4, num_workers=2))
