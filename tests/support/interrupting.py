"""Sending real signals at random moments of a workload, and counting those whose exception never arrives."""

import builtins
import collections
import contextlib
import functools
import inspect
import itertools
import random
import select
import signal
import subprocess
import sys

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset

import flatload
from support.datasets import Computed, Holder, image, read_record, records

_SENDER = """
import os, sys, time
for line in sys.stdin:
    number, seconds = line.split()
    time.sleep(float(seconds))
    os.kill(os.getppid(), int(number))
    print(flush=True)
"""


class Preempted(Exception):
    pass


def _raise(kind, *_):
    raise kind


# Each is a signal, its handler, and what that raises.
HANDLERS = [
    (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
    (signal.SIGTERM, lambda *_: sys.exit(), SystemExit),
    (signal.SIGTERM, functools.partial(_raise, Preempted), Preempted),
    (signal.SIGUSR1, functools.partial(_raise, TimeoutError), TimeoutError),
]


class Counting(IterableDataset):
    def __iter__(self):
        return map(image, range(40))

    def state_dict(self):
        return {"weights": list(range(2000))}

    def load_state_dict(self, state):
        pass


def _long_epoch():
    for x, _ in flatload.DataLoader(Computed(10**6, image), 16, num_workers=2):
        x = x / 255
        yield


def _epochs(dataset, **options):
    """Whole epochs and broken ones, of loaders that are then dropped."""
    for stop in itertools.cycle((2, None)):
        loader = flatload.DataLoader(dataset, 4, **options)
        for _ in itertools.islice(loader, stop):
            loader.state_dict()
            yield


def _containers():
    while True:
        rows = flatload.SharedList({"name": f"{i:400}", "box": np.ones(2)} for i in range(300))
        names = flatload.SharedDict((row["name"], i) for i, row in enumerate(rows))
        yield names[rows[7]["name"]] in flatload.SharedSet(range(20_000))


def _caches():
    lasting = flatload.shared_cache("1MiB")(lambda size: torch.ones(size))
    for size in itertools.count(1000, 997):
        brief = flatload.CachedDataset(Computed(4, image))
        yield brief[0], brief[0], lasting(size % 50_000), lasting.cache_info()


# Each is a generator of short steps, and the seconds within which the signal comes.
WORKLOADS = {
    "a long epoch": (_long_epoch, 0.03),
    "short epochs": (lambda: _epochs(Holder(24, read_record, records=records(24)), num_workers=2), 0.15),
    "arrays": (lambda: _epochs(TensorDataset(torch.rand(40, 5000)), num_workers=1, persistent_workers=True), 0.1),
    "threads": (lambda: _epochs(Computed(40, image), num_workers=2, worker_method="thread"), 0.02),
    "no workers": (lambda: _epochs(Computed(40, image), shuffle=True, on_error="skip"), 0.02),
    "a stream": (lambda: _epochs(Counting()), 0.02),
    "containers": (_containers, 0.03),
    "caches": (_caches, 0.01),
}


def lost_signals(names, each, seed=0):
    """Returns how many of each workload's signals arrived, were lost, or arrived as another exception."""
    # The tests' import hook is a Python function, and pickle replaces whatever is raised inside an import.
    builtins.__import__ = inspect.unwrap(builtins.__import__)
    draw, counts = random.Random(seed), {name: collections.Counter() for name in names}
    with subprocess.Popen([sys.executable, "-c", _SENDER], stdin=-1, stdout=-1, bufsize=0) as sender:
        for name in names:
            make, seconds = WORKLOADS[name]
            collections.deque(itertools.islice(make(), 20), 0)  # Python itself can lose a signal in an import.
            for number, handler, kind in itertools.islice(itertools.cycle(HANDLERS), each):
                before = signal.signal(number, handler)
                counts[name][_trial(make(), sender, number, draw.uniform(0, seconds), kind)] += 1
                assert signal.signal(number, before) is handler
        sender.kill()
    return counts


def _trial(steps, sender, number, seconds, kind):
    outcome = "lost"
    try:
        next(steps)
        sender.stdin.write(f"{int(number)} {seconds}\n".encode())
        while not select.select([sender.stdout], [], [], 0)[0]:
            next(steps)
        next(steps)
    except BaseException as error:
        outcome = "arrived" if type(error) is kind else f"arrived as {error!r}"
    with contextlib.closing(steps):
        sender.stdout.readline()
    return outcome
