"""A journal grows with every step."""

from common import Rows, train
from torch.utils.data import DataLoader


class Journal:
    def __init__(self):
        self.entries = []

    def note(self, step, _):
        self.entries.append({"step": step, "histogram": [float(i) for i in range(25_000)]})


journal = Journal()
train(DataLoader(Rows()), journal.note)
