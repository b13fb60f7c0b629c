"""A running sum keeps the graph of every step."""

import torch
from common import Rows, train
from torch import nn
from torch.utils.data import DataLoader


class Meter:
    def __init__(self):
        self.total = 0

    def add(self, loss):
        self.total += loss


model = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1))
meter = Meter()
train(DataLoader(Rows(lambda i: torch.ones(8)), 256), lambda _, batch: meter.add(model(batch).mean()))
