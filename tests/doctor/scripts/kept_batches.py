"""The loop keeps whole batches."""

from common import Rows, image, train
from torch.utils.data import DataLoader

shown = []
train(DataLoader(Rows(image), 4, num_workers=2), lambda _, batch: shown.append(batch))
