"""Generated runs of datasets with state, which are killed, recycled and resumed, against torch's unbroken run."""

import contextlib
import os
import random
import signal
import types
import warnings
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils import data

import flatload
from flatload.loader.budget.controller import MemoryController
from support.oracle import seed_all
from support.programs.habits import HABITS, LENGTH
from support.resumable import share_of_this_worker
from support.state_machine import rng_states, set_rng_states, through_a_file

HOMES = ("dataset", "transform", "module", "helper", "slots", "closure", "class", "collate")
EPOCHS = 3


@dataclass(frozen=True)
class Run:
    habits: tuple
    """Each one's name, home and threshold."""
    source: str = "map-style"
    workers: int = 2
    persistent: bool = False
    batch_size: int = 4
    events: tuple = ()
    """What happens before which batch of the whole run."""


def generate(seed):
    chance = random.Random(seed)
    names = chance.sample(list(HABITS), chance.choice([1, 1, 2, 2, 3]))
    homes = chance.sample(HOMES, len(names))
    habits = tuple((name, home, chance.randrange(20, 260)) for name, home in zip(names, homes, strict=True))
    source = chance.choice(["map-style", "map-style", "a subset", "a stream", "a stream with state"])
    workers, batch_size = chance.choice([0, 1, 2, 2]), chance.choice([1, 2, 4, 16])
    steps = sorted(chance.sample(range(1, EPOCHS * LENGTH // batch_size), 3))
    events = tuple((step, chance.choice(["resume", "kill", "recycle"] if workers else ["resume"])) for step in steps)
    return Run(habits, source, workers, bool(workers) and chance.random() < 0.5, batch_size, events)


def _housed(name, home, threshold, dataset):
    """Return a function of the index that keeps a habit's attributes in this home."""
    first, step = HABITS[name][0](), HABITS[name][1]
    if home == "closure":
        own = types.SimpleNamespace(**first)
        return lambda index: step(own, index, threshold)
    if home == "class":  # A function there would become a method.
        kind = type("Shared", (), {key: staticmethod(one) if callable(one) else one for key, one in first.items()})
        kind.__call__ = lambda self, index: step(type(self), index, threshold)
        return kind()
    body = {"__slots__": tuple(first)} if home == "slots" else {}
    if home != "helper":
        body["forward" if home == "module" else "__call__"] = lambda self, index: step(self, index, threshold)
    own = dataset if home == "dataset" else type("Step", (torch.nn.Module,) * (home == "module"), body)()
    for key, value in first.items():
        setattr(own, key, value)
    if home in ("dataset", "helper"):
        dataset.helper = own if home == "helper" else vars(dataset).get("helper")
        return lambda index: step(own, index, threshold)
    return own


class Samples:
    def sample(self, index):
        return [index, random.random(), *(float(transform(index)) for transform in self.transforms)]


class MapStyle(Samples, data.Dataset):
    __getitem__ = Samples.sample

    def __len__(self):
        return LENGTH


class Stream(Samples, data.IterableDataset):
    def __iter__(self):
        return map(self.sample, share_of_this_worker(range(LENGTH)))


class StreamWithState(Stream):
    position = 0

    def __iter__(self):
        mine = share_of_this_worker(range(LENGTH))
        while self.position < len(mine):
            self.position += 1
            yield self.sample(mine[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Collate:
    def __init__(self, steps):
        self.steps = steps

    def __call__(self, samples):
        rows = [[*sample, *(float(step(sample[0])) for step in self.steps)] for sample in samples]
        return {"id": [row[0] for row in rows], "values": [row[1:] for row in rows]}


def build(run, kind):
    dataset = {"a stream": Stream, "a stream with state": StreamWithState}.get(run.source, MapStyle)()
    steps = [(home == "collate", _housed(name, home, threshold, dataset)) for name, home, threshold in run.habits]
    dataset.transforms = [step for is_late, step in steps if not is_late]
    return kind(
        data.Subset(dataset, range(LENGTH)) if run.source == "a subset" else dataset,
        run.batch_size,
        shuffle=isinstance(dataset, MapStyle) or None,
        num_workers=run.workers,
        persistent_workers=run.persistent,
        multiprocessing_context="fork" if run.workers else None,
        collate_fn=Collate([step for is_late, step in steps if is_late]),
    )


def _interrupted(run, counts):
    loader, events, step, recycling = build(run, flatload.DataLoader), dict(run.events), 0, 0
    for _ in range(EPOCHS):
        batches = iter(loader)
        while True:
            event = events.pop(step, None)
            if event == "resume":
                state, rngs = through_a_file(loader.state_dict()), rng_states()
                counts["replaced"] += loader.stats().replacements
                loader.close()
                seed_all(99)
                (loader := build(run, flatload.DataLoader)).load_state_dict(state)
                set_rng_states(rngs)
                if state["finished"]:
                    break
                batches = iter(loader)
            elif event == "kill":
                with contextlib.suppress(ProcessLookupError):
                    os.kill(batches._workers[step % run.workers].pid, signal.SIGKILL)
            recycling = 12 if event == "recycle" else recycling - 1
            # Under the default budget, as if memory had run so short that any worker has outgrown its share.
            with mock.patch.object(MemoryController, "limit", lambda *_, n=recycling: 1.0 if n > 0 else None):
                batch = next(batches, None)
            if batch is None:
                break
            step += 1
            yield batch
    counts["replaced"] += loader.stats().replacements
    loader.close()


def outcome(run):
    """Return "exact", "warned", "refused" or "silent", what was said, and the number of workers that were replaced.

    It is "warned" only if the warning came before the first batch that differs, and no sample was lost or repeated.
    """
    seed_all()
    unbroken = build(run, data.DataLoader)
    expected = [batch for _ in range(EPOCHS) for batch in unbroken]
    del unbroken
    seed_all()
    result, counts = "exact", {"replaced": 0}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", flatload.FlatloadWarning)
        try:
            for batch, wanted in zip(_interrupted(run, counts), expected, strict=True):
                is_warned = any("from an unbroken run's" in str(one.message) for one in caught)
                if batch != wanted and result != "silent":
                    result = "warned" if is_warned and batch["id"] == wanted["id"] else "silent"
        except flatload.FlatloadError as error:
            return "silent" if result == "silent" else "refused", [str(error)], counts["replaced"]
    said = [str(one.message) for one in caught if one.category is flatload.FlatloadWarning]
    return result, said, counts["replaced"]
