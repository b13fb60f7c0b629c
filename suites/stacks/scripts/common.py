"""What the scripts share: generated data, and the report at the end. None of them knows of flatload."""

import fcntl
import hashlib
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

WORKERS = 4
_DISTINCT_IMAGES = 200


def generated(name, make):
    """Returns a folder that `make` has filled, in this run or an earlier one."""
    folder = Path(os.environ["STACKS_DATA"], name)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            make(folder)
            (folder / "done").touch()
    return folder


def write_images(paths, size=48):
    generator = np.random.default_rng(0)
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if number < _DISTINCT_IMAGES:
            Image.fromarray(generator.integers(256, size=(size, size, 3), dtype=np.uint8)).save(path)
        else:
            path.hardlink_to(paths[number % _DISTINCT_IMAGES])


def image_folder(count):
    paths = [Path(f"class{number % 10}", f"{number:07d}.jpg") for number in range(count)]
    return generated(f"images-{count}", lambda folder: write_images([folder / path for path in paths]))


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)


class Records(torch.utils.data.Dataset):
    """A list of dicts, as `json.load` gives, with a random augmentation."""

    def __init__(self, count):
        self.records = [
            {"id": f"sample-{i:08d}", "features": [i % 97 / 97, i % 13 / 13, i / count, i % 5 / 5], "label": i % 10}
            for i in range(count)
        ]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return torch.tensor(record["features"]) + random.random() / 10, record["label"]


def small_convnet(outputs=10):
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, outputs)
    )


def start_clock():
    """Says that the script is ready, waits for whoever measures it, and returns the time."""
    if gate := os.environ.get("STACKS_GATE"):
        Path(gate).touch()
        while not os.path.getsize(gate):
            time.sleep(0.01)
    return time.monotonic()


def train(model, loader, loss_of=None):
    """Trains for an epoch, and returns the seconds that it took."""
    optimizer, started = torch.optim.SGD(model.parameters(), 0.01), start_clock()
    for batch in loader:
        optimizer.zero_grad()
        (loss_of(batch) if loss_of else nn.functional.cross_entropy(model(batch[0]), batch[1])).backward()
        optimizer.step()
    return time.monotonic() - started


def start_ray():
    import ray

    # Without this file in its home, Ray's head asks the clouds' metadata servers where it runs.
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ["HOME"] = os.getcwd()
    ray.init("local", num_cpus=4, include_dashboard=False, object_store_memory=80 << 20)


def timed(function):
    started = start_clock()
    function()
    return time.monotonic() - started


def report(model, seconds):
    ended, parts = time.monotonic(), [part.detach() for part in model.parameters()]
    assert all(part.isfinite().all() for part in parts)
    weights = hashlib.sha1(b"".join(part.numpy().tobytes() for part in parts)).hexdigest()
    Path(os.environ["STACKS_RESULT"]).write_text(json.dumps({"weights": weights, "seconds": seconds, "ended": ended}))
