"""itertools.cycle saves every batch."""

import itertools

from common import Rows, image, train
from torch.utils.data import DataLoader

batches = itertools.cycle(DataLoader(Rows(image), 4))
train(batches)
