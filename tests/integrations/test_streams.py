"""Other libraries' streams and augmentations, killed and resumed over three epochs, against torch's unbroken run."""

import contextlib
import functools
import itertools
import os
import signal

import numpy as np
import pytest
import torch
from support import resumable
from support.datasets import Holder
from support.oracle import assert_same, seed_all
from support.state_machine import plain, rng_states, set_rng_states, through_a_file

import flatload

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*(can't save its place|read again from its start|It was replaced)"),
]
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def interleaved():
    import datasets

    parts = [datasets.Dataset.from_dict({"id": ids}).to_iterable_dataset(4) for ids in (range(32), range(100, 124))]
    return datasets.interleave_datasets(parts, probabilities=[0.6, 0.4], seed=1).map(resumable.with_noise)


def split_by_node():
    from datasets.distributed import split_dataset_by_node

    return split_dataset_by_node(resumable.hugging_face(96), rank=1, world_size=2)


STREAMS = {
    "mapped": ("datasets", lambda _: resumable.hugging_face(shuffled=False)),
    "shuffled": ("datasets", lambda _: resumable.hugging_face()),
    "interleaved": ("datasets", lambda _: interleaved()),
    "split by node": ("datasets", lambda _: split_by_node()),
    "webdataset": ("webdataset", lambda folder: resumable.web_dataset(resumable.write_shards(folder))),
    "nodes": ("torchdata", lambda _: resumable.Nodes()),
}


def begin(loader, epoch):
    if epoch and hasattr(loader.dataset, "set_epoch"):  # The third epoch shows that a stream works without a new one.
        loader.dataset.set_epoch(1)
    return iter(loader)


@pytest.mark.parametrize("options", WORKERS, ids=["no workers", "workers", "persistent"])
@pytest.mark.parametrize("name", STREAMS)
def test_three_epochs_each_with_a_resume_and_a_kill(tmp_path, name, options):
    pytest.importorskip(STREAMS[name][0])

    def make(kind):
        return kind(STREAMS[name][1](tmp_path), 3, **options)

    unbroken, loader, seen = make(torch.utils.data.DataLoader), make(flatload.DataLoader), []
    seed_all()
    expected = [list(map(plain, begin(unbroken, epoch))) for epoch in range(3)]
    seed_all()
    for epoch, stop in enumerate((7, 1, 4)):
        first = list(itertools.islice(batches := begin(loader, epoch), stop))
        state, rngs = through_a_file(loader.state_dict()), rng_states()
        loader = make(flatload.DataLoader)
        loader.load_state_dict(state)
        set_rng_states(rngs)
        first += itertools.islice(batches := begin(loader, epoch), 2)
        for worker in batches._workers[:1]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker.pid, signal.SIGKILL)
        seen.append([plain(batch) for batch in (*first, *batches)])
    assert seen == expected


def test_a_webdataset_that_shuffles_without_a_seed_cannot_resume(tmp_path):
    pytest.importorskip("webdataset")
    make = functools.partial(resumable.web_dataset, resumable.write_shards(tmp_path), seeded=False)
    first, second = (flatload.DataLoader(make(), 4, num_workers=1) for _ in range(2))
    list(itertools.islice(first, 5))
    second.load_state_dict(first.state_dict())
    with pytest.raises(flatload.FlatloadError, match="shuffle without a seed"):
        list(second)


def test_albumentations_without_a_seed():
    albumentations = pytest.importorskip("albumentations")
    image = np.arange(64, dtype=np.uint8).reshape(8, 8, 1)

    def make():
        crop = albumentations.Compose([albumentations.RandomCrop(2, 2)])
        return flatload.DataLoader(Holder(40, lambda self, i: self.crop(image=image), crop=crop), 2, num_workers=2)

    first, second = make(), make()
    list(itertools.islice(batches := iter(first), 5))
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))
