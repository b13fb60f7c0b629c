"""Usage: FOLDER [forever]. Each rank records who built its dataset, and the samples of each epoch."""

import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import flatload


class Numbers:
    def __init__(self):
        self.builder, self.items = os.getpid(), [{"number": number} for number in range(1000)]
        (folder / f"built-{os.getpid()}").touch()

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]["number"]


folder = Path(sys.argv[1])
dataset = flatload.once_per_node(Numbers)
dist.init_process_group("gloo")
sampler = flatload.ShuffleSampler(dataset)
loader = flatload.DataLoader(dataset, 50, sampler=sampler, num_workers=2, persistent_workers=True)
epochs = [[number for batch in loader for number in batch.tolist()] for _ in range(2)]
record = {"pid": os.getpid(), "builder": dataset.builder, "epochs": epochs}
(folder / f"rank-{dist.get_rank()}.json").write_text(json.dumps(record))
dist.barrier()
while "forever" in sys.argv:
    (folder / "running").touch()
    list(loader)
    dist.barrier()
dist.destroy_process_group()
