"""The shuffle keeps five million ints."""

from common import Rows, train
from torch.utils.data import DataLoader

dataset = Rows(length=5_000_000)
train(DataLoader(dataset, 8, shuffle=True))
