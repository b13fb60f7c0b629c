"""What the cache's tests share. Spawned processes import it, so it leaves torch alone."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import flatload

PACKAGE = os.path.join(os.path.dirname(flatload.__file__), "cache")
KIB, MIB = 1 << 10, 1 << 20
METHODS = ["fork", "spawn", "forkserver"]
# A spawned worker would take seconds to import torch, and gets a cache just as one from the fork server does.
LOADER_METHODS = ["fork", pytest.param("forkserver", marks=pytest.mark.slow)]


def worker_options(method):
    return {"num_workers": 2, "multiprocessing_context": method}


def note(log, key):
    """Records a computation in a way that owes nothing to the cache's own counts."""
    with open(log, "a") as file:
        file.write(f"{key}\n")


def noted(log):
    return Counter(Path(log).read_text().split()) if os.path.exists(log) else Counter()


def value_of(key, size):
    """Bytes that differ all along their length from those of any other key."""
    return np.random.default_rng(key).integers(0, 256, size, np.uint8)


def allocated(cached):
    """What the kernel has given to the pool that a cache draws on."""
    return cached._cache.pool._space.segment.allocated


@contextlib.contextmanager
def no_collections():
    """Keeps the finalizers of other tests' garbage out of code that is being traced or interrupted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@no_collections()
def at_line(count, action, function):
    """Runs a function, and takes an action once that many lines of the cache's code have run. Gives their number."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line" and next(lines) == count:
            action()
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(None)
    return next(lines) - 1


def start(method, target, *args):
    process = multiprocessing.get_context(method).Process(target=target, args=args, daemon=True)
    process.start()
    return process


def finish(*processes):
    try:
        for process in processes:
            process.join(60)
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()


def loader_class(name):
    import torch

    return {"torch": torch.utils.data.DataLoader, "flatload": flatload.DataLoader}[name]
