"""Forked workers read two globals, one of which a loop fills."""

from common import Rows, train
from torch.utils.data import DataLoader

PATHS = [f"/data/{i:0100d}.jpg" for i in range(300_000)]
LABELS = {}
for number in range(len(PATHS)):
    LABELS[number] = f"label {number:060d}"


def read(index):
    return len(PATHS[index]) + len(LABELS[index])


train(DataLoader(Rows(read, len(PATHS)), 256, True, num_workers=3))
