"""One of each kind of thing that a user can save, made with public names alone.

Run as a script, it writes the fixtures of whichever flatload is installed: `python saveable.py FOLDER VERSION`.
"""

import inspect
import io
import itertools
import json
import lzma
import math
import pickle
import random
import sys
import time
import types
from pathlib import Path

import numpy as np
import torch
from support.datasets import Holder, OwnGenerators, StatefulStream, Stream, make_late_generator, read_record, records
from support.oracle import seed_all
from torch.utils import data

import flatload

FRAMES = np.arange(24).reshape(6, 4)
HDF5_PATH = "/proc/self/cwd/frames.h5"  # A saved CachedArray holds an absolute path, and this one follows the test.
MODULE_RNG = random.Random(1)


class Named(flatload.SharedList):
    name = ""


class Augmented(OwnGenerators):
    """Has an RNG in each place for which a saved state has a kind of name."""

    class_rng = random.Random(2)

    def __getitem__(self, index):
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng(3)
        return super().__getitem__(index), self.rng.random(), self.class_rng.random(), MODULE_RNG.random()


class NoisyCollate:
    def __init__(self):
        self.rng = random.Random(4)

    def __call__(self, samples):
        return samples, self.rng.random()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def numbers():
    return flatload.ArrayDataset(x=np.arange(40))


# Each is a loader's arguments, and the number of batches after which its state is saved.
LOADERS = {
    "before the first epoch": lambda: (range(40), {"shuffle": True, "generator": seeded(1)}, 0),
    "RNGs in workers": lambda: (Augmented(320), {"num_workers": 1, "collate_fn": NoisyCollate()}, 150),
    "a wrapped dataset": lambda: (data.Subset(OwnGenerators(40), range(40)), {}, 7),
    "persistent, between epochs": lambda: (
        OwnGenerators(40),
        {"num_workers": 2, "persistent_workers": True, "worker_init_fn": make_late_generator},
        20,
    ),
    "threads": lambda: (range(40), {"num_workers": 2, "worker_method": "thread", "shuffle": True}, 7),
    "direct indexing": lambda: (numbers(), {"num_workers": 2, "shuffle": True, "generator": seeded(2)}, 7),
    "distributed": lambda: (range(80), {"sampler": data.DistributedSampler(range(80), 2, 1)}, 7),
    "a stream with state": lambda: (StatefulStream(20), {"num_workers": 2}, 21),
    "a stream without state": lambda: (Stream(20), {"num_workers": 2}, 7),
    "a stream without state or workers": lambda: (Stream(20), {}, 7),
}


def new_loader(name):
    dataset, options, _ = LOADERS[name]()
    seed_all()
    return flatload.DataLoader(dataset, 2, **options)


def interrupted(name):
    """A loader's state, and the batches that an unbroken run gives next."""
    loader, stop = new_loader(name), LOADERS[name]()[2]
    batches = iter(loader) if stop else iter(())
    list(itertools.islice(batches, stop))
    state, rng = loader.state_dict(), (random.getstate(), np.random.get_state(), torch.get_rng_state())
    return state, rng, list(batches) or list(loader)


def begun_sampler():
    sampler = flatload.ShuffleSampler(30, seed=5)
    list(itertools.islice(sampler, 7))
    return sampler


def used(loader):
    list(loader)
    return loader


def with_a_loaded_state():
    loader, resumed = (flatload.DataLoader(range(10), None) for _ in range(2))
    list(itertools.islice(loader, 4))
    resumed.load_state_dict(loader.state_dict())
    return resumed


def under_install():
    flatload.install()
    try:
        return used(data.DataLoader(range(3), None))
    finally:
        flatload.uninstall()


def subclass():
    named = Named([1, 2])
    named.name = "ids"
    return named


def shared(value):
    return flatload.share(types.SimpleNamespace(value=value)).value


def column(items):
    import pandas as pd

    return shared(pd.Series(items, dtype=object)).array  # pandas' own pickles are its own concern.


def stats():
    return used(flatload.DataLoader(Holder(5000, read_record, records=records(5000)), 2500, num_workers=1)).stats()


def zarr_array():
    import zarr

    return zarr.array(FRAMES, chunks=(2, 4))


def hdf5_dataset():
    import h5py

    with h5py.File(HDF5_PATH, "w") as file:
        file.create_dataset("frames", data=FRAMES, chunks=(2, 4))
    return h5py.File(HDF5_PATH, "r")["frames"]


