"""Further forms of the doctor's causes: `other_forms.py NAME`."""

import gc
import itertools
import multiprocessing
import queue
import sys
import threading
import time

import numpy as np
import torch
from common import KIB, MIB, STEPS, Rows, block, image, leak_natively, pause, train
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

import flatload


class Catalog:
    def __init__(self):
        self.raw = {"objects": [{"id": i, "outline": [i / n for n in range(1, 17)]} for i in range(100_000)]}
        self.objects = {item["id"]: item for item in self.raw["objects"]}


class Shelves(Dataset):
    def __init__(self):
        self.catalog = Catalog()

    def __len__(self):
        return len(self.catalog.objects)

    def __getitem__(self, index):
        return sum(self.catalog.objects[index]["outline"])


def nested_copied():
    """Records that two containers hold, in an object inside a Subset."""
    train(DataLoader(Subset(Shelves(), range(90_000)), 128, True, num_workers=3))


def from_a_fork_server():
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch"])
    dataset = Rows()
    dataset.pixels = block(160 * MIB)
    train(DataLoader(dataset, 8, num_workers=2))


def written_back_under_flatload():
    dataset = Rows(lambda index: dataset.records[index].update(pixels=block(128 * KIB)) or index, 8 * STEPS)
    dataset.records = [{"number": i} for i in range(len(dataset))]
    train(flatload.DataLoader(dataset, 8, True, num_workers=2))


class Stream(IterableDataset):
    def __iter__(self):
        history = []
        for index in itertools.count(torch.utils.data.get_worker_info().id, 2):
            history.append(block(128 * KIB))
            yield index


def generator_keeps():
    train(DataLoader(Stream(), 8, num_workers=2))


class Document:
    def __init__(self):
        self.pixels, self.itself = block(2 * MIB), self


def old_cycles():
    """Each one lives through a collection, and so waits for a full one."""

    def step(*_):
        document = Document()
        gc.collect(1)
        return document.pixels[0]

    train(DataLoader(Rows()), step)


def kept_batches_under_flatload():
    shown = []
    train(flatload.DataLoader(Rows(image), 4, num_workers=2), lambda _, batch: shown.append(batch))


def sliced_batches():
    shown = []
    train(DataLoader(Rows(image), 4, num_workers=2), lambda _, batch: shown.append(batch[0, :16].numpy()))


def lasting_views():
    dataset = Rows()
    dataset.corners = [np.ones((1024, 1024), np.uint8)[:8, :8] for _ in range(200)]
    train(DataLoader(dataset))


def listed_losses():
    model, losses = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1)), []
    for _, batch in zip(range(STEPS), DataLoader(Rows(lambda i: torch.ones(8)), 256), strict=False):
        losses.append(model(batch).mean())
        pause()


def main_leak():
    train(DataLoader(Rows()), leak_natively)


def slow_under_flatload():
    train(flatload.DataLoader(Rows(lambda i: time.sleep(0.05) or i), 16, num_workers=2), steps=24)


def spin(index):
    while index == 90:
        pass
    return index


def endless_sample_under_flatload():
    train(flatload.DataLoader(Rows(spin), 4, num_workers=2))


def lost_batch():
    """torch's worker can't pickle one batch, says so, and goes on without it."""
    train(DataLoader(Rows(lambda i: threading.Lock() if i == 30 else i), None, num_workers=2))


def timed_out():
    train(DataLoader(Rows(lambda i: time.sleep(900 * (i == 200)) or i), 4, num_workers=2, timeout=6))


def dead_prefetcher():
    batches = queue.Queue(2)
    threading.Thread(target=lambda: [batches.put(batch) for batch in DataLoader(Rows(length=30))]).start()
    train(iter(batches.get, None))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
