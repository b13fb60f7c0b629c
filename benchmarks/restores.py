"""Kills and resumes at random moments, each run against an unbroken one of torch's loader."""

import collections
import contextlib
import gc
import itertools
import logging
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
from harness import case, main, run, table
from workloads import Records, augmented_folder, write_jpegs

import flatload
from flatload.loader.checkpoint.worker_record import WorkerRecorder
from flatload.loader.sampling.index_log import IndexLog

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import resumable, state_machine
from support.oracle import seed_all
from support.programs import interrupted

LENGTH, BATCH, EPOCHS = 480, 8, 3
DATA = {
    "map-style": lambda shards: (resumable.Augmented(LENGTH), {"shuffle": True}),
    "Hugging Face, mapped": lambda shards: (resumable.hugging_face(LENGTH, shuffled=False), {}),
    "Hugging Face, shuffled": lambda shards: (resumable.hugging_face(LENGTH), {}),
    "webdataset, seeded": lambda shards: (resumable.web_dataset(shards), {}),
    "webdataset, unseeded": lambda shards: (resumable.web_dataset(shards, seeded=False), {}),
}
EVENTS = {"map-style": 400, "webdataset, unseeded": 50, "webdataset, seeded": 250}
OUTCOMES = ("equal", "our error", "differed with a warning", "differed in silence")


def interrupted_run(make, how, chance, counts):
    """Yields three epochs' batches, with a kill or a resume before about one in ten."""
    loader = make(flatload.DataLoader)
    for _ in range(EPOCHS):
        batches = iter(loader)
        for step in itertools.count():
            if chance.random() < 0.1 and step and counts["events"] < counts["wanted"]:
                counts["events"] += 1
                if how == "kills":
                    time.sleep(chance.random() / 200)
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(chance.choice(batches._workers).pid, signal.SIGKILL)
                else:
                    state, rngs = state_machine.through_a_file(loader.state_dict()), state_machine.rng_states()
                    loader.close()
                    (loader := make(flatload.DataLoader)).load_state_dict(state)
                    state_machine.set_rng_states(rngs)
                    if state["finished"]:
                        break
                    batches = iter(loader)
            if (batch := next(batches, None)) is None:
                break
            yield state_machine.plain(batch)


@case
def under_fire(name, how):
    logging.disable(logging.WARNING)
    chance, counts = random.Random(0), collections.Counter(wanted=EVENTS.get(name, 150))
    with tempfile.TemporaryDirectory() as folder:
        shards = resumable.write_shards(Path(folder), LENGTH)
        DATA[name](shards)  # Import its library once, before any worker starts.
        gc.freeze()
        for number in itertools.count():
            if counts["events"] >= counts["wanted"]:
                break

            def make(kind, persistent=number % 2 == 1):
                states = state_machine.rng_states()  # Building a Hugging Face dataset draws from one.
                dataset, options = DATA[name](shards)
                loader = kind(dataset, BATCH, num_workers=2, persistent_workers=persistent, **options)
                state_machine.set_rng_states(states)
                return loader

            unbroken = make(torch.utils.data.DataLoader)
            seed_all(number)
            expected = [state_machine.plain(batch) for _ in range(EPOCHS) for batch in unbroken]
            del unbroken
            seed_all(number)
            with warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always")
                try:
                    seen = list(interrupted_run(make, how, chance, counts))
                except flatload.FlatloadError:
                    counts["our error"] += 1
                    continue
            if name.endswith("unseeded"):  # No two runs have the same order, so only their samples can be compared.
                seen, expected = (sorted(i for batch in one for i in batch["id"]) for one in (seen, expected))
            warned = any("unbroken run's" in str(warning.message) for warning in said)
            counts[OUTCOMES[0 if seen == expected else 2 if warned else 3]] += 1
    return counts


def rows(how):
    for name in DATA:
        counts = collections.Counter(run(under_fire, name, how).values)
        outcomes = ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES)
        yield f"{name}: {counts['events']} {how}", "", outcomes, "none in silence", not counts[OUTCOMES[3]]


@table
def kills():
    """SIGKILL for a worker at random moments: how each run of three epochs ended"""
    yield from rows("kills")


