"""Large batches: samples are stacked as they are read, and blocks don't wait in vain to be reused."""

import collections
import time
import weakref

import numpy as np
import pytest
import torch
from support.oracle import same_as_torch
from support.processes import MIB
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.collate import default_collate_fn_map

import flatload
from flatload.memory.usage import footprint

SHAPE = (512, 512)  # Eight of these make a large batch.
Pair = collections.namedtuple("Pair", "picture label")


def picture(index, dtype=torch.float32):
    return torch.arange(512 * 512, dtype=dtype).reshape(SHAPE).add(index)


class Reading:
    def __init__(self, read):
        self.read, self.kept = read, {}

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return self.read(self.kept, index)


class Stream(IterableDataset):
    def __init__(self, read):
        self.samples = Reading(read)

    def __iter__(self):
        for index in range(len(self.samples)):
            sample = self.samples[index]
            yield sample


def changed_later(hold, reach):
    """Each read changes the sample before it, which the dataset holds in some way."""

    def read(kept, index):
        if kept and (earlier := reach(kept["last"])) is not None:
            earlier[0] += 1
        sample = {"picture": picture(index)}
        kept["last"] = hold(sample)
        return sample

    return read


def through_a_storage(storage):
    return torch.empty(0).set_(storage)


def reused_dict(kept, index):
    kept["picture"] = picture(index)
    return kept


READS = {
    "a tensor": lambda _, index: picture(index),
    "nested": lambda _, index: ({"a": [picture(index), picture(index).numpy().copy()], "b": "text"}, index),
    "a named tuple": lambda _, index: Pair(picture(index), index),
    "the same tensor twice": lambda _, index: [picture(index)] * 2,
    "other strides": lambda _, index: (picture(index).T.clone(), np.asfortranarray(picture(index).numpy())),
    "channels moved": lambda _, index: picture(index).numpy().reshape(256, 256, 4).transpose(2, 0, 1).astype("f4"),
    "a wider type later": lambda _, index: picture(index, torch.float64 if index % 8 == 5 else torch.float32),
    "an array among tensors": lambda _, index: picture(index) if index % 8 == 3 else picture(index).numpy().copy(),
    "some from a cache": lambda kept, index: kept.setdefault(0, picture(0)) if index % 3 == 1 else picture(index),
    "a reused dict": reused_dict,
    "its dict is held": changed_later(lambda sample: sample, lambda sample: sample["picture"]),
    "it is held": changed_later(lambda sample: sample["picture"], lambda held: held),
    "a view is held": changed_later(lambda sample: sample["picture"][:2], lambda held: held),
    "an array over it is held": changed_later(lambda sample: sample["picture"].numpy(), lambda held: held),
    "its storage is held": changed_later(lambda sample: sample["picture"].untyped_storage(), through_a_storage),
    "it is weakly held": changed_later(lambda sample: weakref.ref(sample["picture"]), lambda held: held()),
}


@pytest.mark.parametrize("read", READS)
def test_a_large_batch_is_torchs_whoever_else_holds_its_samples(read):
    same_as_torch(Reading(READS[read]), consume=list, batch_size=8, num_workers=1)


@pytest.mark.parametrize("read", ["nested", "it is held"])
def test_so_is_a_streams(read):
    same_as_torch(Stream(READS[read]), consume=list, batch_size=8, num_workers=1)


def with_live_samples(kept, index):
    """Returns a sample, and the number of its batch's samples that still have memory of their own."""
    own = kept.setdefault("own", weakref.WeakValueDictionary())
    own[index] = marker = Marker()
    sample = picture(index)
    sample.marker = marker
    return sample, len(own)


class Marker:
    pass


def test_rows_never_reach_a_users_own_collate_rule(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, list, lambda batch, **_: [one.storage_offset() for (one,) in batch])
    same_as_torch(Reading(lambda _, index: [picture(index)]), consume=list, batch_size=8, num_workers=1)


@pytest.mark.parametrize("kind", [Reading, Stream])
def test_a_worker_does_not_hold_a_large_batchs_samples_beside_the_batch(kind):
    theirs, ours = (
        next(iter(loader(kind(with_live_samples), 8, num_workers=1)))[1].max()
        for loader in (DataLoader, flatload.DataLoader)
    )
    assert (theirs, ours) == (8, 2 if kind is Stream else 1)


def test_no_block_waits_to_be_reused_by_a_slow_loop():
    before, sizes = footprint().shared, []
    for _ in flatload.DataLoader([picture(0)] * 80, 4, num_workers=3):
        time.sleep(0.02)
        sizes.append(footprint().shared - before)
    assert max(sizes[12:]) < (3 * 2 + 1.5) * 4 * MIB  # Those that are prefetched, and the one that is held.


def test_persistent_workers_keep_no_idle_block_between_epochs():
    loader = flatload.DataLoader([picture(0)] * 200, 2, num_workers=2, persistent_workers=True)
    before = footprint().shared
    collections.deque(loader, 0)
    assert footprint().shared - before < MIB
