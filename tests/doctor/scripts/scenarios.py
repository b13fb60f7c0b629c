"""Small training jobs, each with one memory problem or a harmless look-alike: `scenarios.py NAME [fixed]`.

With `fixed`, a job does what the doctor's fix says.
"""

import collections
import copy
import ctypes
import functools
import gc
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import types
import warnings
import weakref

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

import flatload

FIXED = "fixed" in sys.argv[2:]
STEPS = 200
# The doctor spaces its readings by what they cost, up to four seconds apart on a slow machine. Training outlasts that.
PAUSE = 0.06
KIB, MIB = 2**10, 2**20


def block(size):
    return np.ones(size, np.uint8)


@functools.cache
def say_that_training_began():
    os.write(1, f"training began at {time.monotonic()}\n".encode())


def pause():
    say_that_training_began()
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


def image(index, size=256 * KIB):
    return torch.full((size,), index % 256, dtype=torch.uint8)


# Copies of the dataset


class Captions(Dataset):
    def __init__(self):
        self.unused = [f"never read {i:0100d}" for i in range(500_000)]
        self.captions = [f"a photo of {i:0100d}" for i in range(500_000)]

    def __len__(self):
        return len(self.captions)

    def __getitem__(self, index):
        return len(self.captions[index])


def attribute_copied(loader=DataLoader):
    dataset = Captions()
    if FIXED:
        flatload.share(dataset)
    train(loader(dataset, 256, True, num_workers=3))


def global_copied():
    global PATHS
    PATHS = [f"/data/{i:0100d}.jpg" for i in range(500_000)]
    if FIXED:
        PATHS = flatload.SharedList(PATHS)
    train(DataLoader(Rows(lambda i: len(PATHS[i]), len(PATHS)), 256, True, num_workers=3))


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


def frame_copied():
    import pandas as pd

    global TABLE
    TABLE = pd.DataFrame({"text": pd.Series([f"{i:0300d}" for i in range(200_000)], dtype=object), "label": 1})
    if FIXED:
        TABLE = flatload.share(types.SimpleNamespace(value=TABLE)).value
    train(DataLoader(Rows(lambda i: len(TABLE["text"].iat[i]), len(TABLE)), 256, True, num_workers=3))


class Signals(Dataset):
    def __init__(self):
        self.signals = np.ones((6400, 8192), np.float32)

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        row = self.signals[index].copy() if FIXED else self.signals[index]
        row -= 1
        return row[:8].copy()


def array_written():
    train(DataLoader(Signals(), 32, num_workers=2))


class Thumbnails(Dataset):
    def __init__(self, seed=0):
        self.pixels = np.full((40_000, 4096), seed + 1, np.uint8)

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        return self.pixels[index, :8].copy()


def spawned():
    loader = flatload.DataLoader if FIXED else DataLoader
    train(loader(Thumbnails(), 8, num_workers=2, multiprocessing_context="spawn"))


def from_a_fork_server():
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["torch"])
    train(DataLoader(Thumbnails(), 8, num_workers=2))


def ranks():
    dataset = flatload.once_per_node(Thumbnails) if FIXED else Thumbnails()
    torch.distributed.init_process_group("gloo")
    train(DataLoader(dataset, 8, sampler=DistributedSampler(dataset)))
    torch.distributed.destroy_process_group()


def sharded_ranks():
    torch.distributed.init_process_group("gloo")
    train(DataLoader(Thumbnails(seed=torch.distributed.get_rank()), 8))
    torch.distributed.destroy_process_group()


# Growth in workers


def decode(index):
    return block(128 * KIB)


def cached_function():
    global decode
    decode = (flatload.shared_cache(max_bytes="16MiB") if FIXED else functools.cache)(decode)
    train(DataLoader(Rows(lambda i: decode(i)[0]), 8, num_workers=2))


class Tiles(Dataset):
    def __init__(self):
        self.seen = {}

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        from PIL import Image

        tile = Image.new("RGB", (180, 180), (1, 2, 3))
        if not FIXED:
            self.seen[index] = tile
        return tile.getpixel((0, 0))[0]


def dict_cache():
    dataset = Tiles()
    if FIXED:
        dataset = flatload.CachedDataset(dataset, max_bytes="auto")
    train(DataLoader(dataset, 8, num_workers=2))


