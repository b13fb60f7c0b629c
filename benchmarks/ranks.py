"""Several ranks on one machine, over gloo and loopback."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from harness import MIB, case, loader_class, main, run, table
from workloads import Records, write_jpegs

import flatload
from flatload.memory.usage import footprint


def launch(function, ranks, *arguments):
    """Returns what rank 0 does."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_rank, (ranks, Path(folder), function, arguments), ranks)
        return json.loads((Path(folder) / "0.json").read_text()) | {"builds": len(list(Path(folder).glob("built-*")))}


def as_rank(rank, ranks, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=ranks, rank=rank)
    (folder / f"{rank}.json").write_text(json.dumps(function(folder, *arguments)))
    dist.destroy_process_group()


def loader_over(name, folder, make, batch_size, workers):
    def build():
        (folder / f"built-{os.getpid()}").touch()
        return make()

    dataset = build() if name == "torch" else flatload.once_per_node(build)
    sampler = torch.utils.data.DistributedSampler(dataset)
    return loader_class(name)(dataset, batch_size, sampler=sampler, num_workers=workers, multiprocessing_context="fork")


def job_footprint():
    """With every rank at rest."""
    dist.barrier()
    size = footprint(os.getppid()).total if dist.get_rank() == 0 else 0
    dist.barrier()
    return size / MIB


def read_records(folder, name, count):
    loader = loader_over(name, folder, lambda: Records(count), 256, 2)
    return {"footprint": max(job_footprint() for step, _ in enumerate(loader) if step == len(loader) - 6)}


@case
def four_ranks(name, count):
    return launch(read_records, 4, name, count)


@table
def records():
    """4 ranks x 2 workers, 1M records: footprint late in the epoch, beyond the same job's with 8,192 records"""
    runs = [[run(four_ranks, name, count) for count in (8192, 1_000_000)] for name in ("torch", "flatload")]
    theirs, ours = (full["footprint"] - empty["footprint"] for empty, full in runs)
    yield (
        "added footprint",
        f"{theirs:,.0f} MiB",
        f"{ours:,.0f} MiB, {ours / theirs:.3f}x",
        "at most 0.1x",
        ours <= theirs / 10,
    )
    yield "calls of build()", str(runs[0][1]["builds"]), str(runs[1][1]["builds"]), "1", runs[1][1]["builds"] == 1


def train(folder, name, root):
    from torch import nn
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    loader = loader_over(name, folder, lambda: datasets.ImageFolder(root, transforms.Compose(steps)), 32, 2)
    layers = nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.Dropout(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 10)
    model, sizes = nn.parallel.DistributedDataParallel(nn.Sequential(*layers)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(20):
        loader.sampler.set_epoch(epoch)
        for step, (pictures, labels) in enumerate(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pictures), labels).backward()
            optimizer.step()
            if step == len(loader) - 2:
                sizes.append(job_footprint())
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    return {"sizes": sizes, "weights": hashlib.sha256(weights.numpy().tobytes()).hexdigest()}


@case
def two_ranks(name, root):
    return launch(train, 2, name, root)


@table
def image_folder():
    """20 epochs of an ImageFolder of 640 JPEGs under DDP, 2 ranks x 2 workers"""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(root, 640)
        theirs, ours = (run(two_ranks, name, root) for name in ("torch", "flatload"))
    (*their_sizes,), (early, late) = (
        (np.median(one["sizes"][1:4]), np.median(one["sizes"][-3:])) for one in (theirs, ours)
    )
    shown = "{:,.0f}, then {:,.0f} MiB".format
    yield "footprint, epochs 2-4 and 18-20", shown(*their_sizes), shown(early, late), "within 2%", late <= 1.02 * early
    same = theirs["weights"] == ours["weights"]
    yield "weights", "", "identical" if same else "different", "identical", same


if __name__ == "__main__":
    main()
