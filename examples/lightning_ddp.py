"""Lightning on two devices, with one copy of the records between them.

python examples/lightning_ddp.py
"""

import random

import lightning
import torch

import flatload


class Prices(torch.utils.data.Dataset):
    def __init__(self):
        draw = random.Random(0).random
        self.records = [{"area": (area := draw()), "price": 3 * area} for _ in range(20_000)]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return torch.tensor([record["area"]]), torch.tensor([record["price"]])


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def setup(self, stage):
        self.dataset = flatload.once_per_node(Prices)

    def train_dataloader(self):
        # Lightning rebuilds this with a DistributedSampler, and saves its state in each checkpoint.
        return flatload.DataLoader(self.dataset, batch_size=100, shuffle=True, num_workers=1, memory_budget="1GiB")

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.line(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


if __name__ == "__main__":
    model = Regression()
    options = {"logger": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **options)
    trainer.fit(model)
    trainer.print(f"price = {model.line.weight.item():.1f} x area")
