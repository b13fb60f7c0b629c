"""Ranks started by `start_processes`. test_launchers.py has the other launchers."""

import json
import os
import signal
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from support.datasets import Holder, as_list, read_record, records
from support.oracle import assert_same
from support.processes import MIB, eventually

import flatload
from flatload.distributed import rendezvous
from flatload.memory.usage import shared_segments


def launch(rank_function, folder, ranks=3, method="fork", join=True):
    """Each rank calls `rank_function(rank, folder)`, and leaves what that returns in the folder."""
    return torch.multiprocessing.start_processes(as_rank, (rank_function, folder), ranks, join, start_method=method)


def as_rank(rank, rank_function, folder):
    torch.set_num_threads(1)
    result = rank_function(rank, folder)
    (folder / f"rank-{rank}.part").write_text(json.dumps(result))
    (folder / f"rank-{rank}.part").rename(folder / f"rank-{rank}.json")


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]


def builds(folder):
    return len(list(folder.glob("built-*")))


def counted(folder, make):
    def build():
        (folder / f"built-{os.getpid()}-{time.monotonic_ns()}").touch()
        return make()

    return build


def memory_behind(address):
    """The inode of the shared memory that an address is in, or 0."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, stop = (int(end, 16) for end in line.split()[0].split("-"))
        if start <= address < stop:
            return int(line.split()[4]) if "memfd:flatload" in line else 0
    raise AssertionError("not mapped")


def everything():
    table = torch.arange(30_000.0).view(-1, 3)
    frame = pd.DataFrame(
        {
            "x": np.arange(5000.0),
            "name": pd.array([f"n{i}" for i in range(5000)], "string[pyarrow]"),
            "box": [[1]] * 5000,
        }
    )
    return Holder(
        5000,
        read_record,
        records=records(5000),
        array=np.arange(50_000),
        table=table,
        column=table[:, 1],
        frame=frame,
        small=torch.ones(2),
    )


def read_everything(rank, folder):
    time.sleep(rank / 4)
    dataset, expected = flatload.once_per_node(counted(folder, everything)), everything()
    for name in ("array", "table", "column", "small"):
        assert_same(getattr(dataset, name), getattr(expected, name))
    assert isinstance(dataset.records, flatload.SharedList) and dataset.records == expected.records
    assert dataset.frame.to_dict("list") == expected.frame.to_dict("list")
    dataset.table[0, 1] = dataset.array[0] = rank + 100
    assert dataset.column[0] == rank + 100
    addresses = dataset.array.ctypes.data, dataset.table.data_ptr(), dataset.frame["x"].to_numpy().ctypes.data
    names = pyarrow.chunked_array(dataset.frame["name"]).chunk(0).buffers()[2]
    return list(map(memory_behind, [*addresses, names.address]))


def test_one_rank_builds_and_all_read_one_copy(tmp_path, start_method):
    launch(read_everything, tmp_path, method=start_method)
    first, *others = results(tmp_path)
    assert builds(tmp_path) == 1 and all(first) and others == [first] * 2


@pytest.mark.slow
def test_a_slow_build_is_waited_for(tmp_path):
    launch(lambda rank, folder: flatload.once_per_node(counted(folder, lambda: time.sleep(2) or os.getpid())), tmp_path)
    assert builds(tmp_path) == 1 and len(set(results(tmp_path))) == 1


def test_calls_pair_by_line_and_count_or_by_name(tmp_path):
    def rank_function(rank, folder):
        in_a_loop = [flatload.once_per_node(counted(folder, lambda fold=fold: fold)) for fold in range(3)]
        named = {name: flatload.once_per_node(counted(folder, name.upper), name=name) for name in ["ab", "ba"][rank]}
        return in_a_loop, sorted(named.items())

    launch(rank_function, tmp_path, 2)
    assert builds(tmp_path) == 5 and results(tmp_path) == [[[0, 1, 2], [["a", "A"], ["b", "B"]]]] * 2


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_call_inside_a_build_is_the_builders_own(tmp_path, in_thread):
    def rank_function(rank, folder):
        helper = lambda build: flatload.once_per_node(build)  # noqa: E731
        nested = (lambda build: ThreadPoolExecutor().submit(helper, build).result()) if in_thread else helper
        return helper(lambda: [nested(lambda: "inner"), "outer"]), helper(lambda: "next")

    launch(rank_function, tmp_path, 2)
    assert results(tmp_path) == [[["inner", "outer"], "next"]] * 2


def test_a_call_inside_a_build_leaves_its_name_to_later_calls(tmp_path):
    def rank_function(rank, folder):
        flatload.once_per_node(lambda: flatload.once_per_node(lambda: "inner", name="words"))
        return flatload.once_per_node(lambda: "later", name="words")

    launch(rank_function, tmp_path, 2)
    assert results(tmp_path) == ["later"] * 2


def test_a_builder_does_not_wait_out_its_time_for_ranks_that_have_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(rendezvous, "_LINGER_SECONDS", 3600)
    monkeypatch.setattr(rendezvous, "_STARTING_SECONDS", 0.1)
    job = launch(lambda rank, folder: rank or flatload.once_per_node(list), tmp_path, 2, join=False)
    has_ended = eventually(lambda: job.join(0), 30)
    for process in job.processes:
        process.kill()
    assert has_ended


def test_two_jobs_of_one_parent_never_meet(tmp_path, monkeypatch):
    def rank_function(rank, folder):
        result = flatload.once_per_node(counted(folder, lambda: folder.name))
        assert eventually(lambda: all(map(builds, tmp_path.iterdir())), 30)
        return result

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    folders = [tmp_path / "a", tmp_path / "b"]
    list(map(Path.mkdir, folders))
    for job in [launch(rank_function, folder, 2, join=False) for folder in folders]:
        while not job.join():
            pass
    assert [(builds(folder), results(folder)) for folder in folders] == [(1, ["a", "a"]), (1, ["b", "b"])]


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_builder_waits_for_a_rank_that_its_launcher_has_yet_to_start(tmp_path, monkeypatch, method):
    def start(process, original=BaseProcess.start):
        original(process)
        assert eventually(lambda: results(tmp_path), 60)
        time.sleep(0.5)

    monkeypatch.setattr(BaseProcess, "start", start)
    if method == "spawn":  # Only a forked rank can see how many there will be.
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    launch(builders_pid, tmp_path, 2, method)
    assert builds(tmp_path) == 1 and len(set(results(tmp_path))) == 1


def builders_pid(rank, folder):
    return flatload.once_per_node(counted(folder, os.getpid))


def told(folder, make):
    try:
        return flatload.once_per_node(counted(folder, make))
    except Exception as error:
        return f"{type(error).__name__}: {error}"


@pytest.mark.parametrize(
    ("make", "words"), [(lambda: {}["gone"], "KeyError: 'gone'"), (lambda: lambda: 0, "can't be pickled")]
)
def test_every_rank_gets_the_builds_error(tmp_path, make, words):
    launch(lambda rank, folder: time.sleep(rank // 2) or told(folder, lambda: time.sleep(0.3) or make()), tmp_path)
    assert builds(tmp_path) == 1 and [words in result for result in results(tmp_path)] == [True] * 3


def test_every_rank_hears_that_the_builder_died_though_its_children_live(tmp_path, monkeypatch):
    def receive(connection, original=rendezvous._receive):
        (tmp_path / f"waiting-{os.getpid()}").touch()
        return original(connection)

    def die():
        if os.fork() == 0:
            eventually(lambda: len(results(tmp_path)) == 2, 60)
            os._exit(0)
        assert eventually(lambda: len(list(tmp_path.glob("waiting-*"))) == 2, 30)
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(rendezvous, "_receive", receive)
    job = launch(lambda rank, folder: told(folder, die), tmp_path, join=False)
    assert eventually(lambda: len(results(tmp_path)) == 2, 30)
    for process in job.processes:
        process.join()
    assert builds(tmp_path) == 1 and all("died while building" in result for result in results(tmp_path))


def test_more_containers_than_one_message_has_descriptors(tmp_path):
    def make():
        return {name: flatload.SharedList([name * 140_000]) for name in map(chr, range(300))}

    launch(
        lambda rank, folder: flatload.once_per_node(counted(folder, make), name="many")[chr(299)][0][-1], tmp_path, 2
    )
    assert builds(tmp_path) == 1 and results(tmp_path) == [chr(299)] * 2


def test_the_memory_is_freed_once_every_rank_has_dropped_it(tmp_path, monkeypatch):
    def rank_function(rank, folder):
        held = lambda: sum(shared_segments([os.getpid()]).values())  # noqa: E731
        before, array = held(), flatload.once_per_node(lambda: np.ones(4 * MIB))
        assert held() - before >= array.nbytes
        del array
        return eventually(lambda: held() == before, 20)

    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    launch(rank_function, tmp_path, 2)
    assert results(tmp_path) == [True, True]


def test_a_process_that_stays_alone_under_lightning_frees_what_it_drops(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning_fabric", types.ModuleType("lightning_fabric"))
    before = set(shared_segments([os.getpid()]))
    result = flatload.once_per_node(lambda: (np.ones(MIB), records(5000)))
    assert set(shared_segments([os.getpid()])) - before
    del result
    assert eventually(lambda: set(shared_segments([os.getpid()])) <= before, 20)


def where_arrays_are(dataset, index):
    return memory_behind(dataset.array.ctypes.data), memory_behind(dataset.table.data_ptr()), int(dataset.array[0])


def through_spawned_workers(rank, folder):
    dataset = flatload.once_per_node(everything)
    dataset.read, dataset.length = where_arrays_are, 1
    loader = flatload.DataLoader(dataset, num_workers=1, collate_fn=as_list, multiprocessing_context="forkserver")
    seen = [dataset[0], *next(iter(loader))]
    dataset.array[0] = 7
    return seen + next(iter(loader))


@pytest.mark.slow
def test_workers_that_are_not_forked_map_the_same_copy_unless_the_rank_wrote_to_it(tmp_path):
    launch(through_spawned_workers, tmp_path, 1, "spawn")
    ((in_rank, in_worker, after_a_write),) = results(tmp_path)
    assert in_rank == in_worker and all(in_rank[:2]) and after_a_write[2] == 7


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_another_user_is_given_nothing(tmp_path):
    def rank_function(rank, folder):
        from flatload.distributed import job

        if rank == 0:
            flatload.once_per_node(lambda: np.ones(10_000), name="secret")
            (folder / "ready").touch()
            return eventually(lambda: results(folder), 30) and None
        assert eventually((folder / "ready").exists, 30)
        address, end = rendezvous.Rendezvous(job.current(), "secret 1")._ready_at, rendezvous._socket()
        os.seteuid(65534)
        end.connect(address)
        os.seteuid(0)
        return end.recv(1000).hex(), len(flatload.once_per_node(list, name="secret"))

    launch(rank_function, tmp_path, 2)
    assert results(tmp_path) == [None, ["", 10_000]]


def test_in_a_single_process_it_is_share_of_build():
    built = types.SimpleNamespace(records=records(100), unpicklable=lambda: 0)
    assert flatload.once_per_node(lambda: built) is built and isinstance(built.records, flatload.SharedList)
    assert flatload.once_per_node(lambda: records(100)) == built.records
    with pytest.raises(flatload.FlatloadError, match="lambda: MyDataset"):
        flatload.once_per_node(built)
