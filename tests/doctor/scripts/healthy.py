"""Jobs that are healthy, though they may not look it: `healthy.py NAME`."""

import collections
import contextlib
import functools
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
from common import KIB, MIB, STEPS, Rows, block, leak_natively, train
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import flatload


def pixels(seed=0):
    table = np.full((40_000, 4096), seed + 1, np.uint8)
    return Rows(lambda i: table[i, :8].copy(), len(table))


def decode(index):
    return block(128 * KIB)


def compute(seconds):
    until, weights = time.monotonic() + seconds, torch.ones(256, 256)
    while time.monotonic() < until:
        weights @ weights


def shared_array():
    train(DataLoader(pixels(), 64, True, num_workers=4))


def mapped_file():
    with tempfile.TemporaryFile() as file:
        for _ in range(STEPS):
            file.write(bytes(MIB))
        file.flush()
        table = np.memmap(file, np.uint8, "r", shape=(STEPS, MIB))
        train(DataLoader(Rows(lambda i: int(table[i].max()), STEPS), num_workers=2))


def warm_up():
    replay = collections.deque(maxlen=40)
    fetch = functools.lru_cache(maxsize=160)(decode)
    loader = DataLoader(Rows(lambda i: fetch(i)[0]), 8, num_workers=2)
    train(loader, lambda *_: replay.append(block(3 * MIB)), steps=STEPS * 3 // 2)


def filling_lru_cache():
    """It is three quarters full at the end."""
    fetch = functools.lru_cache(maxsize=STEPS * 8 // 3)(decode)
    train(DataLoader(Rows(lambda i: fetch(i)[0]), 4, num_workers=2))


def filling_flatload_cache():
    dataset = flatload.CachedDataset(Rows(decode), max_bytes="1GiB")
    train(DataLoader(dataset, 8, num_workers=2))


def preallocated():
    predictions = np.zeros((STEPS, MIB), np.uint8)
    train(DataLoader(Rows()), lambda step, _: predictions[step].fill(1))


def many_epochs():
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
    optimizer, losses = torch.optim.Adam(model.parameters()), []

    def step(_, batch):
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    for _ in range(8):
        train(DataLoader(Rows(lambda i: torch.rand(64), 80), 8, True, num_workers=2), step)


def slow_model():
    train(DataLoader(Rows(decode), 4, num_workers=2), lambda *_: compute(3), steps=6)


def long_validation():
    """It computes, sleeps, and waits for another program, each for far longer than a step."""
    pauses = {50: lambda: compute(8), 100: lambda: time.sleep(12), 150: lambda: subprocess.run(["sleep", "12"])}
    train(DataLoader(Rows(), 4, num_workers=2), lambda step, _: pauses.get(step, int)())


def one_rank_validates():
    dist.init_process_group("gloo")
    for _ in range(2):
        train(DataLoader(Rows(length=60)), lambda *_: dist.all_reduce(torch.ones(1)))
        if dist.get_rank() == 0:
            train(DataLoader(Rows(length=10)))
            time.sleep(8)
        dist.barrier()
    dist.destroy_process_group()


def sharded_ranks():
    dist.init_process_group("gloo")
    train(DataLoader(pixels(seed=dist.get_rank()), 8))
    dist.destroy_process_group()


class Buffered(IterableDataset):
    def __iter__(self):
        time.sleep(8)
        yield from range(torch.utils.data.get_worker_info().id, 10**6, 2)


def slow_start():
    train(DataLoader(Buffered(), 8, num_workers=2), steps=STEPS // 2)


def open_shards():
    with contextlib.ExitStack() as stack:
        shards = [stack.enter_context(open(__file__, "rb")) for _ in range(300)]
        train(DataLoader(Rows(lambda i: shards[i % 300].fileno()), 8, num_workers=2))


def split_array():
    """Each part is a view, and between them they use the whole array."""
    training, validation = np.split(np.ones((1000, 256 * KIB), np.uint8), [200])
    train(DataLoader(Rows(lambda i: training[i % 200, 0] + validation[i % 800, 0]), 4, num_workers=2))


def shared_by_flatload():
    dataset = Rows(lambda i: len(dataset.captions[i]), 500_000)
    dataset.captions = [f"a photo of {i:0100d}" for i in range(len(dataset))]
    train(flatload.DataLoader(dataset, 256, True, num_workers=3))


def leak_within_a_budget():
    dataset = Rows(functools.partial(leak_natively, size=2 * MIB))
    train(flatload.DataLoader(dataset, num_workers=2, memory_budget="128MiB"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
