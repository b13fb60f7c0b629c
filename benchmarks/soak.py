"""Ten minutes of short epochs, with and without persistent workers."""

import os
import statistics
import time

import psutil
import torch
from harness import MIB, case, main, own_footprint, run, table
from workloads import Records

import flatload
from flatload.memory.usage import anonymous_bytes, process_tree


class Pictures(Records):
    def __getitem__(self, index):
        return *super().__getitem__(index), torch.zeros(3, 64, 64)


@case
def short_epochs(seconds):
    dataset, job = Pictures(20_000), psutil.Process()
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=1024)
    loaders = [
        flatload.DataLoader(dataset, 32, sampler=sampler, num_workers=2, persistent_workers=p) for p in (True, False)
    ]
    readings, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline:
        for loader in loaders:
            for _ in loader:
                pass
        descriptors = sum(process.num_fds() for process in (job, *job.children(recursive=True)))
        allocated = sum(map(anonymous_bytes, process_tree(os.getpid())))
        readings.append((own_footprint() / MIB, descriptors, allocated / MIB))
    tenth = len(readings) // 10
    early, late = (
        [*map(statistics.median, zip(*part, strict=True))] for part in (readings[tenth : 2 * tenth], readings[-tenth:])
    )
    return {"epochs": 2 * len(readings), "early": early, "late": late}


@table
def soak():
    """A persistent loader and an ordinary one, in turn: the second minute beside the tenth"""
    result = run(short_epochs, 600)
    (early_size, early_files, early_heaps), (late_size, late_files, late_heaps) = result["early"], result["late"]
    yield "epochs", "", f"{result['epochs']:,}", "", None
    yield "footprint", "", f"{early_size:.1f} MiB, then {late_size:.1f}", "within 1%", late_size <= 1.01 * early_size
    yield "of which allocated, and not copied", "", f"{late_heaps - early_heaps:+.1f} MiB", "", None
    yield "descriptors", "", f"{early_files:.0f}, then {late_files:.0f}", "level", late_files <= early_files


if __name__ == "__main__":
    main()
