"""Native code leaks in each worker."""

import functools

from common import MIB, Rows, leak_natively, train
from torch.utils.data import DataLoader

train(DataLoader(Rows(functools.partial(leak_natively, size=2 * MIB)), num_workers=2))
