"""The demo's training job. It runs in a process of its own, and prints its results as JSON."""

import hashlib
import json
import random
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

import flatload


class BoxDataset(Dataset[Any]):
    """Annotations held the usual way, as a list of dicts. The label says which quadrant the box is in."""

    def __init__(self, count: int) -> None:
        draw = random.Random(0).random
        self.records: list[dict[str, Any]] = []
        for number in range(count):
            box = [draw(), draw(), draw(), draw()]
            label = 2 * (box[0] > 0.5) + (box[1] > 0.5)
            self.records.append({"path": f"images/train/{number:09d}.jpg", "label": label, "box": box})

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        record = self.records[index]
        jitter = random.uniform(-0.01, 0.01)
        return np.array([side + jitter for side in record["box"]], np.float32), record["label"]


def train(loader_name: str, records: int, workers: int) -> dict[str, Any]:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dataset = BoxDataset(records)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader_class = flatload.DataLoader if loader_name == "flatload" else torch.utils.data.DataLoader

    losses = []
    started = time.monotonic()
    for boxes, labels in loader_class(dataset, 256, shuffle=True, num_workers=workers, multiprocessing_context="fork"):
        loss = nn.functional.cross_entropy(model(boxes), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    digest = hashlib.sha256(np.array(losses).tobytes()).hexdigest()
    return {"started": started, "ended": time.monotonic(), "steps": len(losses), "loss": losses[-1], "digest": digest}


if __name__ == "__main__":
    print(json.dumps(train(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
