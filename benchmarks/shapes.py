"""One shuffled epoch over each way that a dataset may hold its data, beside torch's loader.

Memory is read from /proc/meminfo, which is cheap enough not to slow the epoch. It covers the whole machine.
"""

import collections
import dataclasses
import hashlib
import itertools
import math
import os
import pathlib
import re
import threading
import time

import torch
from harness import case, loader_class, main, medians, table
from workloads import generate_records

from flatload.memory.usage import footprint, read_text

GLOBAL_ROWS = []
SHAPES = {}


class Rows:
    def __init__(self, rows, read, length=None, epochs=1, most_batches=None):
        """Several epochs run on persistent workers."""
        self.rows, self.read, self.length = rows, read, length or len(rows)
        self.epochs, self.most_batches = epochs, most_batches

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self.rows, index)


def shape(build):
    SHAPES[build.__name__] = build
    return build


def from_dict(rows, index):
    return len(rows[index]["path"]) + rows[index]["label"] + sum(rows[index]["box"])


@shape
def records():
    return Rows(list(generate_records(1_000_000)), from_dict)


class Annotation:
    def __init__(self, path, label, box):
        self.path, self.label, self.box = path, label, box


def from_instance(rows, index):
    return len(rows[index].path) + rows[index].label + sum(rows[index].box)


@shape
def split():
    GLOBAL_ROWS.extend(Annotation(**record) for record in generate_records(1_000_000))
    return Rows(GLOBAL_ROWS[:900_000], from_instance)


@shape
def models():
    import pydantic

    model = pydantic.create_model("Model", path=str, label=int, box=list[float])
    return Rows([model(**record) for record in generate_records(500_000)], from_instance)


@shape
def paths():
    files = [(pathlib.Path("/data", record["path"]), record["box"]) for record in generate_records(400_000)]
    return Rows(files, lambda rows, index: len(os.fspath(rows[index][0])) + sum(rows[index][1]), epochs=3)


def count_visit(rows, index):
    rows[index]["visits"] = rows[index].get("visits", 0) + 1
    return from_dict(rows, index)


@shape
def written():
    return Rows(list(generate_records(400_000)), count_visit, epochs=5)


@shape
def many_ints():
    return Rows(list(range(24_000_000)), lambda rows, index: rows[index], most_batches=6000)


@shape
def deques():
    episodes = [collections.deque(generate_records(1000)) for _ in range(600)]
    return Rows(episodes, lambda rows, index: from_dict(rows[index // 1000], index % 1000), 600_000)


def from_tensors(rows, index):
    return int(rows[index]["ids"].sum() + rows[index]["label"])


@shape
def small_tensors():
    texts = [{"ids": torch.arange(8 + number % 24), "label": torch.tensor(number % 3)} for number in range(300_000)]
    return Rows(texts, from_tensors)


@shape
def data_frame():
    import pandas as pd

    frame = pd.DataFrame(list(generate_records(600_000)), dtype=object)
    return Rows(frame, lambda rows, index: sum(rows.iloc[index]["box"]))


@dataclasses.dataclass
class Frame:
    path: str
    previous: "Frame | None"


def machine_bytes():
    sizes = re.findall(r"^(?:AnonPages|Shmem): +(\d+)", read_text("/proc/meminfo"), re.MULTILINE)
    return sum(map(int, sizes)) * 1024


@case
def epoch(shape_name, loader_name, workers, method):
    dataset = SHAPES[shape_name]()
    options = {"num_workers": workers, "multiprocessing_context": method, "persistent_workers": dataset.epochs > 1}
    loader = loader_class(loader_name)(dataset, min(512, len(dataset) // 20), shuffle=True, **options)
    alone, before, readings, ended = footprint().total, machine_bytes(), [], threading.Event()

    def watch():
        while not ended.wait(0.05):
            readings.append(machine_bytes())

    threading.Thread(target=watch, daemon=True).start()
    torch.manual_seed(0)
    digest, started, first = hashlib.sha256(), time.monotonic(), None
    batches = itertools.chain.from_iterable(itertools.repeat(loader, dataset.epochs))
    for batch in itertools.islice(batches, dataset.most_batches):
        first = first or time.monotonic() - started
        digest.update(batch.numpy().tobytes())
    seconds, peak = (time.monotonic() - started) / dataset.epochs, alone + max([machine_bytes(), *readings]) - before
    ended.set()
    return {"ratio": peak / alone, "first": first, "seconds": seconds, "digest": digest.hexdigest()}


def row(name, workers, most_memory, most_time, method="fork", repeats=3):
    """`most_memory` is over that without workers, and `most_time` over torch's."""
    theirs, ours = medians(
        epoch, *((name, loader, workers, method) for loader in ("torch", "flatload")), repeats=repeats
    )
    same, time_taken = ours["digest"] == theirs["digest"], ours.over(theirs, "seconds")
    cells = [f"{one['ratio']:.2f}x; {one['first']:.1f} s; {one['seconds']:.1f} s" for one in (theirs, ours)]
    label = f"{name}, {workers} workers, {method}{'' if same else ', DIFFERENT BATCHES'}"
    is_met = same and ours["ratio"] <= most_memory and time_taken <= (most_time or math.inf)
    target = f"{most_memory}x" + (f", {most_time}x the time" if most_time else "")
    return label, cells[0], f"{cells[1]}, {time_taken}", target, is_met


@table
def shapes():
    """Peak over that without workers; first batch; epoch"""
    yield row("records", 4, 1.2, 1)
    for name in ("split", "models", "paths"):
        yield row(name, 4, 1.3, 1.2)
    yield row("written", 4, 2.9, 1.2)
    yield row("small_tensors", 8, 1.3, 1.2)
    yield row("many_ints", 18, 1.6, 1.2, repeats=1)
    for name in ("deques", "data_frame"):
        yield row(name, 8, 2, None, repeats=1)
    yield row("records", 4, 2.7, 1, "forkserver", repeats=1)


if __name__ == "__main__":
    main()
