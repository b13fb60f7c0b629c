"""A rank's place and its cores, from the variables that each launcher sets. suites/platforms runs the launchers."""

import os
import pickle
import sys

import pytest
from support.processes import MIB
from torch.utils.data import BatchSampler

import flatload
from flatload.distributed import cores, job, ranks
from flatload.loader.budget import worker_count

STEP = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 7, "SLURM_NODEID": 1}
STEP |= {"SLURM_STEP_TASKS_PER_NODE": "3,2(x2)"}
MPI = {"OMPI_COMM_WORLD_RANK": 3, "OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_LOCAL_SIZE": 4}
TORCHRUN = {"RANK": 1, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}
ONE_TASK = {**STEP, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 3, "SLURM_STEP_TASKS_PER_NODE": "1(x3)"}


@pytest.fixture
def launched(monkeypatch):
    return lambda variables: monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})


@pytest.mark.parametrize(
    ("variables", "place", "local"),
    [
        ({}, (0, 1), 1),
        (TORCHRUN, (1, 16), 8),
        (STEP, (5, 7), 2),
        (ONE_TASK, (0, 3), 1),
        (ONE_TASK | TORCHRUN, (1, 16), 8),
        (ONE_TASK | MPI, (3, 8), 4),
        ({"PMI_RANK": 1, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 2}, (1, 4), 2),
        ({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 4, "SLURM_NTASKS_PER_NODE": 4}, (0, 1), 1),
    ],
    ids=["none", "torchrun", "srun", "srun, one a node", "srun torchrun", "mpirun", "MPICH", "sbatch"],
)
def test_the_rank_and_its_neighbours(launched, variables, place, local):
    sampler = flatload.ShuffleSampler(1000)
    launched(variables)
    assert ranks.local_ranks() == local
    expected = list(flatload.ShuffleSampler(1000, rank=place[0], num_replicas=place[1]))
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == expected and len(sampler) == len(expected)
    assert len(flatload.ShuffleSampler(1000, num_replicas=1)) == 1000


@pytest.mark.parametrize(("has_terminal", "place"), [(True, (0, 1)), (False, (5, 7))])
def test_an_interactive_shell_is_one_rank_but_a_step_that_it_starts_is_not(launched, monkeypatch, has_terminal, place):
    launched(STEP | {"SLURM_PTY_PORT": 1})
    monkeypatch.setattr(ranks, "_is_under_a_terminal", lambda: has_terminal)
    assert ranks.place() == place


def test_a_sampler_that_accelerate_shards_says_when_that_changes_what_it_gives(launched):
    shard = pytest.importorskip("accelerate.data_loader").BatchSamplerShard
    launched({"RANK": 1, "WORLD_SIZE": 2})
    sampler, resumed = flatload.ShuffleSampler(40), flatload.ShuffleSampler(40)
    assert len(sampler) == 20
    with pytest.warns(flatload.FlatloadWarning, match="num_replicas=1"):
        assert len(list(shard(BatchSampler(sampler, 2, False), 2, 1))) == 10
    resumed.load_state_dict(sampler.state_dict())
    assert resumed.epoch == 1
    with pytest.warns(flatload.FlatloadWarning, match="every index to each rank"):
        assert len(list(sampler)) == 40


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 16),
        (TORCHRUN, 2),
        (STEP, 8),
        (STEP | {"SLURM_CPU_BIND_TYPE": "none"}, 8),
        (STEP | {"SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": "0x0000FFFF,0xFFFF0000"}, 16),
        (STEP | {"SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPU_BIND_LIST": "0x0000FFFF,0x0000FFFF"}, 8),
        (STEP | {"SLURM_CPUS_PER_TASK": 6}, 6),
        (ONE_TASK | TORCHRUN | {"SLURM_CPU_BIND_TYPE": "mask_cpu:", "SLURM_CPUS_PER_TASK": 16}, 2),
    ],
)
def test_a_ranks_share_of_the_sixteen_cores_that_it_may_use(launched, monkeypatch, variables, expected):
    launched(variables)
    monkeypatch.setattr(cores, "affinity", lambda: set(range(16)))
    monkeypatch.setattr(cores, "core_quota", lambda: 99)
    assert cores.rank_cores() == expected


def test_auto_leaves_each_spawned_worker_room_for_an_interpreter(monkeypatch):
    monkeypatch.setattr(worker_count, "rank_cores", lambda: 17)
    monkeypatch.setattr(worker_count, "anonymous_bytes", lambda pid: 400 * MIB)
    options = {"num_workers": "auto", "memory_budget": "2GiB"}
    loaders = [flatload.DataLoader(range(1), multiprocessing_context=how, **options) for how in ("fork", "spawn")]
    assert [loader.num_workers for loader in loaders] == [8, 3]


@pytest.mark.parametrize("named", [{}, {"FLATLOAD_JOB": "7."}])
def test_each_step_of_a_slurm_job_is_a_job_of_its_own(launched, named):
    keys = []
    for changes in ({}, {"SLURM_PROCID": 4}, {"SLURM_STEP_ID": 1}, {"SLURM_JOB_ID": 8}, {"SLURM_RESTART_COUNT": 1}):
        launched(STEP | named | changes)
        keys.append(job.current().key)
    assert keys[0] == keys[1] and len(set(keys)) == 4


def test_tasks_with_other_arguments_than_their_rank_are_other_jobs(launched, monkeypatch):
    launched(STEP)
    keys = []
    for words in ("--rank 0 --local-rank=0 --fold 1", "--rank 1 --local-rank=1 --fold 1", "--rank 1 --fold 2"):
        monkeypatch.setattr(sys, "argv", ["train.py", *words.split()])
        keys.append(job.current().key)
    assert keys[0] == keys[1] != keys[2]
