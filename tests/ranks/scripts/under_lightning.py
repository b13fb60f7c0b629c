"""Usage: FOLDER STRATEGY [CHECKPOINTS]. Each rank records its batches, and a checkpoint is kept for every step.

Each checkpoint is resumed in a process of its own, which writes to a subfolder named after it.
"""

import gc
import json
import multiprocessing
import os
import sys
import types
from pathlib import Path

gc.set_threshold(200_000)  # Collections are a fifth of the time that Lightning takes to import.

import lightning  # noqa: E402
import torch  # noqa: E402

import flatload  # noqa: E402


def build(folder, name):
    (folder / f"built-{name}-{os.getpid()}").touch()
    return types.SimpleNamespace(items=list(range(1000, 1080)))


class Model(lightning.LightningModule):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.seen = folder, []
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def setup(self, stage):
        self.late = flatload.once_per_node(lambda: build(self.folder, "in-setup"))

    def training_step(self, batch):
        self.seen.append(batch.tolist())
        return (self.weight - batch.float().mean()) ** 2

    def on_train_end(self):
        live = self.trainer.train_dataloader
        options = [type(live.sampler).__name__, live.memory_budget, live.auto_share, live.stats().batches]
        (self.folder / f"rank-{self.global_rank}.json").write_text(json.dumps({"seen": self.seen, "options": options}))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def train(folder, strategy, checkpoint=None):
    folder.mkdir(exist_ok=True)
    early = flatload.once_per_node(lambda: build(folder, "at-the-top"))
    loader = flatload.DataLoader(
        early.items,
        10,
        shuffle=True,
        num_workers=1,
        multiprocessing_context="fork",
        memory_budget="1GiB",
        auto_share=False,
    )
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_steps=12, callbacks=[saver], **quiet
    )
    trainer.fit(Model(folder), loader, ckpt_path=checkpoint)


if __name__ == "__main__":
    folder, strategy, checkpoints = Path(sys.argv[1]), sys.argv[2], list(map(Path, sys.argv[3:]))
    if not checkpoints:
        train(folder, strategy)
    for checkpoint in checkpoints:
        # Forked, because importing Lightning takes longer than the training.
        arguments = folder / checkpoint.stem, strategy, checkpoint
        job = multiprocessing.get_context("fork").Process(target=train, args=arguments)
        job.start()
        job.join()
        assert job.exitcode == 0
    gc.freeze()  # Collecting at exit takes a second.
