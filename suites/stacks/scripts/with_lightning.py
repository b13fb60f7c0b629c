"""A million records in a list of dicts."""

import common
import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


common.seed()
lightning.seed_everything(0, workers=True)
model = Model()
loader = torch.utils.data.DataLoader(common.Records(1_000_000), 512, shuffle=True, num_workers=common.WORKERS)
trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_checkpointing=False)
common.report(model, common.timed(lambda: trainer.fit(model, loader)))
