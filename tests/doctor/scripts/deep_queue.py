"""Forty large batches wait for each worker."""

from common import MIB, Rows, block, train
from torch.utils.data import DataLoader

train(DataLoader(Rows(lambda i: block(2 * MIB)), 2, num_workers=2, prefetch_factor=40))
