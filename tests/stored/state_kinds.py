"""Each kind of state that a loader can save: for every plan, executor, moment and optional key.

Run as a script, it writes those of whichever flatload is installed: `python state_kinds.py FILE`.
"""

import io
import itertools
import lzma
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from support import resumable
from support.datasets import Computed, OwnGenerators, StatefulStream, Stream, augmented
from support.oracle import global_draws, seed_all
from support.state_machine import rng_states
from torch.utils import data

import flatload


class Counting(OwnGenerators):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return *super().__getitem__(index), self.reads

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def fatal_at_3(index):
    return os._exit(1) if index == 3 else augmented(index)


def ours(dataset, batch_size=4, **options):
    return flatload.DataLoader(dataset, batch_size, **options)


def prepared(dataset, **options):
    import accelerate

    flatload.install()
    return accelerate.Accelerator(cpu=True).prepare(data.DataLoader(dataset, 4, collate_fn=numbers, **options))


def numbers(samples):
    return torch.tensor([[sample[0], *sample[3:5]] for sample in samples])


class Kind(NamedTuple):
    make: object
    taken: int | None
    """The batches before the state is saved, or None for the whole epoch."""


WORKERS = {"inline": {}, "processes": {"num_workers": 2}}
LASTING = {**WORKERS, "persistent": {"num_workers": 2, "persistent_workers": True}}
DATASETS = {
    "a dataset with state": lambda: Counting(48),
    "a stream with state": lambda: StatefulStream(20),
    "a stream without state": lambda: Stream(20),
    "a stream that counts its passes": resumable.ShuffledStream,
    "a stream with a buffer": resumable.BufferedStream,
}
SEEDED = {
    "shuffled": lambda: {"shuffle": True},
    "sharded": lambda: {"sampler": data.DistributedSampler(range(48), 2, 0)},
    "ShuffleSampler": lambda: {"sampler": flatload.ShuffleSampler(48)},
    "a batch sampler": lambda: {"batch_size": 1, "batch_sampler": [[n, n + 1, n + 2] for n in range(0, 48, 3)]},
}
KINDS = {}
for when, taken in {"begun": 0, "in the middle": 3, "finished": None}.items():
    for (how, options), (what, dataset) in itertools.product(LASTING.items(), DATASETS.items()):
        if taken != 0 or how != "persistent":
            KINDS[f"{what}, {how}, {when}"] = Kind(lambda d=dataset, o=options: ours(d(), **o), taken)
    for (how, options), (what, order) in itertools.product(WORKERS.items(), SEEDED.items()):
        if taken != 0:
            KINDS[f"sample seeding, {what}, {how}, {when}"] = Kind(
                lambda o=options, order=order: ours(resumable.Augmented(), seeding="sample", **order(), **o), taken
            )
    for what, order in resumable.ORDERS.items():
        KINDS[f"the sampler {what}, {when}"] = Kind(lambda order=order: ours(resumable.Augmented(), **order()), taken)
    KINDS[f"threads, {when}"] = Kind(
        lambda: ours(range(48), shuffle=True, num_workers=2, worker_method="thread"), taken
    )
for how, options in WORKERS.items():
    KINDS[f"read ahead, {how}"] = Kind(lambda o=options: prepared(OwnGenerators(48), shuffle=True, **o), 3)
    KINDS[f"a stream read ahead, {how}"] = Kind(lambda o=options: prepared(StatefulStream(40), **o), 3)
KINDS |= {
    "sample seeding, before the first epoch": Kind(lambda: ours(resumable.Augmented(), seeding="sample"), -1),
    "persistent, before the first epoch": Kind(lambda: ours(Counting(48), **LASTING["persistent"]), -1),
    "unbatched": Kind(lambda: ours(OwnGenerators(12), None, shuffle=True, num_workers=1), 3),
    "in any order": Kind(lambda: ours(OwnGenerators(48), num_workers=1, in_order=False), 3),
    "a worker whose stream has ended": Kind(lambda: ours(StatefulStream(4), 1, num_workers=2), 10),
    "a sample that ends its worker": Kind(lambda: ours(Computed(24, fatal_at_3), num_workers=1, on_error="skip"), 2),
    "a stateful sampler, with workers": Kind(
        lambda: ours(resumable.Augmented(), sampler=resumable.SavesOnlyItsPosition(), num_workers=2), 5
    ),
}


def two_epochs(first, loader):
    return [(batch, global_draws()) for batches in (first, loader) for batch in batches]


def interrupted(name):
    """A state, the global RNGs at that moment, and what an unbroken run gives in the next two passes."""
    make, taken = KINDS[name]
    seed_all()
    loader = make()
    batches = loader if taken == -1 else iter(loader)
    if taken != -1:
        for _ in itertools.islice(batches, taken):
            global_draws()
    state, rngs = flatload.state_dict(loader), rng_states()
    return state, rngs, two_epochs(loader if state["finished"] else batches, loader)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.save({name: interrupted(name)[0] for name in KINDS}, states := io.BytesIO())
    Path(sys.argv[1]).write_bytes(lzma.compress(states.getvalue(), preset=9))
