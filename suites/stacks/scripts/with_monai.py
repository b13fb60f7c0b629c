"""1,000 cached volumes of 64 x 64 x 64, with MONAI's random crops, its collating and its seeding."""

import common
import numpy as np
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.utils import set_determinism
from torch import nn


def load(case):
    image = np.random.default_rng(case["number"]).random((1, 64, 64, 64), np.float32)
    return {"image": image, "label": image > 0.9}


common.seed()
set_determinism(0)
keys = ["image", "label"]
steps = [
    transforms.Lambda(load),
    transforms.EnsureTyped(keys),
    transforms.RandCropByPosNegLabeld(keys, "label", (32, 32, 32), num_samples=4),
    transforms.RandFlipd(keys, 0.5),
    transforms.RandGaussianNoised("image", 0.5),
]
dataset = CacheDataset([{"number": number} for number in range(1000)], transforms.Compose(steps), progress=False)
model, loader = nn.Conv3d(1, 1, 1), DataLoader(dataset, batch_size=4, shuffle=True, num_workers=common.WORKERS)
loss = nn.BCEWithLogitsLoss()
common.report(model, common.train(model, loader, lambda batch: loss(model(batch["image"]), batch["label"].float())))
