"""Wrong data in real loaders, and the repeats that are meant. One watched block runs all the small jobs."""

import functools
import multiprocessing
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from doctor_command import TORCHRUN, doctor, script
from torch.utils.data import Dataset, DistributedSampler, IterableDataset, WeightedRandomSampler, get_worker_info

import flatload

SIZE, OFFSET = 96, 0
GLOBAL_RNG = random.Random(0)


class Rows(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index


class OwnsRngs(Rows):
    def __init__(self):
        self.steps = [SimpleNamespace(rng=np.random.default_rng()), SimpleNamespace(unused=np.random.default_rng(0))]
        self.generator, self.legacy = torch.Generator(), None

    def __getitem__(self, index):
        self.legacy = self.legacy or np.random.RandomState(5)
        for _ in range(index % 3 * 20):  # The workers draw different amounts.
            self.steps[0].rng.random(), self.legacy.rand(), torch.rand(9, generator=self.generator)
        return index + self.steps[0].rng.random()


class ReachesAnRng(Rows):
    def __getitem__(self, index):
        return GLOBAL_RNG.random()


class Noisy(Rows):
    def __getitem__(self, index):
        return np.random.rand() + random.random()


class FixedSeeds(Noisy):
    pass


class GoesOn(Rows):
    def __getitem__(self, index):
        return np.random.rand() + random.random() + torch.rand(())


class SeededForEachEpoch(IterableDataset):
    def __iter__(self):
        torch.manual_seed(0)
        return (torch.rand(random.randint(2, 3))[0] for _ in range(SIZE))


class DrawsInVain(Rows):
    def __init__(self):
        self.rng = random.Random(0)

    def __getitem__(self, index):
        return index if self.rng.random() < 1 else -index


class FollowsTheEpochInPart(IterableDataset):
    def __init__(self):
        self.epoch, self.noise = 0, random.Random(0)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.order = random.Random(self.epoch)
        return ((self.order.random() + get_worker_info().id, self.noise.random()) for _ in range(SIZE))


class Validation(OwnsRngs):
    pass


class SeededByIndex(Rows):
    def __init__(self):
        self.rng = random.Random(0)

    def __getitem__(self, index):
        self.rng.seed(index), np.random.seed(index)
        return self.rng.random() + np.random.rand()


class Scheduled(Rows):
    def __init__(self):
        self.epoch, self.order, self.options = 0, list(range(5000)), {"scale": 1}

    def __getitem__(self, index):
        return self.order[index] * self.options["scale"] + self.epoch + OFFSET

    def advance(self, epoch):
        self.epoch, self.options["scale"] = epoch, epoch + 1
        random.shuffle(self.order)
        globals()["OFFSET"] = epoch


class ScheduledInSharedMemory(Rows):
    def __init__(self):
        self.epoch, self.cache, self.options = multiprocessing.Value("i"), {}, {"scale": 1, "step": 0}

    def __getitem__(self, index):
        self.cache[index] = self.epoch.value * self.options["scale"]
        return self.cache[index]

    def advance(self, epoch):
        globals()["value"] = self.epoch.value = self.unread = self.options["step"] = epoch
        self[epoch]


class Unsplit(IterableDataset):
    def __iter__(self):
        return ({"id": f"row {i}", "x": torch.rand(3)} for i in random.sample(range(SIZE), SIZE))


class Split(IterableDataset):
    """The parts number their rows alike, and have the same few values many times."""

    def __iter__(self):
        return ((i, (i + get_worker_info().id) % 20) for i in range(SIZE))


class Resampled(IterableDataset):
    def __iter__(self):
        return (random.randrange(40) for _ in range(SIZE))


class NeverSet(DistributedSampler):
    pass


class AlwaysSet(DistributedSampler):
    pass


class Unshuffled(DistributedSampler):
    pass


def train(loader, before=int, epochs=2, backward=True):
    for epoch in range(epochs):
        before(epoch)
        for _ in loader:
            if backward:
                torch.ones(1, requires_grad=True).sum().backward()


@pytest.fixture(scope="module", params=[torch.utils.data.DataLoader, flatload.DataLoader], ids=["torch", "flatload"])
def report(request):
    make = functools.partial(request.param, batch_size=16, num_workers=2, multiprocessing_context="fork")
    alone = functools.partial(request.param, batch_size=16)
    with flatload.watch() as report:
        train(make(OwnsRngs(), shuffle=True))
        train(make(ReachesAnRng(), persistent_workers=True), epochs=1)
        train(make(FixedSeeds(), num_workers=1, worker_init_fn=np.random.seed))
        train(make(Noisy(), sampler=WeightedRandomSampler([9, 1], SIZE)))
        train(alone(Rows(), sampler=WeightedRandomSampler([1, 0], SIZE)))
        train(make(Validation(), shuffle=True), epochs=1, backward=False)
        train(make(SeededByIndex()))
        train(make(GoesOn(), batch_size=24, persistent_workers=True))
        train(make(SeededForEachEpoch(), num_workers=1, persistent_workers=True))
        train(make(DrawsInVain(), shuffle=True))
        train(make(stream := FollowsTheEpochInPart()), stream.set_epoch)
        train(alone(Rows(), shuffle=True), lambda _: torch.manual_seed(0))
        train(make(rows := Scheduled(), num_workers=1, persistent_workers=True), rows.advance)
        train(make(rows := ScheduledInSharedMemory(), num_workers=1, persistent_workers=True), rows.advance)
        for stream in (Unsplit(), Split(), Resampled()):
            train(make(stream), epochs=1)
        train(alone(Rows(), sampler=NeverSet(Rows(), 2, 0)))
        train(alone(Rows(), sampler=Unshuffled(Rows(), 2, 0, shuffle=False)))
        train(alone(Rows(), sampler=(sampler := AlwaysSet(Rows(), 2, 0))), sampler.set_epoch)
    return report


def test_each_fault_is_named_and_no_meant_repeat_is(report):
    assert report.verdict == "wrong-data" and not report.to_dict()["warnings"], report
    found = {finding.culprit: finding for finding in report.findings if not finding.seconds and not finding.bytes}
    assert {culprit: finding.cause for culprit, finding in found.items()} == {
        "dataset.generator, dataset.legacy, dataset.steps[0].rng, of OwnsRngs": "repeated-augmentations",
        f"{__name__}.GLOBAL_RNG, of ReachesAnRng": "repeated-augmentations",
        "numpy.random's global RNG, of FixedSeeds": "repeated-augmentations",
        "OFFSET, dataset.epoch, dataset.options['scale'], dataset.order, of Scheduled": "stale-dataset",
        "Unsplit, which isn't split between workers": "repeated-samples",
        "torch's global RNG, of SeededForEachEpoch": "repeated-augmentations",
        "dataset.noise, of FollowsTheEpochInPart": "repeated-augmentations",
        "RandomSampler, whose RNG gets the same seed before each epoch": "repeated-samples",
        "NeverSet, whose set_epoch isn't called": "repeated-samples",
    }
    evidence = " ".join(finding.evidence for finding in found.values())
    assert "192 samples had only about 48 distinct" in evidence and "Of 192 that were read, only 96" in evidence
    assert "dataset.epoch has become 1, and is still 0" in evidence


RANKS = """
import os, torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(64))

torch.manual_seed(0)
rank, rows = int(os.environ["RANK"]), TensorDataset(torch.arange(64))
for loader, trains in [
    (DataLoader(rows, 16, shuffle=True), True),
    (DataLoader(Stream(), 16), True),
    (DataLoader(range(64), 16, sampler=DistributedSampler(rows, 2, rank)), True),
    (DataLoader([(i + 64 * rank, i % 20) for i in range(64)], 16), True),
    (DataLoader(torch.arange(64), 16), False),
]:
    for _ in loader:
        if trains:
            torch.ones(1, requires_grad=True).sum().backward()

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

def train(model, name):
    for (batch,) in DataLoader(type(name, (TensorDataset,), {})(torch.arange(256.0).view(64, 4)), 16):
        model(batch).sum().backward()

torch.distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
train(parallelize_module(torch.nn.Linear(4, 4), mesh, ColwiseParallel()), "TensorParallel")
fully_shard(model := torch.nn.Linear(4, 4), mesh=mesh)
train(model, "Sharded")
"""


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.7", reason="fully_shard needs a GPU there")
def test_ranks_that_train_on_the_same_rows_are_named_unless_they_split_the_model(tmp_path):
    _, report = doctor(tmp_path, *TORCHRUN, script(tmp_path, RANKS))
    culprits = [finding["culprit"] for finding in report["findings"] if finding["cause"] == "repeated-samples"]
    assert culprits == [f"{name}, which isn't split between ranks" for name in ("TensorDataset", "Stream", "Sharded")]
