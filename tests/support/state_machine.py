"""A loader under any mix of saving, loading, kills, recycling and Ctrl-C, against an unbroken run of torch's."""

import contextlib
import functools
import io
import os
import random
import signal
import sys
import warnings
from unittest import mock

import numpy as np
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import flatload
from flatload.loader.budget.controller import MemoryController
from flatload.loader.checkpoint import snapshots
from support.oracle import global_draws, seed_all
from support.resumable import ORDERS, STREAMS, Augmented, Mosaic

PACKAGE = os.path.dirname(flatload.__file__)
DATA = [(kind, order) for kind in (Augmented, Mosaic) for order in ORDERS]
DATA += [(kind, "sequential") for kind in STREAMS.values()] * 4
END = "the end"


def plain(batch):
    return batch if batch is END else {name: batch[name].tolist() for name in ("id", "noise")}


def rng_states():
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_rng_states(states):
    random.setstate(states[0]), np.random.set_state(states[1]), torch.set_rng_state(states[2])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@contextlib.contextmanager
def ctrl_c_at(count):
    """Raises KeyboardInterrupt at one of the places where Python would run a signal handler."""

    def profile(frame, event, _):
        nonlocal count
        is_ours = frame.f_code.co_filename.startswith((PACKAGE, os.path.dirname(__file__) + "/resumable"))
        if is_ours and event in ("call", "c_return") and os.getpid() == pid:
            count -= 1
            if count == 0:
                raise KeyboardInterrupt

    pid = os.getpid()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


class InterruptedRuns(RuleBasedStateMachine):
    methods = ("fork", "forkserver")

    def __init__(self):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        self.said = self.cleanup.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        self.loader = self.batches = self.saved = None
        self.history = []
        """What the training loop did and got: (whether it began an epoch first, the batch, the model's draws)."""

    @initialize(
        source=st.sampled_from(DATA),
        workers=st.sampled_from([2, 0, 1]),
        persistent=st.booleans(),
        batch_size=st.sampled_from([3, 8]),
        snapshots_often=st.booleans(),
        data=st.data(),
    )
    def build(self, source, workers, persistent, batch_size, snapshots_often, data):
        if snapshots_often:  # These epochs are otherwise too short for a forked worker to take any.
            self.cleanup.enter_context(mock.patch.multiple(snapshots, _BATCHES=2, OVERHEAD=100))
        options = {"batch_size": batch_size, "num_workers": workers}
        if workers:
            method = data.draw(st.sampled_from(self.methods))
            options |= {"persistent_workers": persistent, "multiprocessing_context": method}
        self.make = lambda kind, **other: kind(source[0](), **ORDERS[source[1]](), **options | other)
        self.loader = self.make(flatload.DataLoader)
        seed_all()

    def step(self):
        if begins := self.batches is None:
            self.batches = iter(self.loader)
        batch = next(self.batches, END)
        if batch is END:
            self.batches = None
        self.history.append((begins, plain(batch), batch is END or global_draws()))

    @rule(count=st.integers(1, 12))
    def next(self, count):
        for _ in range(count):
            self.step()

    @rule()
    def new_epoch(self):
        self.batches = None
        self.step()

    @rule()
    def save(self):
        self.saved = through_a_file(self.loader.state_dict()), rng_states(), list(self.history)

    @precondition(lambda self: self.saved)
    @rule(count=st.integers(0, 12))
    def load(self, count):
        self.compare()
        self.loader.close()
        state, rngs, history = self.saved
        seed_all(99)
        self.loader, self.history = self.make(flatload.DataLoader), list(history)
        self.loader.load_state_dict(state)
        set_rng_states(rngs)
        self.batches = None if state["finished"] else iter(self.loader)
        if state["finished"] and history and history[-1][1] is not END:
            self.history.append((False, END, True))
        self.next(count)

    @rule(count=st.integers(0, 12))
    def save_and_load(self, count):
        self.save()
        self.load(count)

    @precondition(lambda self: self.batches is not None and self.loader.num_workers)
    @rule(which=st.integers(0, 1), count=st.integers(1, 6))
    def kill(self, which, count):
        if workers := self.batches._workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(workers[which % len(workers)].pid, signal.SIGKILL)
        self.next(count)

    @precondition(lambda self: self.batches is not None and self.loader.num_workers)
    @rule(count=st.integers(2, 10))
    def recycle(self, count):
        with mock.patch.object(MemoryController, "limit", lambda self, slot: 1.0):  # Any worker has outgrown that.
            self.next(count)

    @precondition(lambda self: self.batches is not None)
    @rule(place=st.integers(1, 120), count=st.integers(1, 6))
    def interrupt(self, place, count):
        rngs, fetch = rng_states(), functools.partial(next, self.batches, END)
        try:
            with ctrl_c_at(place):
                batch = fetch()
        except KeyboardInterrupt:
            set_rng_states(rngs)
            self.save_and_load(count)
        else:
            self.batches = None if batch is END else self.batches
            self.history.append((False, plain(batch), batch is END or global_draws()))

    def compare(self):
        """Only a warning that says so excuses other values, and nothing excuses other samples."""
        rngs, seen = rng_states(), []
        loader = self.make(
            torch.utils.data.DataLoader, multiprocessing_context=(self.loader.num_workers and "fork") or None
        )
        seed_all()
        for begins, _, _ in self.history:
            if begins:
                batches = iter(loader)
            batch = next(batches, END)
            seen.append((begins, plain(batch), batch is END or global_draws()))
        set_rng_states(rngs)
        said = [str(warning.message) for warning in self.said if warning.category is flatload.FlatloadWarning]
        is_excused = any("from an unbroken run's" in message for message in said)
        for step, pair in enumerate(zip(self.history, seen, strict=True)):
            ours, theirs = (run[1]["id"] if is_excused and run[1] is not END else run for run in pair)
            assert ours == theirs, f"At step {step}, {ours} is not {theirs}. Warnings: {said}"

    def teardown(self):
        with self.cleanup:
            if self.loader is not None:
                self.loader.close()
                if sys.exception() is None:
                    self.compare()
