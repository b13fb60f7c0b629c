"""The budget, crash recovery and resume. Memory is measured from outside the job."""

import hashlib
import itertools
import os
import random
import signal
import threading
import time
import warnings

import torch
from harness import MIB, case, loader_class, main, medians, own_footprint, run, table
from workloads import Records

import flatload

LEAKED = []


class Work:
    """A sample is random, keeps the processor busy for `seconds`, and leaks."""

    def __init__(self, length, shape=(4,), seconds=0.0, leak=0):
        self.length, self.shape, self.seconds, self.leak = length, shape, seconds, leak
        self.generator = random.Random(0)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        until = time.thread_time() + self.seconds
        LEAKED.append(bytearray(b"x") * self.leak)
        sample = torch.full(self.shape, index + self.generator.random() + torch.rand(()).item())
        while time.thread_time() < until:
            pass
        return sample


def consume(name, dataset, pause=0.0, **options):
    warnings.simplefilter("ignore", flatload.FlatloadWarning)
    torch.manual_seed(0)
    loader, digest = loader_class(name)(dataset, shuffle=True, **options), hashlib.sha256()
    before, started = own_footprint(), time.monotonic()
    for batch in loader:
        digest.update(batch.numpy().reshape(-1)[::997].tobytes())
        time.sleep(pause)
    seconds = time.monotonic() - started
    replaced = 0 if name == "torch" else loader.stats().replacements
    return {
        "before": before,
        "started": started,
        "seconds": seconds,
        "digest": digest.hexdigest(),
        "replaced": replaced,
    }


def added(outcome):
    return (outcome.peak() - outcome["before"]) / MIB


def same_batches(theirs, ours):
    same = theirs["digest"] == ours["digest"]
    return "batches", "", "identical" if same else "different", "identical", same


@case
def leaking(name):
    options = {} if name == "torch" else {"memory_budget": "512MiB"}
    return consume(name, Work(16_384, seconds=0.001, leak=MIB // 4), batch_size=32, num_workers=2, **options)


@table
def leak():
    """Each sample takes 1 ms and leaks 256 KiB, 4 GiB in all; 2 workers; memory_budget="512MiB" """
    theirs, ours = (added(run(leaking, name, watch=0.02)) for name in ("torch", "flatload"))
    yield (
        "peak added footprint",
        f"{theirs:,.0f} MiB",
        f"{ours:.0f} MiB, {ours / 512:.2f}x",
        "at most 1.1x the budget",
        ours <= 1.1 * 512,
    )
    theirs, ours = medians(leaking, ["torch"], ["flatload"])
    speed = theirs["seconds"] / ours["seconds"]
    yield (
        "epoch",
        f"{theirs['seconds']:.1f} s",
        f"{ours['seconds']:.1f} s, {speed:.2f}x the speed",
        "at least 0.9x",
        speed >= 0.9,
    )
    yield same_batches(theirs, ours)


@case
def slow_consumer(name, method):
    options = {} if name == "torch" else {"memory_budget": "400MiB", "worker_method": method}
    return consume(name, Work(64 * 60, (3, 224, 224)), 0.12, batch_size=64, num_workers=4, prefetch_factor=8, **options)


@table
def prefetch():
    """38 MB batches, a slow consumer, 4 workers, prefetch_factor=8, memory_budget="400MiB": peak added footprint"""
    theirs = added(run(slow_consumer, "torch", None, watch=0.02))
    for method in ("multiprocessing", "thread"):
        ours = added(run(slow_consumer, "flatload", method, watch=0.02))
        yield method, f"{theirs:,.0f} MiB", f"{ours:.0f} MiB, {ours / 400:.2f}x", "at most 1.1x the budget", ours <= 440


@case
def under_fire(name):
    """The samples are large and cheap, so a worker spends most of its time writing a batch."""
    warnings.simplefilter("ignore", flatload.FlatloadWarning)
    torch.manual_seed(0)
    loader = loader_class(name)(Work(16 * 3000, (50_000,)), 16, shuffle=True, num_workers=2)
    batches, digest, chance = iter(loader), hashlib.sha256(), random.Random(0)
    timers = []
    for step, batch in enumerate(batches):
        digest.update(batch.numpy().min(1).tobytes() + batch.numpy().max(1).tobytes())
        if name != "torch" and step % 50 == 0 and len(timers) == loader._engine.statistics.crashes < 50:
            victim = chance.choice(batches._workers).pid
            timers.append(threading.Timer(chance.random() / 50, os.kill, (victim, signal.SIGKILL)))
            timers[-1].start()
    return {"digest": digest.hexdigest(), "crashes": 0 if name == "torch" else loader.stats().crashes}


@table
def kills():
    """SIGKILL for workers at random moments, beside an undisturbed run of torch's"""
    theirs, ours = run(under_fire, "torch"), run(under_fire, "flatload")
    yield "kills survived", "", str(ours["crashes"]), "50", ours["crashes"] == 50
    yield same_batches(theirs, ours)


@case
def resuming():
    dataset = Records(1_000_000)
    first, fresh, resumed = (flatload.DataLoader(dataset, 64, shuffle=True, num_workers=2) for _ in range(3))
    for _ in itertools.islice(first, 10_000):
        pass
    started = time.monotonic()
    state = first.state_dict()
    times = {"save": time.monotonic() - started}
    for name, loader in (("fresh", fresh), ("resumed", resumed)):
        started = time.monotonic()
        loader.load_state_dict(state if loader is resumed else {})
        batches = iter(loader)
        next(batches)
        times[name] = time.monotonic() - started
        del batches
    return times


@table
def resume():
    """1M records, batch 64, 2 workers: resuming at batch 10,000, beside a fresh loader of ours"""
    (times,) = medians(resuming, ())
    late = times["resumed"] - times["fresh"]
    yield "first batch", f"{times['fresh']:.2f} s", f"{times['resumed']:.2f} s", "within 2 s", late <= 2
    yield "state_dict()", "", f"{times['save'] * 1000:.1f} ms", "", None


if __name__ == "__main__":
    main()
