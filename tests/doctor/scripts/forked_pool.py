"""The workers inherit a thread pool that has been used, and none of its threads."""

from concurrent.futures import ThreadPoolExecutor

from common import Rows, train
from torch.utils.data import DataLoader

POOL = ThreadPoolExecutor(1)


def read(index):
    part = POOL.submit(float, index)
    return part.result()


read(0)
train(DataLoader(Rows(read, 40), 4, num_workers=2))
