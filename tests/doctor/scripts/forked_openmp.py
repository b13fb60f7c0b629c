"""A worker uses OpenMP after its parent has."""

import torch
from common import Rows, train
from torch.utils.data import DataLoader


def read(index):
    torch.set_num_threads(2)
    return torch.ones(2**20).exp().sum()


if __name__ == "__main__":
    read(0)
    train(DataLoader(Rows(read, 40), 4, num_workers=1))
