"""A worker waits for a decoder whose messages it never reads."""

import subprocess

from common import Rows, train
from torch.utils.data import DataLoader


def decode(index):
    size = 10**6 if index == 30 else 10
    decoder = subprocess.Popen(["head", "-c", str(size), "/dev/zero"], stdout=subprocess.PIPE)
    decoder.wait()
    return len(decoder.stdout.read())


train(DataLoader(Rows(decode, 40), 4, num_workers=2))
