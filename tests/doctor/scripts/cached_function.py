"""Each worker has a cache without a limit."""

import functools

from common import KIB, Rows, block, train
from torch.utils.data import DataLoader


@functools.cache
def decode(index):
    return block(192 * KIB)


train(DataLoader(Rows(lambda i: decode(i)[0]), 8, num_workers=2))
