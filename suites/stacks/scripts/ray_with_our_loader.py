"""A script that imports flatload's loader and `once_per_node`, with no `install()`. Each rank writes what it saw."""

import json
import os
from pathlib import Path

import common
import ray
import ray.train.torch
import torch

import flatload

FOLDER = Path.cwd()


class Rows:
    def __init__(self):
        self.rows, self.builder = [{"number": number} for number in range(10_000)], os.getpid()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"number": self.rows[index]["number"]}


def train():
    dataset = flatload.once_per_node(Rows)
    loader = flatload.DataLoader(dataset, 100, shuffle=True, num_workers=2, cast={"number": torch.int32})
    loader = ray.train.torch.prepare_data_loader(loader)
    batches = iter(loader)
    seen = [next(batches)["number"] for _ in range(10)]
    flatload.load_state_dict(loader, flatload.state_dict(loader))
    seen += [batch["number"] for batch in loader]
    facts = {
        "builder": dataset.builder,
        "is its class": type(dataset) is Rows,
        "dtype": str(seen[0].dtype),
        "numbers": torch.cat(seen).tolist(),
    }
    (FOLDER / f"{ray.train.get_context().get_world_rank()}.json").write_text(json.dumps(facts))


common.start_ray()
where = ray.train.RunConfig(storage_path=str(FOLDER))
ray.train.torch.TorchTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=where).fit()
