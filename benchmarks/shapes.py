"""One shuffled epoch over each way that a dataset may hold its data, beside torch's loader.

Memory is read from /proc/meminfo, which is cheap enough not to slow the epoch. It covers the whole machine.
"""

import collections
import copy
import dataclasses
import gc
import hashlib
import itertools
import os
import pathlib
import re
import threading
import time

import numpy as np
import torch
from harness import MIB, case, loader_class, main, medians, table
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


@shape
def collected():
    """The training loop makes a full collection."""
    return records()


@shape
def ten_million():
    return Rows(list(generate_records(10_000_000)), from_dict, most_batches=1)


def from_global(_, index):
    return from_dict(GLOBAL_ROWS, index)


@shape
def module_global():
    GLOBAL_ROWS.extend(generate_records(1_000_000))
    return Rows(None, from_global, len(GLOBAL_ROWS))


class Annotation:
    def __init__(self, path, label, box):
        self.path, self.label, self.box = path, label, box


def from_instance(rows, index):
    return len(rows[index].path) + rows[index].label + sum(rows[index].box)


@shape
def plain_class():
    return Rows([Annotation(**record) for record in generate_records(1_000_000)], from_instance)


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


@shape
def windows():
    steps = list(generate_records(700_000))
    return Rows(steps, lambda rows, index: sum(step["box"][0] for step in rows[index : index + 4]))


@shape
def sets():
    clicks = {f"user {number}": {300 + number * k % 99_991 for k in range(20)} for number in range(250_000)}
    return Rows(clicks, lambda rows, index: min(rows[f"user {index}"]))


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


@shape
def small_arrays():
    clips = [{"name": f"clip {number}", "features": np.full(64, number, np.float32)} for number in range(600_000)]
    return Rows(clips, lambda rows, index: len(rows[index]["name"]) + float(rows[index]["features"][7]))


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


