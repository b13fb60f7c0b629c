"""Usage: FRAMEWORK [CASE...]. Trains without a break, resumes from several checkpoints, and prints each run's weights.

With --run FOLDER it makes one run of the first case instead, which resumes from the folder's latest checkpoint if there
is one, and with --kill STEP is killed at that step. The script knows nothing of flatload.
"""

import argparse
import gc
import hashlib
import json
import os
import random
import signal
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

EPOCHS, BATCHES, BATCH_SIZE = 3, 6, 4
WORLD = int(os.environ.get("WORLD_SIZE", 1))


def sample(index):
    x = torch.tensor([index / 50, index % 7 / 7]) + torch.randn(2) * random.random() + float(np.random.rand())
    return {"x": x, "labels": torch.tensor([index % 3 / 3])}


class Noisy(Dataset):
    def __len__(self):
        return BATCHES * BATCH_SIZE * WORLD

    def __getitem__(self, index):
        return sample(index)


class NoisyStream(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        order = np.random.default_rng(self.epoch).permutation(BATCHES * BATCH_SIZE * WORLD).tolist()
        return map(sample, order[info.id :: info.num_workers] if info else order)


CASES = {
    "map": (Noisy, {"num_workers": 2}),
    "persistent": (Noisy, {"num_workers": 2, "persistent_workers": True}),
    "no-workers": (Noisy, {"num_workers": 0}),
    "reloaded": (Noisy, {"num_workers": 2}),
    "stream": (NoisyStream, {"num_workers": 2}),
    "stream-no-workers": (NoisyStream, {"num_workers": 0}),
}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, labels):
        if self.training and (steps.append(0) or len(steps)) == arguments.kill:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"loss": nn.functional.mse_loss(self.layers(x), labels)}


def loader_for(case):
    kind, options = CASES[case]
    return DataLoader(kind(), BATCH_SIZE, shuffle=kind is Noisy, **options)


def lightning(case, folder, start):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def train_dataloader(self):
            return loader_for(case)

        def training_step(self, batch):
            return self.network(**batch)["loss"]

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)

    class EveryFewSteps(ModelCheckpoint):
        def on_train_batch_end(self, trainer, *rest):
            if not trainer.is_last_batch:
                super().on_train_batch_end(trainer, *rest)

    keep = {"dirpath": folder, "filename": "checkpoint-{step}", "auto_insert_metric_name": False, "save_top_k": -1}
    callbacks = [EveryFewSteps(every_n_train_steps=1, **keep), ModelCheckpoint(save_on_train_epoch_end=True, **keep)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    ranks = {"devices": WORLD, "strategy": "ddp" if WORLD > 1 else "auto"}
    quiet["reload_dataloaders_every_n_epochs"] = int(case == "reloaded")
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=EPOCHS, callbacks=callbacks, **quiet, **ranks)
    validation = DataLoader(Noisy(), 100, **CASES[case][1])
    trainer.fit(model := Model(), None, validation, ckpt_path=start and f"{start.with_suffix('')}.ckpt")
    assert trainer.callbacks[0] is callbacks[0]
    return model


def accelerate(case, folder, start):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader_for(case))
    step = step_of(start) if start else 0
    if start:
        accelerator.load_state(start)
    for epoch in range(step // BATCHES, EPOCHS):
        for batch in accelerator.skip_first_batches(loader, step % BATCHES) if step % BATCHES else loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            step += 1
            accelerator.save_state(folder / f"checkpoint-{step}")
        assert step == (epoch + 1) * BATCHES
    accelerator.wait_for_everyone()
    return model


def transformers(case, folder, start):
    from transformers import Trainer, TrainingArguments

    kind, options = CASES[case]
    options = {f"dataloader_{name}": value for name, value in options.items()}
    options |= {"num_train_epochs": EPOCHS} if kind is Noisy else {"max_steps": EPOCHS * BATCHES}
    options |= {"use_cpu": True, "save_steps": 1, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}
    options |= {"eval_strategy": "steps", "eval_steps": 4} if case == "persistent" else {}
    trainer = Trainer(
        Network(), TrainingArguments(folder, per_device_train_batch_size=BATCH_SIZE, **options), None, kind(), Noisy()
    )
    trainer.train(start and str(start))
    trainer.accelerator.wait_for_everyone()
    return trainer.model


def step_of(path):
    return int(path.stem.split("-")[1])


def weights(case, folder, start=None):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    if WORLD > 1:
        random.seed(os.environ["RANK"])
    model = globals()[arguments.framework](case, folder, start)
    return hashlib.sha1(b"".join(part.detach().numpy().tobytes() for part in model.parameters())).hexdigest()[:12]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("framework")
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--run", type=Path)
    parser.add_argument("--kill", type=int)
    arguments, steps, results = parser.parse_args(), [], {}
    gc.set_threshold(200_000)  # Collections are a fifth of the time that a framework takes to import.
    warnings.filterwarnings("always", "The (checkpoint|loader)")
    if arguments.run:
        results = weights(
            arguments.cases[0], arguments.run, max(arguments.run.glob("checkpoint-*"), key=step_of, default=None)
        )
    for case in () if arguments.run else arguments.cases:
        folder = Path(case)
        results[case] = [weights(case, folder)]
        # In the middle of the second epoch, just before its end, and at its end.
        for step in (BATCHES + 2, 2 * BATCHES - 1, 2 * BATCHES):
            results[case].append(weights(case, Path(f"{case}-{step}"), folder / f"checkpoint-{step}"))
    if os.environ.get("RANK", "0") == "0":
        print("\nweights", json.dumps(results))
    gc.freeze()  # Collecting at exit takes a second.