def cache_info():
    cached = flatload.shared_cache("1MiB")(math.sqrt)
    cached(4), cached(4), cached(4)
    return cached.cache_info()


def raised(action):
    try:
        action()
    except flatload.FlatloadError as error:
        return error


def report():
    kept = []
    with flatload.watch() as watched:
        for _ in data.DataLoader(range(120)):
            kept.append(np.ones(2**22, np.uint8))
            time.sleep(0.025)
    return watched


OBJECTS = {
    "nested containers": lambda: flatload.SharedList([flatload.SharedDict({"a": flatload.SharedSet([1])})]),
    "tensors in a container": lambda: flatload.SharedList([torch.arange(3)]),
    "a container's subclass": subclass,
    "a tuple": lambda: shared(tuple(range(70))),
    "a dict's views": lambda: [getattr(flatload.SharedDict({1: 2}), view)() for view in ("keys", "values", "items")],
    "an object array": lambda: shared(np.array([str(i) for i in range(70)], object)),
    "a text column": lambda: column([str(i) for i in range(70)])[::2],
    "an object column": lambda: column([[i] for i in range(70)]),
    "dtypes": lambda: [column(["a"] * 70).dtype, column([[]] * 70).dtype],
    "a loader": lambda: used(
        flatload.DataLoader(numbers(), 20, num_workers="auto", memory_budget="300MiB", cast={"x": torch.uint8})
    ),
    "a loader with a loaded state": with_a_loaded_state,
    "torch's loader under install()": under_install,
    "an ArrayDataset": numbers,
    "a ShuffleSampler": begun_sampler,
    "a ShuffleSampler's state": lambda: begun_sampler().state_dict(),
    "stats": stats,
    "a CachedDataset": lambda: flatload.CachedDataset(range(5), max_bytes="1MiB", transform=str),
    "a CachedArray over zarr": lambda: flatload.CachedArray(zarr_array()),
    "a CachedArray over HDF5": lambda: flatload.CachedArray(hdf5_dataset(), max_bytes="1MiB"),
    "a cached function": lambda: flatload.shared_cache("1MiB")(math.sqrt),
    "cache_info": cache_info,
    "errors": lambda: [
        raised(lambda: flatload.ShuffleSampler(-1)),
        raised(lambda: flatload.ShuffleSampler(0.5)),
        flatload.MemoryBudgetError("message"),
    ],
    "public names": lambda: {name: getattr(flatload, name) for name in flatload.__all__},
    "a watch() report": report,
}


class Pickler(pickle.Pickler):
    """Leaves out zarr's array, whose pickle changes with zarr's version."""

    def persistent_id(self, value):
        return "zarr" if type(value).__module__.startswith("zarr") else None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return zarr_array()


def dumps(value):
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(saved):
    return Unpickler(io.BytesIO(saved)).load()


def signatures():
    """The parameters of each public function and class, and of the classes' own public methods."""
    public = {name: getattr(flatload, name) for name in flatload.__all__}
    for name, kind in list(public.items()):
        if isinstance(kind, type) and issubclass(kind, Exception):
            del public[name]
        elif isinstance(kind, type):
            methods = inspect.getmembers(kind, inspect.isfunction)
            public |= {f"{name}.{own}": method for own, method in methods if own[0] != "_" and own in vars(kind)}
    return {
        name: [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(value).parameters.values()]
        for name, value in public.items()
    }


def write_fixtures(folder, version):
    saved = {name: dumps(make()) for name, make in OBJECTS.items()}
    (folder / f"objects-{version}.pickle").write_bytes(pickle.dumps(saved))
    (folder / f"watch-report-{version}.json").write_text(json.dumps(loads(saved["a watch() report"]).to_dict()) + "\n")
    torch.save({name: interrupted(name)[0] for name in LOADERS}, states := io.BytesIO())
    (folder / f"more-loader-states-{version}.pt.xz").write_bytes(lzma.compress(states.getvalue()))
    rows = flatload.ArrayDataset(torch.arange(3))
    torch.save({"sampler": begun_sampler(), "rows": rows}, folder / f"checkpoint-{version}.pt")
    lines = (f"{json.dumps(name)}: {json.dumps(parameters)}" for name, parameters in signatures().items())
    (folder / f"signatures-{version}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import saveable  # The pickles must name this module as the tests import it.

    saveable.write_fixtures(Path(sys.argv[1]), sys.argv[2])
