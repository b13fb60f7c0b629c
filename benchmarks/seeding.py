"""Sample seeding: what it costs, and how workers get past slow samples."""

import random
import time

import numpy as np
import torch
from harness import case, loader_class, main, medians, table


class Sleeping:
    """One sample in a hundred, at random or at even distances, sleeps a hundred times as long as the rest."""

    def __init__(self, length, seconds, evenly):
        slow = range(50, length, 100) if evenly else random.Random(0).sample(range(length), length // 100)
        self.seconds = [seconds] * length
        for index in slow:
            self.seconds[index] *= 100

    def __len__(self):
        return len(self.seconds)

    def __getitem__(self, index):
        time.sleep(self.seconds[index])
        return index


@case
def sleeping_epoch(name, batch_size, evenly, options):
    dataset = Sleeping(4000, 0.004, evenly)
    started = time.monotonic()
    seen = torch.cat(list(loader_class(name)(dataset, batch_size, num_workers=4, **options))).tolist()
    ratio = (time.monotonic() - started) / (sum(dataset.seconds) / 4)
    return {"ratio": ratio, "order": "in order" if seen == list(range(len(dataset))) else "out of order"}


@table
def slow_samples():
    """4,000 samples sleep 4 ms, and one in 100 sleeps 400 ms. The epoch over the total sleep divided by 4 workers."""
    for batch_size, evenly in ((1, False), (8, False), (32, False), (8, True)):
        ordered, unordered, ours = medians(
            sleeping_epoch,
            ("torch", batch_size, evenly, {}),
            ("torch", batch_size, evenly, {"in_order": False}),
            ("flatload", batch_size, evenly, {"seeding": "sample"}),
        )
        yield (
            f"Batch {batch_size}, slow samples {'evenly spaced' if evenly else 'at random'}",
            f"torch {ordered['ratio']:.2f}x; with in_order=False {unordered['ratio']:.2f}x",
            f"{ours['ratio']:.2f}x, {ours['order']}",
            "1.15x",
            ours["ratio"] <= 1.15 and ours["order"] == "in order",
        )


class Free:
    def __init__(self, own_rngs):
        self.rngs = [random.Random(), np.random.default_rng()] if own_rngs else []

    def __len__(self):
        return 128_000

    def __getitem__(self, index):
        return index


@case
def free_epoch(seeding, workers, batch_size, own_rngs):
    dataset = Free(own_rngs)
    loader, started = (
        loader_class("flatload")(dataset, batch_size, num_workers=workers, seeding=seeding),
        time.monotonic(),
    )
    for _ in loader:
        pass
    return {"microseconds": (time.monotonic() - started) / len(dataset) * 1e6}


@table
def cost():
    """The time of a free sample, when each worker is seeded and when each sample is."""
    for workers, batch_size, own_rngs in ((1, 32, False), (0, 32, False), (1, 32, True), (0, 32, True), (0, 1, False)):
        plain, seeded = medians(
            free_epoch, *((seeding, workers, batch_size, own_rngs) for seeding in ("worker", "sample"))
        )
        added = seeded["microseconds"] - plain["microseconds"]
        yield (
            f"{workers} worker(s), batch {batch_size}{', two RNGs of its own' if own_rngs else ''}",
            f"{plain['microseconds']:.1f} µs",
            f"+{added:.1f} µs",
            "+30 µs",
            added <= 30,
        )


if __name__ == "__main__":
    main()
