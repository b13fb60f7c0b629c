"""A million records in a list of dicts, under a StatefulDataLoader whose state is taken at every step."""

import common
import torch
from torchdata.stateful_dataloader import StatefulDataLoader


def saving(loader):
    for batch in loader:
        yield batch
        loader.state_dict()


common.seed()
model = torch.nn.Linear(4, 10)
loader = StatefulDataLoader(common.Records(1_000_000), 512, shuffle=True, num_workers=common.WORKERS)
common.report(model, common.train(model, saving(loader)))
