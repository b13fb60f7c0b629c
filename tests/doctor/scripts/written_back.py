"""Pixels are written back into the records."""

from common import KIB, STEPS, block, train
from torch.utils.data import DataLoader, Dataset


class Scans(Dataset):
    def __init__(self):
        self.records = [{"number": i} for i in range(8 * STEPS)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        item = self.records[index]
        item["pixels"] = block(192 * KIB)
        return item["number"]


train(DataLoader(Scans(), 8, True, num_workers=2))
