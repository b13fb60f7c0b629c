"""Ctrl-C loses no batch, and a death at an awkward moment ends in a recovery or an error, never a hang."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.datasets import Holder, OwnGenerators
from support.oracle import same_as_torch
from support.processes import descendants, eventually, running
from support.resumable import CountingStream
from support.state_machine import END, ctrl_c_at

import flatload
from flatload import FlatloadWarning, WorkerCrashError
from flatload.loader.workers import locks, supervisor


@pytest.mark.parametrize(
    ("stream", "workers", "stride"), [(False, 0, 1), (True, 0, 9), pytest.param(False, 1, 11, marks=pytest.mark.slow)]
)
def test_a_state_saved_after_ctrl_c_leads_to_the_batch_that_was_not_returned(stream, workers, stride):
    def make():
        if stream:
            return flatload.DataLoader(CountingStream(16), 2, collate_fn=lambda samples: [one["id"] for one in samples])
        return flatload.DataLoader(
            range(16), 2, sampler=flatload.ShuffleSampler(16), num_workers=workers, collate_fn=list
        )

    expected = list(make())
    for place in itertools.count(1, stride):
        first, second = make(), make()
        batches = iter(first)
        seen, fetch = list(itertools.islice(batches, 4)), functools.partial(next, batches, END)
        with ctrl_c_at(place):
            try:
                fetch()
                break
            except KeyboardInterrupt:
                pass
        second.load_state_dict(first.state_dict())
        assert seen + list(second) == expected, place
    assert place > 20


def test_ctrl_c_while_an_epoch_starts_leaves_the_last_epochs_state():
    class Interrupted(flatload.ShuffleSampler):
        def __iter__(self):
            for position, index in enumerate(super().__iter__()):
                if self.is_doomed and position == 3:
                    raise KeyboardInterrupt
                yield index

    Interrupted.is_doomed = False
    first, second = (flatload.DataLoader(range(9), None, sampler=Interrupted(9), num_workers=2) for _ in range(2))
    list(first)
    first.sampler.is_doomed = True
    with pytest.raises(KeyboardInterrupt):
        iter(first)
    second.load_state_dict(first.state_dict())
    assert sorted(second) == list(range(9))


@pytest.mark.filterwarnings("ignore:DataLoader worker")
@pytest.mark.parametrize("home", ["attribute", "semaphore", "out of sight"])
def test_a_worker_that_dies_holding_a_lock(monkeypatch, tmp_path, home):
    lock = multiprocessing.Semaphore() if home == "semaphore" else multiprocessing.Lock()
    monkeypatch.setattr(os, "hidden_lock", lock, raising=False)
    monkeypatch.setattr(locks, "_SECONDS", 0.1)

    def read(dataset, index):
        with vars(os)["hidden_lock"]:
            os.kill(os.getpid(), signal.SIGKILL)

    dataset = Holder(2, read, lock=None if home == "out of sight" else lock)
    name = "a multiprocessing lock" if home == "out of sight" else "loader.dataset.lock"
    with pytest.raises(WorkerCrashError, match=f"held {name}"):
        list(flatload.DataLoader(dataset, num_workers=1))


def test_a_lock_that_a_living_worker_holds_is_not_blamed_on_a_dead_one(monkeypatch, tmp_path):
    def read(dataset, index):
        if index:
            with dataset.lock:
                (tmp_path / "held").touch()
                time.sleep(2.5)
        elif eventually((tmp_path / "held").exists, 30) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

    monkeypatch.setattr(locks, "_SECONDS", 0.1)
    with pytest.warns(FlatloadWarning, match="was replaced"):
        assert list(flatload.DataLoader(Holder(2, read, lock=multiprocessing.Lock()), None, num_workers=2)) == [0, 1]


def kill_the_first_worker(loader):
    batches = iter(loader)
    first = next(batches)
    if isinstance(loader, flatload.DataLoader):
        os.kill(batches._workers[0].pid, signal.SIGKILL)
    return first, list(batches)


def test_the_fork_server_is_killed_just_after_it_has_forked(monkeypatch, tmp_path):
    start, trainer, before = multiprocessing.process.BaseProcess.start, os.getpid(), descendants()

    def start_and_die(process):
        start(process)
        if os.getpid() != trainer and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", start_and_die)
    with pytest.warns(FlatloadWarning) as caught:
        same_as_torch(OwnGenerators(40), consume=kill_the_first_worker, num_workers=2)
    assert any("fork server" in str(warning.message) for warning in caught)
    assert eventually(lambda: not running(descendants() - before))


@pytest.mark.slow
def test_a_spawned_worker_is_killed_as_it_starts():
    """Its state is larger than a pipe holds, and nothing is left to read it."""

    def make():
        return flatload.DataLoader(range(10**6), 30_000, num_workers=1, collate_fn=sum, **options)

    def kill_the_next_spawned():
        while not (found := [child for child in psutil.Process().children() if is_new_worker(child)]):
            pass
        found[0].kill()

    def is_new_worker(child):
        try:
            return child.pid not in before and "--multiprocessing-fork" in child.cmdline()
        except psutil.Error:
            return False

    options = {}
    batches = iter(first := make())
    list(itertools.islice(batches, 30))
    options, before = {"multiprocessing_context": "spawn"}, descendants()
    (second := make()).load_state_dict(first.state_dict())
    (killer := threading.Thread(target=kill_the_next_spawned, daemon=True)).start()
    # If it dies before `Process.start` has returned, another is started without a word.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(second) == list(batches)
    assert not killer.is_alive() and all("SIGKILL" in str(w.message) for w in caught if w.category is FlatloadWarning)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_timeout_holds_while_the_fork_server_is_stopped(method):
    loader = flatload.DataLoader(range(99), num_workers=1, multiprocessing_context=method)
    next(iter(loader))  # A server's first start may be slow.
    loader.timeout = 2
    before = descendants()
    next(batches := iter(loader))
    (worker,) = batches._workers
    (pid,) = descendants() - before - {worker.pid} or {psutil.Process(worker.pid).ppid()}
    server = psutil.Process(pid)
    server.suspend()
    try:
        worker.kill()
        with pytest.raises(RuntimeError, match=r"timed out after 2 seconds, waiting for .*fork server"):
            list(batches)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            server.resume()


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "worker_method": "thread"}], ids=str)
def test_threads_may_share_an_iterator(options):
    dataset = Holder(200, lambda _, index: time.sleep(0.001) or index)
    batches = iter(flatload.DataLoader(dataset, None, **options))
    with ThreadPoolExecutor(3) as threads:
        assert sorted(itertools.chain(*threads.map(list, [batches] * 3))) == list(range(200))


@pytest.mark.filterwarnings("ignore::flatload.FlatloadWarning")
def test_the_fork_server_is_killed_while_a_worker_that_it_forked_lives():
    before = descendants()
    batches = iter(flatload.DataLoader(range(60), None, num_workers=2))
    (server,), seen = descendants() - before - {worker.pid for worker in batches._workers}, []
    for victim in (0, "server", 1):
        seen += itertools.islice(batches, 15)
        os.kill(server if victim == "server" else batches._workers[victim].pid, signal.SIGKILL)
    assert seen + list(batches) == list(range(60))


def test_an_iterator_that_goes_on_after_ctrl_c_has_skipped_no_batch():
    for place in itertools.count(1):
        batches = iter(flatload.DataLoader(range(4), None, num_workers=1, worker_method="thread"))
        seen, fetch = [next(batches)], functools.partial(next, batches)
        with contextlib.suppress(KeyboardInterrupt), ctrl_c_at(place):
            fetch()
            break
        with contextlib.suppress(flatload.FlatloadError):
            assert seen + list(batches) == [0, 1, 2, 3], place
    assert place > 20


def test_brief_epochs_do_without_the_fork_server_and_still_survive_a_death(monkeypatch):
    monkeypatch.setattr(supervisor, "_BRIEF_SECONDS", 60)
    loader, before = flatload.DataLoader(range(8), num_workers=1), descendants()

    def processes_in_an_epoch(steps=8):
        return max(len(running(descendants() - before)) for _ in itertools.islice(loader, steps))

    assert [processes_in_an_epoch(steps=1) for _ in range(5)] == [2] * 5  # A glance says nothing of an epoch.
    assert [processes_in_an_epoch() for _ in range(5)] == [2, 2, 2, 2, 1]
    with pytest.warns(FlatloadWarning) as caught:
        first, rest = kill_the_first_worker(loader)
    assert [int(batch) for batch in (first, *rest)] == list(range(8))
    assert any("as it is now" in str(warning.message) for warning in caught)
    assert processes_in_an_epoch() == 2
