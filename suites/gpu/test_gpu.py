"""What the tests only simulate. This process never starts CUDA: the jobs do."""

import functools
import os
import re
import statistics
import sys

import gpu_jobs as jobs
import pytest
import torch
from support.processes import MIB, in_fresh_process, output_of, python, torchrun


@functools.cache
def torchs_weights():
    return in_fresh_process(jobs.train_forked, "torch", None, {})["weights"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 4},
        {"num_workers": 2, "worker_method": "thread"},
        {"num_workers": 2, "seeding": "sample"},
    ],
    ids=str,
)
def test_batches_are_pinned_and_outlast_a_late_copy(options):
    assert in_fresh_process(jobs.pin, options) == {"batches": 64, "pinned": 64 * jobs.ON_GPU, "intact": 64}


@pytest.mark.parametrize("unread", [None, "on device", "pinned"])
def test_workers_that_are_forked_after_cuda_has_started_give_torchs_weights(unread):
    ours = in_fresh_process(jobs.train_forked, "flatload", unread, {})
    assert ours == {"weights": torchs_weights(), "replaced": 0, "died": 0, "shared": ["dataset.records"]}


def test_sample_seeding_leaves_the_devices_rng_alone():
    runs = [{"seeding": "sample", "num_workers": workers} for workers in (0, 2)]
    assert len({in_fresh_process(jobs.train_forked, "flatload", None, options)["weights"] for options in runs}) == 1


def test_a_worker_that_dies_then_is_replaced():
    ours = in_fresh_process(jobs.train_forked, "flatload", "kill", {})
    assert (ours["weights"], ours["died"]) == (torchs_weights(), 1)


def test_a_worker_that_outgrows_the_budget_then_is_replaced():
    ours = in_fresh_process(jobs.train_forked, "flatload", "leak", {"memory_budget": "256MiB"})
    assert (ours["weights"], ours["died"]) == (torchs_weights(), 0) and ours["replaced"]


def test_spawned_workers_read_and_send_tensors_on_the_device():
    theirs, ours = (in_fresh_process(jobs.read_spawned, kind) for kind in jobs.LOADERS)
    assert ours == theirs and [device for device, _ in ours] == [jobs.DEVICE] * 32


def test_such_a_worker_is_not_replaced():
    error = in_fresh_process(jobs.kill_spawned)
    assert "tensors on a device" in error if jobs.ON_GPU else error is None


def test_ranks_under_nccl_end_with_torchs_weights_although_workers_die():
    ranks = min(torch.cuda.device_count(), 2) if jobs.ON_GPU else 2  # NCCL refuses two ranks on one GPU.
    env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    theirs, _ = output_of(python(*torchrun(ranks), jobs.__file__, "false", env=env))
    ours, summary = output_of(python("-m", "flatload", "run", *torchrun(ranks), jobs.__file__, "true", env=env))
    theirs, ours = (sorted(re.findall(r"^weights .*", output, re.MULTILINE)) for output in (theirs, ours))
    assert ours == theirs and len(ours) == ranks
    assert f"{ranks} died or hung" in summary
    if ranks == 1:
        print("There is one GPU, so NCCL ran with one rank.")


def test_resnet_50_gets_the_same_batches_from_both_loaders():
    runs = [(kind, in_fresh_process(jobs.train_resnet, kind)) for kind in [*jobs.LOADERS] * (3 if jobs.ON_GPU else 1)]
    print("| Loader | Images a second: median (least to most) | Peak footprint |\n|---|---|---|")
    for kind in jobs.LOADERS:
        rates, footprints = zip(*((run["rate"], run["footprint"]) for whose, run in runs if whose == kind), strict=True)
        spread = f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"
        print(f"| {kind} | {spread} | {max(footprints) / MIB:.0f} MiB |")
    assert len({run["batches"] for _, run in runs}) == 1
