"""Whatever a signal handler raises reaches the program."""

import ast
import contextlib
import ctypes
import functools
import gc
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from support.datasets import Computed, Stream, image
from support.interrupting import WORKLOADS, Preempted, lost_signals
from support.processes import descendants, eventually, in_fresh_process, running
from torch.utils.data import IterableDataset

import flatload
from flatload import _signals

PACKAGE = Path(flatload.__file__).parent


@pytest.fixture(autouse=True)
def without_hypothesis_gc_callback():
    """After its first test, Hypothesis times every collection with Python code, in which a signal would be lost."""
    theirs = [one for one in gc.callbacks if str(getattr(one, "__module__", "")).startswith("hypothesis.")]
    for callback in theirs:
        gc.callbacks.remove(callback)
    yield
    gc.callbacks.extend(theirs)


@pytest.mark.slow
def test_no_signal_is_lost_at_many_random_moments():
    assert in_fresh_process(lost_signals, list(WORKLOADS), 16) == {name: {"arrived": 16} for name in WORKLOADS}


@contextlib.contextmanager
def handling(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def preempt(*_):
    raise Preempted


class Handlers:
    def method(self, number, frame):
        raise Preempted

    def __call__(self, *arguments):
        preempt()

    @staticmethod
    def forgetful(number, frame):
        del number, frame
        raise Preempted

    @staticmethod
    def once(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise Preempted


@pytest.mark.parametrize(
    "handler",
    [preempt, Handlers().method, Handlers(), Handlers.forgetful, Handlers.once, functools.partial(preempt, 0)],
)
def test_a_handlers_exception_is_no_bad_sample(handler):
    dataset = Computed(4, lambda index: signal.raise_signal(signal.SIGUSR1) if index == 2 else index)
    with handling(handler), pytest.raises(Preempted):
        list(flatload.DataLoader(dataset, 2, on_error="skip"))


def test_in_a_worker_a_datasets_own_handler_may_fail_a_sample():
    def read(index):
        with handling(preempt):
            return signal.raise_signal(signal.SIGUSR1) if index == 2 else index

    with pytest.warns(flatload.FlatloadWarning, match="Preempted"):
        assert list(flatload.DataLoader(Computed(4, read), 4, num_workers=1, on_error="skip", collate_fn=list)) == [
            [0, 1, 3]
        ]


def test_a_signal_during_a_fork_is_handled_after_it():
    armed = [True]
    os.register_at_fork(after_in_parent=lambda: armed and armed.pop() and signal.raise_signal(signal.SIGUSR1))
    before = descendants()
    with handling(preempt):
        with pytest.raises(Preempted):
            iter(flatload.DataLoader(range(4), num_workers=2))
        assert signal.getsignal(signal.SIGUSR1) is preempt and not running(descendants() - before)


def test_deferring_keeps_a_handler_that_c_code_has_set():
    libc, seen = ctypes.CDLL(None), []
    with handling(lambda *_: seen.append("Python's")):
        libc.signal(signal.SIGUSR1, ctypes.c_void_p(signal.SIG_IGN.value))
        with _signals.deferred():
            pass
        signal.raise_signal(signal.SIGUSR1)
    assert not seen


def test_a_signal_at_any_moment_of_a_deferral_arrives_and_leaves_every_handler_in_place():
    def profile(frame, event, _):
        if event in ("call", "c_return") and next(events) == moment:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    with handling(preempt):
        before = _signals._handlers()
        for moment in itertools.count():
            events = itertools.count()
            with contextlib.suppress(Preempted):
                sys.setprofile(profile)
                with _signals.deferred():
                    pass
                sys.setprofile(None)
                assert next(events) <= moment
                break
            assert _signals._handlers() == before and _signals._holding_in is None
    assert moment > 100


def test_ctrl_c_cannot_strike_while_pickle_looks_up_our_names():
    assert "restore" in vars(sys.modules[flatload.SharedList([1]).__reduce_ex__(4)[0].__module__])


def test_a_signal_that_comes_again_ends_a_deferral_that_is_stuck(monkeypatch):
    monkeypatch.setattr(_signals, "_PATIENCE_SECONDS", 0)
    steps = []
    with handling(preempt), pytest.raises(Preempted), _signals.deferred():
        for step in range(3):
            steps.append(step)
            signal.raise_signal(signal.SIGUSR1)
    assert steps == [0, 1]


def python_run_by_dropping(held):
    gc.collect()
    called = []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_qualname))
    try:
        held.clear()
        gc.collect()
    finally:
        sys.setprofile(None)
    return called


