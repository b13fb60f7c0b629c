"""One cache, seen from several processes."""

import gc
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import textwrap
from multiprocessing.reduction import ForkingPickler

import cache_jobs
import pytest
from cache_support import LOADER_METHODS, METHODS, finish, loader_class, noted, start, worker_options

import flatload


@pytest.fixture
def log(tmp_path):
    cache_jobs.square.cache_clear()
    cache_jobs.Scaled.__getitem__.cache_clear()
    return str(tmp_path / "log")


@pytest.mark.parametrize("method", METHODS)
def test_processes_that_miss_together_compute_once(method, log):
    barrier = multiprocessing.get_context(method).Barrier(3)
    finish(*[start(method, cache_jobs.read_squares, log, barrier, 0.03) for _ in range(3)])
    assert noted(log) == dict.fromkeys("0123", 1)
    assert cache_jobs.square.cache_info()[:2] == (8, 4)

    cache_jobs.read_squares(log, None, 0.03)
    assert noted(log) == dict.fromkeys("0123", 1)


@pytest.mark.parametrize("method", METHODS)
def test_a_clear_in_one_process_holds_for_all(method, log):
    cache_jobs.read_squares(log)
    finish(start(method, cache_jobs.clear_squares))
    assert cache_jobs.square.cache_info().currsize == 0
    cache_jobs.read_squares(log)
    assert noted(log) == dict.fromkeys("0123", 2)


@pytest.mark.parametrize("method", METHODS)
def test_two_datasets_with_one_method_share_with_workers_but_not_with_each_other(method, log):
    train, val = cache_jobs.Scaled(log, 2), cache_jobs.Scaled(log, 3)
    finish(start(method, cache_jobs.read_scaled, train), start(method, cache_jobs.read_scaled, val, train))
    cache_jobs.read_scaled(train, val)
    assert noted(log) == {f"{factor}x{index}": 1 for factor in (2, 3) for index in range(4)}


def test_functions_from_one_factory_each_find_their_own_cache(log):
    cache_jobs.read_multipliers(log)
    finish(start("spawn", cache_jobs.read_multipliers, log))
    assert noted(log) == {"2x5": 1, "3x5": 1}


class Collects:
    def __reduce__(self):
        gc.collect()
        return int, ()


def test_a_function_that_is_collected_while_a_process_starts_does_no_harm():
    gc.disable()
    try:
        cycle = [flatload.shared_cache("1MiB")(abs)]
        cycle.append(cycle)
        del cycle
        finish(start("spawn", abs, Collects()))
    finally:
        gc.enable()


def run_script(tmp_path, text, *arguments):
    script = tmp_path / "train.py"
    script.write_text(textwrap.dedent(text))
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("method", METHODS)
def test_a_function_of_the_main_script_is_shared_with_children_and_grandchildren(method, tmp_path):
    script = """
        import dataclasses, multiprocessing, sys
        import flatload

        @dataclasses.dataclass
        class Point:
            x: int

        @flatload.shared_cache(max_bytes="1000TB")
        def double(point):
            print("computed", flush=True)
            return Point(point.x * 2)

        def descend(depth):
            if depth:
                child = multiprocessing.get_context(sys.argv[1]).Process(target=descend, args=(depth - 1,))
                child.start()
                child.join()
            assert double(Point(21)) == Point(42)

        if __name__ == "__main__":
            descend(2)
            print(*double.cache_info()[:2])
    """
    done = run_script(tmp_path, script, method)
    assert done.stdout.splitlines() == ["computed", "2 1"]
    assert done.stderr.count("FlatloadWarning: max_bytes is") == 1


def test_functions_made_in_another_order_still_find_their_own_caches(tmp_path):
    script = """
        import multiprocessing, flatload

        def make(split):
            return flatload.shared_cache(lambda: print("computed", flush=True) or split)

        splits = ["train", "val"] if __name__ == "__main__" else ["val", "train"]
        LOAD = {split: make(split) for split in splits}

        def show():
            print(LOAD["train"](), LOAD["val"](), flush=True)

        if __name__ == "__main__":
            show()
            multiprocessing.get_context("spawn").Process(target=show).start()
    """
    assert run_script(tmp_path, script).stdout.splitlines() == ["computed"] * 2 + ["train val"] * 2


def test_the_main_scripts_flags_and_redefined_functions_are_distinct_keys(tmp_path):
    script = """
        import enum, flatload

        class Band(enum.IntFlag):
            RED = 1

        apply = flatload.shared_cache(lambda function, value: function(value))
        print(*(apply(int, Band(bits)) for bits in (0, 8, 16)))
        def step(x): return x + 1
        print(apply(step, 10))
        def step(x): return x + 2
        print(apply(step, 10))
    """
    assert run_script(tmp_path, script).stdout.splitlines() == ["0 8 16", "11", "12"]


