"""Prints what each of two ranks gets after resumes in which the ranks' parts differ, and what an unbroken run got."""

import gc
import json
import os
import sys
import warnings
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import flatload

gc.set_threshold(200_000)  # Collections are a fifth of the time that a framework takes to import.
flatload.install()
RANK, results = int(os.environ["RANK"]), {}


def warnings_of(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as caught:
        function(*arguments)
    return [str(warning.message) for warning in caught if warning.category is flatload.FlatloadWarning]


def accelerate():
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderDispatcher

    accelerator = Accelerator(cpu=True)
    ways = {
        "dispatched": {},
        "split": {"split_batches": True},
        "tensor parallel": {"torch_device_mesh": init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))},
    }
    for name, options in ways.items():
        # Seven batches leave a dispatcher with one for its last step.
        loader, resumed = (DataLoaderDispatcher(range(14), batch_size=2, **options) for _ in range(2))
        whole, states = zip(*[(batch.tolist(), flatload.state_dict(loader)) for batch in loader], strict=True)
        results[name] = []
        for taken, state in enumerate(states, 1):
            flatload.load_state_dict(resumed, state)
            results[name].append([[batch.tolist() for batch in resumed], whole[taken:] or whole])

    loader, resumed = (DataLoaderDispatcher(range(13), batch_size=2) for _ in range(2))
    next(batches := iter(loader))
    flatload.load_state_dict(resumed, flatload.state_dict(loader))
    results["padded"] = warnings_of(list, batches), warnings_of(list, resumed)

    accelerator.prepare(DataLoader(range(8)))
    accelerator.save_state("saved")
    accelerator.wait_for_everyone()
    if RANK:
        Path("saved", "flatload_1.pt").unlink()
    results["without its file"] = warnings_of(accelerator.load_state, "saved")


def lightning():
    import lightning

    class FileForEachRank(lightning.pytorch.strategies.DDPStrategy):
        """It saves and loads as DeepSpeed's does under ZeRO-3."""

        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            torch.save(checkpoint, f"{filepath}.{RANK}")

        def load_checkpoint(self, path, *_, **__):
            return torch.load(path, weights_only=True)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, batch):
            self.seen.append((batch.item(), torch.rand(1).item()))
            return self.weight.sum()

        def on_train_batch_end(self, *_):
            if self.global_step == 3:
                self.trainer.save_checkpoint("third")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(start=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=FileForEachRank(), max_epochs=2, **quiet)
        trainer.fit(model := Model(), DataLoader(range(12)), ckpt_path=start)
        return model.seen

    whole = fit()
    results["a file for each rank"] = [fit(f"third.{RANK}"), whole[3:]]
    results["another's file"] = warnings_of(fit, "third.1")


globals()[sys.argv[1]]()
Path(f"{RANK}.json").write_text(json.dumps(results))
torch.distributed.barrier()
os._exit(0)  # gloo may abort as a process with a device mesh exits.