class Scans(Dataset):
    def __init__(self):
        self.records = [{"number": i} for i in range(8 * STEPS)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        item = copy.deepcopy(self.records[index]) if FIXED else self.records[index]
        item["pixels"] = block(128 * KIB)
        return item["number"]


def written_back():
    train(DataLoader(Scans(), 8, True, num_workers=2))


def written_back_under_flatload():
    train(flatload.DataLoader(Scans(), 8, True, num_workers=2))


class Stream(IterableDataset):
    def __iter__(self):
        history = []
        for index in itertools.count():
            history.append(block(128 * KIB))
            yield index


def generator_keeps():
    train(DataLoader(Stream(), 8, num_workers=2))


class Page:
    def __init__(self, owner):
        self.owner = weakref.proxy(owner) if FIXED else owner


class Document:
    def __init__(self):
        self.pixels = block(2 * MIB)
        self.page = Page(self)


def worker_cycles():
    train(DataLoader(Rows(lambda i: Document().pixels[0]), num_workers=2))


def old_cycles():
    """Each one lives through a collection, and so waits for a full one."""

    def step(*_):
        document = Document()
        gc.collect(1)
        return document.pixels[0]

    train(DataLoader(Rows()), step)


def leak_natively(*_, size=MIB):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    ctypes.memset(libc.malloc(size), 1, size)
    return 0


def worker_leak():
    dataset = Rows(functools.partial(leak_natively, size=2 * MIB))
    warnings.simplefilter("ignore", flatload.FlatloadWarning)
    # Workers that gain 96 MiB between replacements are still reported, and 128 MiB leaves them about that much room.
    loader = functools.partial(flatload.DataLoader, memory_budget="96MiB") if FIXED else DataLoader
    train(loader(dataset, num_workers=2))


# Growth in the training process


def kept_batches(loader=DataLoader):
    shown = collections.deque(maxlen=8) if FIXED else []
    for _, batch in zip(range(STEPS), loader(Rows(image), 4, num_workers=2), strict=False):
        shown.append(batch[0, :16])
        pause()


def kept_batches_under_flatload():
    kept_batches(flatload.DataLoader)


def cycled():
    loader = DataLoader(Rows(image), 4)
    train(itertools.chain.from_iterable(itertools.repeat(loader)) if FIXED else itertools.cycle(loader))


class Meter:
    def __init__(self):
        self.total = 0

    def add(self, loss):
        self.total += loss
        if FIXED:
            self.total = self.total.detach()


def summed_loss():
    model, meter = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1)), Meter()
    train(DataLoader(Rows(lambda i: torch.ones(8)), 256), lambda _, batch: meter.add(model(batch).mean()))


def listed_losses():
    model, losses = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1)), []
    for _, batch in zip(range(STEPS), DataLoader(Rows(lambda i: torch.ones(8)), 256), strict=False):
        loss = model(batch).mean()
        losses.append(loss.detach() if FIXED else loss)
        pause()


class Journal:
    def __init__(self):
        self.entries = collections.deque(maxlen=8) if FIXED else []

    def note(self, step, _):
        self.entries.append({"step": step, "histogram": [float(i) for i in range(25_000)]})


def logged():
    journal = Journal()
    train(DataLoader(Rows()), journal.note)


def main_leak():
    train(DataLoader(Rows()), leak_natively)


def varied_shapes():
    """oneDNN keeps a kernel for each shape of input."""
    model = nn.Sequential(nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3))
    dataset = Rows(lambda i: torch.ones(1, 24, 100 + i // 2 * 37 % 300))
    train(DataLoader(dataset, 2), lambda _, batch: model(batch).mean().backward())


# The loader's own


def deep_queue():
    dataset = Rows(functools.partial(image, size=2 * MIB))
    loader = functools.partial(flatload.DataLoader, memory_budget="128MiB") if FIXED else DataLoader
    train(loader(dataset, 2, num_workers=2, prefetch_factor=40))


def long_shuffle():
    dataset = Rows(length=5_000_000)
    order = {"sampler": flatload.ShuffleSampler(dataset)} if FIXED else {"shuffle": True}
    train(DataLoader(dataset, 8, **order))


def piled_up():
    rounds = []

    def evaluate(step, _):
        if step % 20 == 0:
            rounds.append(DataLoader(Rows(image, 8), 2, num_workers=2, persistent_workers=not FIXED))
            for _ in rounds[-1]:
                pass

    train(DataLoader(Rows()), evaluate)


# Healthy, though they may not look it


def shared_array():
    train(DataLoader(Thumbnails(), 64, True, num_workers=4))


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


def shared_by_flatload():
    attribute_copied(flatload.DataLoader)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    globals()[sys.argv[1]]()
    gc.freeze()  # Collecting torch's objects at exit takes half a second.
