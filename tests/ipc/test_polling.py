"""A poll that spins must still sleep through a long wait."""

import os
import select
import time

import pytest

from flatload.ipc import polling


@pytest.fixture
def pipe():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


def test_it_spins_only_while_waits_are_short(pipe, monkeypatch):
    poll, spins = polling.SpinningPoll(), []
    poll.register(pipe[0], select.POLLIN)
    monkeypatch.setattr(polling, "_SPIN_SECONDS", 0.3)
    monkeypatch.setattr(os, "sched_yield", lambda: spins.append(time.sleep(0.01)))

    assert poll.wait(0) == poll.wait(0.001) == spins == []
    assert poll.wait(0.4) == []
    assert 0 < len(spins) <= 30
    spins.clear()
    assert poll.wait(0.001) == spins == []


def test_a_message_ends_the_spinning(pipe, monkeypatch):
    poll = polling.SpinningPoll()
    poll.register(pipe[0], select.POLLIN)
    monkeypatch.setattr(polling, "_SPIN_SECONDS", 30)
    monkeypatch.setattr(os, "sched_yield", lambda: os.write(pipe[1], b"x"))

    assert poll.wait(0.001) == []
    assert poll.wait() == poll.wait(0) == [(pipe[0], select.POLLIN)]
    assert os.read(pipe[0], 8) == b"x"


def test_a_slow_yield_counts_as_a_long_wait(pipe, monkeypatch):
    poll = polling.SpinningPoll()
    poll.register(pipe[0], select.POLLIN)
    monkeypatch.setattr(polling, "_SPIN_SECONDS", 0.3)
    monkeypatch.setattr(os, "sched_yield", lambda: (time.sleep(0.4), os.write(pipe[1], b"x")))

    assert poll.wait(0.001) == []
    assert poll.wait() and os.read(pipe[0], 8) == b"x"
    assert poll.wait(0.001) == []
