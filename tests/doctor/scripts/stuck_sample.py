"""One sample waits for an answer that never comes."""

import socket

from common import Rows, train
from torch.utils.data import DataLoader


def download(index):
    if index == 90:
        ours, _theirs = socket.socketpair()
        ours.recv(1)
    return index


train(DataLoader(Rows(download, 160), 4, num_workers=2))
