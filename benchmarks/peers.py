"""Other loaders. Grain and SPDL each run with processes and with threads, since either may suit a workload better."""

import os
import tempfile
import time

import numpy as np
import torch
from harness import MIB, case, loader_class, main, medians, run, table
from workloads import Constant, Records, augmented_folder, write_jpegs


def as_numpy(sample):
    return tuple(map(np.asarray, sample)) if isinstance(sample[0], torch.Tensor) else sample


def one_thread_each():
    """torch's loader does this for its workers. Without it their thread pools fight over the cores."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def grain_loader(dataset, size, workers, *, threads):
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    one_thread_each()
    batches = grain.MapDataset.source(dataset).shuffle(0).map(as_numpy).batch(size)
    if threads:
        return batches.to_iter_dataset(grain.ReadOptions(workers, 2 * workers))
    return batches.to_iter_dataset(grain.ReadOptions(0, 0)).mp_prefetch(grain.MultiprocessingOptions(workers, 2))


def spdl_loader(dataset, size, workers, *, threads):
    from spdl import dataloader

    one_thread_each()
    if not threads:
        return dataloader.get_pytorch_dataloader(
            dataset, size, True, num_workers=workers, multiprocessing_context="fork"
        )

    def fetch(indices):
        return torch.utils.data.default_collate([dataset[index] for index in indices])

    indices = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(dataset), size, drop_last=False)
    return dataloader.DataLoader(indices, preprocessor=fetch, num_threads=workers)


def torchdata_loader(dataset, size, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, size, shuffle=True, num_workers=workers, snapshot_every_n_steps=64)


LOADERS = {
    "flatload": lambda dataset, size, workers: loader_class("flatload")(dataset, size, True, num_workers=workers),
    "torch": lambda dataset, size, workers: loader_class("torch")(dataset, size, True, num_workers=workers),
    "torchdata": torchdata_loader,
    "Grain, processes": lambda *setup: grain_loader(*setup, threads=False),
    "Grain, threads": lambda *setup: grain_loader(*setup, threads=True),
    "SPDL, processes": lambda *setup: spdl_loader(*setup, threads=False),
    "SPDL, threads": lambda *setup: spdl_loader(*setup, threads=True),
}
WORKLOADS = {
    "records": lambda root: (Records(500_000), 256, 4),
    "large": lambda root: (Constant(64 * 300), 64, 2),
    "jpegs": lambda root: (augmented_folder(root), 64, 2),
}


@case
def epoch(name, workload, root):
    dataset, size, workers = WORKLOADS[workload](root)
    loader, first = LOADERS[name](dataset, size, workers), None
    started = time.monotonic()
    for _ in loader:
        first = first or time.monotonic() - started
    return {"started": started, "first": first, "rate": len(dataset) / (time.monotonic() - started)}


def compare(workload, root=None, *, memory=False):
    results = medians(epoch, *((name, workload, root) for name in LOADERS))
    shown = [f"{result['rate']:,.0f}/s, first batch {result['first']:.2f} s" for result in results]
    if memory:
        sizes = (run(epoch, name, workload, root, watch=0.3).peak() / MIB for name in LOADERS)
        shown = [f"{text}, {size:,.0f} MiB" for text, size in zip(shown, sizes, strict=True)]
    yield "flatload", "", shown[0], "", None
    for name, result, text in list(zip(LOADERS, results, shown, strict=True))[1:]:
        ratio = results[0]["rate"] / result["rate"]
        yield name, text, f"{ratio:.2f}x the speed{'' if ratio >= 1 else ': the peer wins'}", "", None


@table
def records():
    """500,000 dict records, batch 256, 4 workers: samples/s over an epoch, and peak footprint"""
    yield from compare("records", memory=True)


@table
def large():
    """Nearly free 3x224x224 float32 samples, 300 batches of 64, 2 workers: samples/s over an epoch"""
    yield from compare("large")


@table
def jpegs():
    """ImageFolder of 3,200 JPEGs with augmentations, batch 64, 2 workers: samples/s over an epoch"""
    with tempfile.TemporaryDirectory() as root:
        write_jpegs(root, 3200)
        yield from compare("jpegs", root)


if __name__ == "__main__":
    main()
