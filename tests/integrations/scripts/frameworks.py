"""Usage: FRAMEWORK. Trains as that framework's users do, knowing nothing of flatload, and prints the losses."""

import gc
import json
import os
import random
import sys
import traceback

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self):
        self.records = [{"x": [i / 5000, i % 7 / 7], "y": [i % 3 / 3]} for i in range(5000)]

    def __len__(self):
        return 96

    def __getitem__(self, index):
        if index == 1:
            packages = {frame.f_globals["__name__"].split(".")[0] for frame, _ in traceback.walk_stack(None)}
            os.write(2, b"[read by flatload]" if "flatload" in packages else b"[read by torch]")
        record = self.records[index * 50]
        return torch.tensor(record["x"]) + torch.randn(2) * random.random(), torch.tensor(record["y"])


def network():
    return nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 1))


def lightning():
    import lightning

    losses = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            losses.append(nn.functional.mse_loss(self.network(batch[0]), batch[1]))
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    lightning.seed_everything(0, workers=True)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, logger=False, enable_checkpointing=False)
    trainer.fit(Model(), DataLoader(Noisy(), 16, shuffle=True, num_workers=2))
    return [loss.item() for loss in losses]


def accelerate():
    from accelerate import Accelerator

    accelerator, model, losses = Accelerator(cpu=True), network(), []
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.05), DataLoader(Noisy(), 16, shuffle=True, num_workers=2)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(2):
        for x, y in loader:
            loss = nn.functional.mse_loss(model(x), y)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    accelerator.end_training()
    return losses if accelerator.is_main_process else None


def collate(samples):
    return dict(zip(("x", "labels"), torch.utils.data.default_collate(samples), strict=True))


def transformers():
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, x, labels):
            return {"loss": nn.functional.mse_loss(self.network(x), labels)}

    options = {"use_cpu": True, "logging_steps": 1, "save_strategy": "no", "report_to": [], "dataloader_num_workers": 2}
    arguments = TrainingArguments("out", per_device_train_batch_size=16, num_train_epochs=2, **options)
    trainer = Trainer(Model(), arguments, collate, Noisy())
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def fastai():
    import numpy as np
    from fastai.vision import all as fast

    pictures = [np.random.default_rng(i).integers(256, size=(80, 80, 3), dtype=np.uint8) for i in range(96)]
    numbers = Noisy()
    block = fast.DataBlock(
        (fast.ImageBlock, fast.CategoryBlock),
        get_x=lambda i: (numbers[i], pictures[i])[1],
        get_y=lambda i: "ab"[i % 2],
        splitter=fast.IndexSplitter(range(80, 96)),
        item_tfms=fast.RandomCrop(64),
    )
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    learner = fast.Learner(block.dataloaders(range(96), bs=16, num_workers=2, device="cpu"), model)
    learner.fit(2)
    predictions = [*learner.get_preds()[0].flatten().tolist(), *learner.predict(pictures[0])[2].tolist()]
    return [float(loss) for loss in learner.recorder.losses] + predictions


if __name__ == "__main__":
    gc.set_threshold(200_000)  # Collections are a fifth of the time that a framework takes to import.
    random.seed(0)
    torch.manual_seed(0)
    if losses := globals()[sys.argv[1]]():
        print("\nlosses", json.dumps(losses))
    gc.freeze()  # Collecting at exit takes a second.
