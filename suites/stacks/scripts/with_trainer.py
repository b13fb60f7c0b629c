"""Usage: map|stream. 200,000 tokenized examples, in a list or streamed by `datasets` from 8 Parquet files."""

import sys

import common
import datasets
import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

COUNT, BATCH_SIZE = 200_000, 256


def examples():
    tokens = np.random.default_rng(0).integers(300, 5000, (COUNT, 64))
    return [{"input_ids": row.tolist(), "labels": int(row[0] % 2)} for row in tokens]


def make(folder):
    whole = datasets.Dataset.from_list(examples())
    for shard in range(8):
        whole.shard(8, shard).to_parquet(folder / f"{shard}.parquet")


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(5000, 2)

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.embedding(input_ids), labels)}


def collate(samples):
    batch = {name: torch.tensor([sample[name] for sample in samples]) for name in ("input_ids", "labels")}
    batch["input_ids"] *= torch.rand(batch["input_ids"].shape) > 0.15
    return batch


if sys.argv[1] == "map":
    dataset = examples()
else:
    files = sorted(map(str, common.generated("parquet", make).glob("*.parquet")))
    dataset = datasets.IterableDataset.from_parquet(files).shuffle(0, buffer_size=10_000)
common.seed()
options = {"use_cpu": True, "save_strategy": "no", "report_to": [], "dataloader_num_workers": common.WORKERS}
arguments = TrainingArguments("out", per_device_train_batch_size=BATCH_SIZE, max_steps=COUNT // BATCH_SIZE, **options)
trainer = Trainer(Classifier(), arguments, collate, dataset)
common.report(trainer.model, common.timed(trainer.train))
