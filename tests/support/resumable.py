"""Datasets and samplers that keep their place in each of the ways that real ones do. Every sample has an "id"."""

import collections
import io
import random
import tarfile

import numpy as np
import torch
from torch.utils import data

import flatload

LENGTH = 48


def share_of_this_worker(items):
    info = data.get_worker_info()
    return list(items) if info is None else list(items)[info.id :: info.num_workers]


class Augmented(data.Dataset):
    def __init__(self, length=LENGTH):
        self.length, self.rng = length, np.random.default_rng(1)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"id": index, "noise": random.random() + self.rng.random() + torch.rand(()).item()}


class Mosaic(Augmented):
    """Mixes each sample with a recent one, from a buffer that is too large for a snapshot."""

    def __init__(self, length=LENGTH):
        super().__init__(length)
        self.recent = collections.deque(maxlen=64)

    def __getitem__(self, index):
        self.recent.append((index, bytes(150_000)))
        return {"id": index, "noise": float(self.recent[self.rng.integers(len(self.recent))][0] + len(self.recent))}


class ShuffledStream(data.IterableDataset):
    """Has no state. It counts its passes, and shuffles its list in place with a global RNG."""

    def __init__(self, length=LENGTH):
        self.items, self.passes = list(range(length)), 0

    def __iter__(self):
        self.passes += 1
        mine = set(share_of_this_worker(range(len(self.items))))
        random.shuffle(self.items)
        return ({"id": item, "noise": self.passes + np.random.rand()} for item in self.items if item in mine)


class CountingStream(data.IterableDataset):
    """Has a complete state, which like many it keeps aside until the next pass."""

    def __init__(self, length=LENGTH):
        self.length, self.position, self.start = length, 0, 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        return self.samples(share_of_this_worker(range(self.length)))

    def samples(self, mine):
        while self.position < len(mine):
            self.position += 1
            yield {"id": mine[self.position - 1], "noise": random.random()}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


class BufferedStream(CountingStream):
    """Its state leaves out its shuffle buffer."""

    def samples(self, mine):
        buffer = []
        for sample in super().samples(mine):
            buffer.append(sample)
            if len(buffer) > 6:
                yield buffer.pop(random.randrange(len(buffer)))
        yield from buffer


def hugging_face(length=LENGTH, *, shuffled=True):
    import datasets

    stream = datasets.Dataset.from_dict({"id": range(length)}).to_iterable_dataset(num_shards=4)
    return (stream.shuffle(seed=0, buffer_size=length // 6) if shuffled else stream).map(with_noise)


def with_noise(sample):
    return {"id": sample["id"], "noise": random.random()}


def write_shards(folder, length=LENGTH):
    paths = [str(folder / f"{shard}.tar") for shard in range(4)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as tar:
            for number in range(shard, length, 4):
                member = tarfile.TarInfo(f"{number}.txt")
                member.size = 1
                tar.addfile(member, io.BytesIO(b"x"))
    return paths


def by_key(sample):
    return with_noise({"id": int(sample["__key__"])})


def web_dataset(shards, *, seeded=True):
    import webdataset as wds

    shuffle = wds.detshuffle(10, 10, seed=1) if seeded else wds.shuffle(10, 10)
    stages = wds.split_by_worker, wds.tarfile_to_samples(), shuffle, wds.map(by_key)
    return wds.DataPipeline(wds.SimpleShardList(shards), *stages)


class Nodes(data.IterableDataset):
    """A pipeline of torchdata's nodes, which shuffles anew in each pass."""

    def __init__(self, length=LENGTH):
        from torchdata import nodes

        self.length = length
        order = nodes.SamplerWrapper(data.DistributedSampler(range(length), 1, 0))
        self.loader = nodes.Loader(nodes.Mapper(order, self.read))

    def read(self, index):
        return with_noise({"id": index})

    def __iter__(self):
        mine = set(share_of_this_worker(range(self.length)))
        return (sample for sample in iter(self.loader) if sample["id"] in mine)

    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


class ShufflesInPlace:
    def __init__(self, length=LENGTH):
        self.order = list(range(length))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class ShufflesEachBucketLate(ShufflesInPlace):
    def __iter__(self):
        for start in range(0, len(self), 8):
            yield from (start + torch.randperm(8)).tolist()


class DrawsEachIndexLate(ShufflesInPlace):
    def __iter__(self):
        left = list(self.order)
        while left:
            yield left.pop(np.random.randint(len(left)))


class CountsItsPasses(ShufflesInPlace):
    passes = 0

    def __iter__(self):
        yield from np.random.default_rng(self.passes).permutation(len(self)).tolist()
        self.passes += 1


class SavesOnlyItsPosition(ShufflesInPlace):
    """Its state leaves out its order."""

    position = start = 0

    def __iter__(self):
        self.position, self.start = self.start, 0
        for index in torch.randperm(len(self)).tolist()[self.position :]:
            self.position += 1
            yield index
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


OWN_SAMPLERS = [ShufflesInPlace, ShufflesEachBucketLate, DrawsEachIndexLate, CountsItsPasses, SavesOnlyItsPosition]
ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "ShuffleSampler": lambda: {"sampler": flatload.ShuffleSampler(LENGTH)},
    **{kind.__name__: lambda kind=kind: {"sampler": kind()} for kind in OWN_SAMPLERS},
}
STREAMS = {kind.__name__: kind for kind in (ShuffledStream, CountingStream, BufferedStream)}