@shape
def common_inner():
    videos = [{"captions": [f"caption {video} {k} " * 6 for k in range(30)]} for video in range(10_000)]
    frames = [{"frame": number, "video": videos[number // 40]} for number in range(400_000)]
    return Rows(frames, lambda rows, index: rows[index]["frame"] + len(rows[index]["video"]["captions"]))


@shape
def blobs():
    files = [{"label": number, "jpeg": bytes([number % 256]) * 9000} for number in range(60_000)]
    return Rows(files, lambda rows, index: rows[index]["label"] + rows[index]["jpeg"][-1])


@dataclasses.dataclass
class Frame:
    path: str
    previous: "Frame | None"


@shape
def linked():
    frames = []
    for number in range(200_000):
        frames.append(Frame(f"frames/{number:08d}.jpg", frames[-1] if number % 12 else None))
    return Rows(frames, lambda rows, index: len(rows[index].path))


@shape
def scan():
    speakers = [f"speaker {number:07d}" for number in range(300_000)]
    return Rows(speakers, lambda rows, index: sum(name.endswith(f"{index:03d}") for name in rows), 60)


@shape
def pyg_graphs():
    from torch_geometric.data import Data

    def graph(nodes):
        return Data(x=torch.ones(nodes, 4), edge_index=torch.zeros(2, nodes, dtype=torch.long), y=torch.tensor([nodes]))

    graphs = [graph(5 + number % 9) for number in range(150_000)]
    return Rows(graphs, lambda rows, index: int(rows[index].x.sum() + rows[index].edge_index.numel() + rows[index].y))


@shape
def monai_cache():
    from monai.data import CacheDataset
    from monai.transforms import Compose, EnsureTyped

    items = [{"image": np.full((1, 6, 6), number, np.float32), "label": number % 4} for number in range(60_000)]
    cached = CacheDataset(items, Compose([EnsureTyped("image")]), progress=False)
    return Rows(cached, lambda rows, index: float(rows[index]["image"].as_tensor().sum()))


@shape
def yolo_labels():
    """Labels as ultralytics caches them, and deep-copied for each sample as it does."""

    def label(number, boxes):
        arrays = {"cls": np.zeros((boxes, 1), np.float32), "bboxes": np.full((boxes, 4), number, np.float32)}
        rest = {"segments": [], "keypoints": None, "normalized": True, "bbox_format": "xywh"}
        return {"im_file": f"images/{number:012d}.jpg", "shape": (480 + number % 9, 640), **arrays, **rest}

    labels = [label(number, 1 + number % 14) for number in range(300_000)]
    return Rows(labels, lambda rows, index: float(copy.deepcopy(rows[index])["bboxes"].sum()))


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
    for step, batch in enumerate(itertools.islice(batches, dataset.most_batches)):
        first = first or time.monotonic() - started
        digest.update(batch.numpy().tobytes())
        if shape_name == "collected" and step == 100:
            gc.collect()
    seconds, peak = (time.monotonic() - started) / dataset.epochs, alone + max([machine_bytes(), *readings]) - before
    ended.set()
    return {"ratio": peak / alone, "mib": peak / MIB, "first": first, "seconds": seconds, "digest": digest.hexdigest()}


def row(name, workers, is_met, target, method="fork"):
    theirs, ours = medians(epoch, *((name, loader, workers, method) for loader in ("torch", "flatload")))
    same = ours["digest"] == theirs["digest"]
    cells = (f"{one['ratio']:.2f}x; {one['first']:.1f} s; {one['seconds']:.1f} s" for one in (theirs, ours))
    prompt = method != "fork" or ours["first"] < theirs["first"] + 1
    label = f"{name}, {workers} workers, {method}{'' if same else ', DIFFERENT BATCHES'}"
    return label, *cells, target, same and prompt and is_met(ours, theirs)


def within(ratio, slowdown=1.0, seconds=0.0):
    return lambda ours, theirs: ours["ratio"] <= ratio and ours["seconds"] <= theirs["seconds"] * slowdown + seconds


def beside_torch(share, slowdown):
    return lambda ours, theirs: ours["mib"] <= theirs["mib"] * share and ours["seconds"] <= theirs["seconds"] * slowdown


@table
def copied_on_read():
    """Records that are copied on read: peak over that without workers; first batch; epoch"""
    for name in ("records", "collected", "module_global", "plain_class"):
        yield row(name, 4, within(1.2), "1.2x, no slower")
    for name in ("split", "models", "paths", "windows", "sets"):
        yield row(name, 4, within(1.3, 1.2), "1.3x, 1.2x the time")
    for name in ("small_arrays", "small_tensors"):
        yield row(name, 8, within(1.3, 1.2), "1.3x, 1.2x the time")
    yield row("many_ints", 18, within(1.6, 1.2), "1.6x, 1.2x the time")


@table
def given_back():
    """Records that only giving pages back can serve: peak over that without workers; first batch; epoch"""
    for name in ("deques", "data_frame"):
        yield row(name, 8, within(2.0, seconds=600_000 * 60e-6), "2.0x, 60 µs a sample more")
        (more,) = medians(epoch, (name, "flatload", 16, "fork"))
        yield f"{name}, 16 workers, fork", "", f"{more['ratio']:.2f}x", "a tenth more than with 8", None


@table
def awkward():
    """Records that gain little from any means: peak over that without workers; first batch; epoch"""
    for name in ("written", "common_inner", "blobs", "linked", "scan"):
        yield row(name, 4, beside_torch(1.05, 1.25), "1.05x torch's, 1.25x the time")


@table
def sent():
    """Under forkserver: peak over that without workers; first batch; epoch"""
    for name in ("records", "plain_class"):
        yield row(name, 4, beside_torch(0.6, 1), "0.6x torch's, no slower", "forkserver")
    (ours,) = medians(epoch, ("small_tensors", "flatload", 4, "forkserver"))
    (forked,) = medians(epoch, ("small_tensors", "torch", 4, "fork"))
    cell = f"{ours['ratio']:.2f}x; {ours['first']:.1f} s; {ours['seconds']:.1f} s"
    yield (
        "small_tensors, 4 workers, forkserver",
        "",
        cell,
        "runs",
        ours["digest"] == forked["digest"],
    )


@table
def libraries():
    """Other libraries' datasets: peak over that without workers; first batch; epoch"""
    for name in ("pyg_graphs", "monai_cache", "yolo_labels"):
        yield row(name, 8, lambda ours, theirs: ours["ratio"] <= 2.1, "2.1x")


@table
def first_batch():
    """10M records, up to the first batch"""
    yield row("ten_million", 4, lambda ours, theirs: True, "within 1 s of torch's")


if __name__ == "__main__":
    main()