def test_an_instance_made_at_exit_has_values_of_its_own(tmp_path):
    script = """
        import atexit
        atexit.register(lambda: print(*(Scene(number).load() for number in range(4))))
        import flatload

        class Scene:
            def __init__(self, number): self.number = number
            @flatload.shared_cache
            def load(self): return self.number

        Scene(9).load()
    """
    assert run_script(tmp_path, script).stdout == "0 1 2 3\n"


def test_a_child_that_gets_ctrl_c_as_it_is_forked_takes_locks_of_its_own(tmp_path):
    script = """
        import _thread, logging, multiprocessing, os, random, threading, time, numpy, psutil
        os.register_at_fork(after_in_child=_thread.interrupt_main)
        import flatload

        @flatload.shared_cache
        def load(key):
            print("computed", flush=True)
            time.sleep(key)

        load(0)
        child = os.fork()
        load(0.3)
        os.waitpid(child, 0) if child else os._exit(0)
    """
    done = run_script(tmp_path, script)
    assert "KeyboardInterrupt" in done.stderr and done.stdout.splitlines() == ["computed"] * 2


def test_a_function_that_is_sent_back_keeps_its_values(log):
    cache_jobs.read_squares(log)
    assert ForkingPickler.loads(ForkingPickler.dumps(cache_jobs.square)).cache_info().currsize == 4


def _give(connection, log, what, how):
    value = {
        "named function": lambda: cache_jobs.square,
        "unnamed function": lambda: flatload.shared_cache(cache_jobs.uncached_square),
        "instance": lambda: cache_jobs.Scaled(log, 2),
        "CachedDataset": lambda: flatload.CachedDataset(cache_jobs.Squares(log)),
    }[what]()
    assert _use(value, log, 3) in (9, 6)
    cache_jobs.send(connection, value, how)
    connection.recv()
    assert _use(value, log, 4) in (16, 8)


def _take(connection, log, how):
    value = cache_jobs.receive(connection, how)
    assert [_use(value, log, 3), _use(value, log, 4)] in ([9, 16], [6, 8])
    connection.send("done")


def _use(value, log, number):
    return value(log, number) if callable(value) else value[number]


@pytest.mark.parametrize(
    ("what", "how"),
    [
        ("named function", "pickler"),
        ("instance", "parcel"),
        *(
            pytest.param(what, how, marks=pytest.mark.slow)
            for what in ("unnamed function", "CachedDataset")
            for how in ("pickler", "parcel")
        ),
    ],
)
def test_a_cache_can_be_sent_to_a_sibling(what, how, log):
    """Their parent has never imported the function, as with the ranks of one job."""
    script = "import sys, test_cache_processes as tests; tests.as_rank(*sys.argv[1:])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ends = multiprocessing.Pipe()
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", script, str(rank), str(end.fileno()), log, what, how],
            pass_fds=[end.fileno()],
            env=environment,
        )
        for rank, end in enumerate(ends)
    ]
    for end in ends:
        end.close()
    assert [rank.wait(60) for rank in ranks] == [0, 0]
    assert list(noted(log).values()) == [1, 1]


def as_rank(rank, fd, log, what, how):
    multiprocessing.current_process().authkey = b"one job"
    connection = multiprocessing.connection.Connection(int(fd))
    _give(connection, log, what, how) if rank == "0" else _take(connection, log, how)


@pytest.mark.parametrize("method", LOADER_METHODS)
@pytest.mark.parametrize("loader", ["torch", "flatload"])
def test_values_outlive_epochs_and_their_workers(loader, method, log):
    from torch.utils.data import ConcatDataset

    dataset = ConcatDataset([cache_jobs.Squares(log), cache_jobs.Scaled(log, 2), cache_jobs.Scaled(log, 3)])
    batches = loader_class(loader)(dataset, batch_size=4, **worker_options(method))
    expected = [(index % 8) ** 2 for index in range(32)] + [*range(0, 16, 2), *range(0, 24, 3)]
    for _ in range(2):
        assert [number for batch in batches for number in batch.tolist()] == expected
    assert list(noted(log).values()) == [1] * 24
    assert cache_jobs.square.cache_info()[:2] == (56, 8)
    assert cache_jobs.Scaled.__getitem__.cache_info()[:2] == (16, 16)


class DiesOnce(cache_jobs.Squares):
    def __getitem__(self, index):
        if index == 21 and not os.path.exists(self.log + ".died"):
            open(self.log + ".died", "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


@pytest.mark.parametrize("method", LOADER_METHODS)
def test_a_replacement_worker_finds_the_cache_warm(method, log):
    loader = flatload.DataLoader(DiesOnce(log), batch_size=4, **worker_options(method))
    with pytest.warns(flatload.FlatloadWarning):
        numbers = [number for batch in loader for number in batch.tolist()]
    assert numbers == [(index % 8) ** 2 for index in range(32)]
    assert loader.stats().crashes == 1
    assert list(noted(log).values()) == [1] * 8
