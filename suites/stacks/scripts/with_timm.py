"""50,000 JPEGs in class folders, with timm's RandAugment, its endless loader and its prefetcher."""

import time

import common
import torch
from timm.data import create_dataset, create_loader

dataset = create_dataset("", str(common.image_folder(50_000)))
common.seed()
model, started = common.small_convnet(), common.start_clock()
options = {"auto_augment": "rand-m9-n1", "use_multi_epochs_loader": True, "device": torch.device("cpu")}
loader = create_loader(dataset, (3, 32, 32), 256, is_training=True, num_workers=common.WORKERS, **options)
common.train(model, loader)
common.report(model, time.monotonic() - started)
