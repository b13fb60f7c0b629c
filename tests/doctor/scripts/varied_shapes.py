"""oneDNN keeps a kernel for each shape of input."""

import torch
from common import Rows, train
from torch import nn
from torch.utils.data import DataLoader

model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3))
dataset = Rows(lambda i: torch.ones(1, 24, 100 + i // 2 * 37 % 300))
train(DataLoader(dataset, 2), lambda _, batch: model(batch).mean().backward())