def begun(dataset, **options):
    batches = iter(flatload.DataLoader(dataset, 4, **options))
    return batches, next(batches)


def used(cached):
    return cached, cached[0]


MORTALS = {
    "workers": lambda: begun(Computed(99, image), num_workers=2, shuffle=True),
    "persistent workers": lambda: begun(Computed(99, image), num_workers=1, persistent_workers=True),
    "sent the dataset": lambda: begun(Computed(99, image), num_workers=1, multiprocessing_context="forkserver"),
    "threads": lambda: begun(Computed(99, image), num_workers=2, worker_method="thread"),
    "no workers": lambda: begun(Computed(99, image), shuffle=True),
    "seeded": lambda: begun(Computed(99, image), num_workers=1, seeding="sample"),
    "a stream": lambda: begun(Stream(99), num_workers=1),
    "a finished loader": lambda: (loader := flatload.DataLoader(Computed(8, image), 4, num_workers=1), list(loader)),
    "containers": lambda: [
        kind(zip(range(50_000), itertools.count())) for kind in (flatload.SharedList, flatload.SharedDict)
    ],
    "a cache": lambda: used(flatload.CachedDataset(Computed(2, image))),
    "a cache with a limit": lambda: used(flatload.CachedDataset(Computed(2, image), max_bytes="1MiB")),
}


@pytest.mark.parametrize("make", MORTALS.values(), ids=MORTALS)
def test_no_python_code_runs_where_something_dies(make):
    # A sampler's generator is closed where it dies, as under torch. This one has nothing to run then.
    assert set(python_run_by_dropping([make()])) <= {"_InfiniteConstantSampler.__iter__"}


def test_workers_have_ended_by_the_time_that_their_iterator_has_been_dropped():
    held = list(begun(Computed(99, image), num_workers=2))
    pids = [worker.pid for worker in held[0]._workers]
    held.clear()
    assert pids and not running(pids)


def threads_after_an_inner_loader(index):
    begun(range(9))
    return eventually(lambda: psutil.Process().num_threads() == 1)


def test_cleaning_up_leaves_no_thread():
    """One would keep a worker from giving pages back."""
    assert list(flatload.DataLoader(Computed(1, threads_after_an_inner_loader), None, num_workers=1)) == [True]


def test_the_users_generators_end_at_once_and_in_the_users_thread():
    ended_in = []

    def without_gradients():
        try:
            with torch.no_grad():
                yield from range(99)
        finally:
            ended_in.append(threading.current_thread())

    stream = type("Stream", (IterableDataset,), {"__iter__": lambda _: without_gradients()})()
    begun(stream), begun(range(99), sampler=stream, num_workers=1)
    assert ended_in == [threading.current_thread()] * 2 and torch.is_grad_enabled()


# These never run in the main thread of a training process.
ELSEWHERE = ("cli/", "doctor/diagnosis/", "doctor/recording/", "doctor/rendering/", "loader/workers/worker.py")
BROAD = {"Exception", "OSError", "TimeoutError", "InterruptedError", "RuntimeError", "ValueError"}
WITH_PYTHON_CALLBACKS = {"finalize", "WeakSet", "WeakKeyDictionary", "WeakValueDictionary", "WeakMethod"}

SWALLOWING = {"os.path.exists", "os.path.isdir", "os.path.isfile", "os.path.islink"}


def hazards(node):
    match node:
        case ast.FunctionDef(name="__del__"):
            return True
        case ast.Attribute(attr=name) | ast.alias(name=name):
            return name in WITH_PYTHON_CALLBACKS or ast.unparse(node) in SWALLOWING
        case ast.ExceptHandler(body=[*_, ast.Raise(exc=None)]):
            return False
        case ast.ExceptHandler(type=caught):
            return caught is None or not BROAD.isdisjoint(map(ast.unparse, getattr(caught, "elts", [caught])))
        case ast.Call(func=function, args=caught) if ast.unparse(function) == "contextlib.suppress":
            return not (BROAD | {"BaseException"}).isdisjoint(map(ast.unparse, caught))
    return False


def test_the_source_has_no_finalizer_and_no_clause_that_would_swallow_a_handlers_exception():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    sources["bait"] = "with contextlib.suppress(OSError):\n  try: weakref.WeakSet()\n  except Exception: pass"
    found = [
        f"{name}:{node.lineno}"
        for name, text in sources.items()
        if not name.startswith(ELSEWHERE)
        for node in ast.walk(ast.parse(text))
        if hazards(node)
    ]
    assert sorted(found) == ["bait:1", "bait:2", "bait:3"]
