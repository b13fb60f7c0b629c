"""Forty large batches wait for each worker."""

import functools

from common import MIB, Rows, image, train
from torch.utils.data import DataLoader

train(DataLoader(Rows(functools.partial(image, size=2 * MIB)), 2, num_workers=2, prefetch_factor=40))
