"""The parts that the doctor's test jobs share."""

import atexit
import ctypes
import functools
import gc
import os
import time
import warnings

import numpy as np
import torch
from torch.utils.data import Dataset

STEPS = 200
# The doctor spaces its readings by what they cost, up to four seconds apart on a slow machine. Training outlasts that.
PAUSE = 0.06
KIB, MIB = 2**10, 2**20

warnings.filterwarnings("ignore", "This DataLoader will create")
torch.set_num_threads(1)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
atexit.register(gc.freeze)  # Collecting torch's objects at exit takes half a second.


def block(size):
    return np.ones(size, np.uint8)


def image(index, size=256 * KIB):
    return torch.full((size,), index % 256, dtype=torch.uint8)


def leak_natively(*_, size=MIB):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    ctypes.memset(libc.malloc(size), 1, size)
    return 0


@functools.cache
def _say_that_training_began():
    os.write(1, f"training began at {time.monotonic()}\n".encode())


def pause():
    _say_that_training_began()
    time.sleep(PAUSE)


def train(batches, each=None, steps=STEPS):
    for step, batch in zip(range(steps), batches, strict=False):
        if each:
            each(step, batch)
        pause()


class Rows(Dataset):
    def __init__(self, read=float, length=100_000):
        self.read, self.length = read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index)


class Thumbnails(Dataset):
    def __init__(self):
        self.pixels = np.ones((40_000, 4096), np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index, :8].copy()
