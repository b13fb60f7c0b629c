"""The datasets that several benchmarks use."""

import gc
import random
from pathlib import Path

import numpy as np


def generate_records(count):
    draw = random.Random(0).random
    for number in range(count):
        yield {
            "path": f"images/train/{number:09d}.jpg",
            "label": number % 1000,
            "box": [draw(), draw(), draw(), draw()],
        }


class Records:
    """A list of dicts, each of which is made into numbers and an array."""

    def __init__(self, count):
        gc.disable()  # It only shortens the building.
        self.records = list(generate_records(count))
        gc.enable()

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return len(record["path"]), record["label"], np.array(record["box"], np.float32)


def write_jpegs(root, count):
    """An image folder of ten classes, whose files are links to 100 pictures of 500x375."""
    from PIL import Image

    noise = np.random.default_rng(0)
    for number in range(count):
        (folder := Path(root) / str(number % 10)).mkdir(exist_ok=True)
        if number < 100:
            coarse = Image.fromarray(noise.integers(256, size=(60, 80, 3), dtype=np.uint8))
            coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)
        else:
            (folder / f"{number}.jpg").hardlink_to(folder / f"{number % 100}.jpg")


def augmented_folder(root):
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return datasets.ImageFolder(root, transforms.Compose([*steps, transforms.Normalize([0.45] * 3, [0.22] * 3)]))


class Constant:
    def __init__(self, length):
        import torch

        self.length, self.picture = length, torch.rand(3, 224, 224)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.picture, index
