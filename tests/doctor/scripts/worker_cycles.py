"""Each sample leaves a cycle that holds a large array."""

from common import MIB, Rows, block, train
from torch.utils.data import DataLoader


class Page:
    def __init__(self, owner):
        self.owner = owner


class Document:
    def __init__(self):
        self.pixels = block(2 * MIB)
        self.page = Page(self)


train(DataLoader(Rows(lambda i: Document().pixels[0]), num_workers=2))