@table
def resumes():
    """Resuming in a new loader at random batches: how each run of three epochs ended"""
    yield from rows("resumes")


@case
def generated_runs(first, stop):
    counts = collections.Counter()
    for seed in range(first, stop):
        result, _, replaced = interrupted.outcome(interrupted.generate(seed))
        counts.update({result: 1, "replaced": replaced})
    return counts


@table
def generated():
    """Generated datasets with state, each killed, recycled or resumed three times in three epochs"""
    counts = collections.Counter()
    for first in range(0, 1000, 50):
        counts.update(run(generated_runs, first, first + 50).values)
    outcomes = ", ".join(f"{counts[name]} {name}" for name in ("exact", "warned", "refused", "silent"))
    yield f"1,000 runs, {counts['replaced']} workers replaced", "", outcomes, "none silent", not counts["silent"]


@contextlib.contextmanager
def unchecked():
    """Workers that are forked meanwhile take no digests, and the loader logs no indices."""
    with (
        mock.patch.object(WorkerRecorder, "digest", lambda *_: None),
        mock.patch.object(IndexLog, "add", lambda log, index: log.drop()),
    ):
        yield


@case
def cost_of_checks(name, root):
    dataset, batch_size, workers = {
        "JPEGs": lambda: (torch.utils.data.Subset(augmented_folder(root), range(640)), 64, 2),
        "records": lambda: (Records(200_000), 256, 4),
        "ints": lambda: (range(32 * 5000), 32, 2),
    }[name]()

    def seconds(context):
        with context():
            started = time.monotonic()
            collections.deque(flatload.DataLoader(dataset, batch_size, name != "ints", num_workers=workers), 0)
            return time.monotonic() - started

    ratios = []
    for pair in range(11):
        times = {context: seconds(context) for context in (contextlib.nullcontext, unchecked)[:: 1 if pair % 2 else -1]}
        ratios.append(times[contextlib.nullcontext] / times[unchecked])
    return {"quartiles": statistics.quantiles(ratios)}


@case
def saving():
    loader, times = flatload.DataLoader(Records(500_000), 256, True, num_workers=4), []
    for step, _ in enumerate(loader):
        if step % 100 == 99:
            started = time.thread_time()
            loader.state_dict()
            times.append(1000 * (time.thread_time() - started))
    return {"first": times[0], "median": statistics.median(times[1:]), "most": max(times[1:])}


@table
def cost():
    """An epoch's time over that without the checks: the median of 11 pairs, with its quartiles"""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(root, 640)
        for name, most in (("JPEGs", 1.03), ("records", 1.03), ("ints", 1.1)):
            low, middle, high = run(cost_of_checks, name, root)["quartiles"]
            yield name, "", f"{middle:.3f}x ({low:.2f} to {high:.2f})", f"under {most}x", middle < most
    times = run(saving)
    shown = f"{times['median']:.1f} ms (most {times['most']:.1f}; first {times['first']:.1f})"
    yield "state_dict() every 100 batches of records: processor time", "", shown, "under 2 ms", times["median"] < 2


@case
def long_state_machine():
    from hypothesis import HealthCheck, Phase, settings
    from hypothesis.stateful import run_state_machine_as_test

    multiprocessing.set_forkserver_preload(
        ["flatload.loader.workers.worker", "flatload.sharing.spawned", "support.resumable"]
    )
    state_machine.InterruptedRuns.methods = ("fork",) * 16 + ("forkserver",) * 8 + ("spawn",)
    options = {"deadline": None, "derandomize": True, "suppress_health_check": list(HealthCheck)}
    long = settings(max_examples=200, stateful_step_count=16, phases=[Phase.generate], **options)
    run_state_machine_as_test(state_machine.InterruptedRuns, settings=long)
    return {"runs": long.max_examples}


@table
def mixed():
    """The tests' state machine, for longer: next, save, load, kill, recycle, Ctrl-C and new epochs"""
    yield "runs of up to 16 steps", "", f"{run(long_state_machine)['runs']} passed", "all pass", True


if __name__ == "__main__":
    main()
