"""Comparing with torch's loader."""

import copy
import dataclasses
import random
from collections.abc import Mapping

import numpy as np
import torch

import flatload

OUR_OPTIONS = ("memory_budget", "auto_share", "worker_method", "cast", "on_error", "sample_timeout")


def seed_all(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def global_draws():
    return random.random(), np.random.rand(), torch.rand(()).item()


def assert_same(ours, theirs, where="value"):
    """Equal in type, dtype, shape and value, at every depth."""
    assert type(ours) is type(theirs), f"{where}: {type(ours)} is not {type(theirs)}"
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.layout, ours.requires_grad) == (theirs.dtype, theirs.layout, theirs.requires_grad), (
            where
        )
        ours, theirs = ours.to_dense(), theirs.to_dense()
        assert ours.shape == theirs.shape and torch.equal(ours, theirs), f"{where}: {ours} is not {theirs}"
    elif isinstance(theirs, np.ndarray):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs), f"{where}: {ours} is not {theirs}"
    elif isinstance(theirs, Mapping):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), f"{where}: {len(ours)} items, not {len(theirs)}"
        for position, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{position}]")
    elif dataclasses.is_dataclass(theirs):
        assert_same(vars(ours), vars(theirs), where)
    else:
        assert ours == theirs, f"{where}: {ours!r} is not {theirs!r}"


def epochs_of(loader, epochs=2, stop_after=None):
    """Each batch, with draws between them as a model with dropout would make."""
    seen = []
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for step, batch in enumerate(loader):
            seen.append((batch, global_draws()))
            if step == stop_after:
                break
        seen.append((loader.generator and loader.generator.get_state(), global_draws()))
    return seen


def same_as_torch(dataset, *, consume=epochs_of, copies=True, **options):
    """Runs both loaders, each on its own copy of the arguments, and returns ours.

    A copy has its strings and numbers in common with the original, so tests of sharing turn `copies` off.
    """
    results = []
    for kind in (torch.utils.data.DataLoader, flatload.DataLoader):
        wanted = {
            name: value for name, value in options.items() if kind is flatload.DataLoader or name not in OUR_OPTIONS
        }
        if kind is not flatload.DataLoader and wanted.get("multiprocessing_context") == "spawn":
            # These workers too get the dataset by pickle and inherit nothing, but they needn't import torch.
            wanted["multiprocessing_context"] = "forkserver"
        own_dataset, own_options = copy.deepcopy((dataset, wanted)) if copies else (dataset, wanted)
        seed_all()
        loader = kind(own_dataset, **own_options)
        # torch's batches each hold a descriptor, and copies don't.
        results.append(consume(loader) if kind is flatload.DataLoader else copy.deepcopy(consume(loader)))
    assert results[0], "nothing was compared"
    assert_same(results[1], results[0])
    return loader
