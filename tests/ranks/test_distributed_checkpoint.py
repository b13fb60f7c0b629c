"""torch.distributed.checkpoint saves and loads each rank's own loader."""

import itertools
import multiprocessing
import os
import warnings

import pytest
import torch
from support.datasets import OwnGenerators, StatefulStream
from support.oracle import assert_same, seed_all

import flatload


def save_and_load(folder, rank):
    import torch.distributed.checkpoint as dcp

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("error", flatload.FlatloadWarning)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    seed_all(rank)
    first, second = (flatload.DataLoader(OwnGenerators(40 + rank), 2, True, num_workers=1) for _ in range(2))
    list(itertools.islice(batches := iter(first), 5 + rank))
    dcp.save({"loader": first}, checkpoint_id=folder / "saved")
    dcp.load({"loader": second}, checkpoint_id=folder / "saved")
    assert_same(list(second), list(batches))
    torch.distributed.destroy_process_group()


def launch(function, folder, count):
    context = multiprocessing.get_context("forkserver")
    ranks = [context.Process(target=function, args=(folder, rank)) for rank in range(count)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * count


@pytest.mark.slow
def test_each_rank_gets_its_own_state_back(tmp_path):
    launch(save_and_load, tmp_path, 2)


def save_on_two_and_load_on_three(folder, rank):
    import torch.distributed.checkpoint as dcp

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("error", flatload.FlatloadWarning)
    seen = []
    for ranks in (2, 3)[rank // 2 :]:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store{ranks}", rank=rank, world_size=ranks)
        loader = flatload.DataLoader(range(42), 2, sampler=flatload.ShuffleSampler(42), seeding="sample")
        if ranks == 2:
            seen += itertools.islice(loader, 3)
            dcp.save({"loader": loader}, checkpoint_id=folder / "saved")
        else:
            planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
            dcp.load({"loader": loader}, checkpoint_id=folder / "saved", planner=planner)
            torch.save(torch.cat([*seen, *loader]), folder / f"{rank}.pt")
        torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_under_sample_seeding_it_loads_on_more_ranks(tmp_path):
    launch(save_on_two_and_load_on_three, tmp_path, 3)
    assert sorted(torch.cat(list(map(torch.load, tmp_path.glob("*.pt")))).tolist()) == list(range(42))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [OwnGenerators, StatefulStream])
def test_a_state_that_was_just_loaded_is_saved_unchanged(dataset, workers):
    first, second = (flatload.DataLoader(dataset(20), 2, num_workers=workers) for _ in range(2))
    list(itertools.islice(first, 5))
    second.load_state_dict(state := first.state_dict())
    assert_same(second.state_dict(), state)
    batches = iter(second)
    assert_same(second.state_dict(), state)
    next(batches)
    assert second.state_dict()["delivered"] == 6
