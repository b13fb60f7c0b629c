"""Each worker keeps its slides open, and each of those has a cache of tiles."""

import tempfile

import numpy as np
import openslide
import tifffile
from common import STEPS, train
from torch.utils.data import DataLoader, Dataset


class Patches(Dataset):
    def __init__(self, path):
        self.path, self.slides = path, {}
        tifffile.imwrite(path, np.ones((4096, 4096, 3), np.uint8), tile=(256, 256), compression="zlib")

    def __len__(self):
        return 8 * STEPS

    def __getitem__(self, index):
        number, tile = index % 8, index // 8
        if number not in self.slides:
            self.slides[number] = openslide.OpenSlide(self.path)
        return self.slides[number].read_region((tile % 16 * 256, tile // 16 * 256), 0, (8, 8)).getpixel((0, 0))[0]


with tempfile.TemporaryDirectory() as folder:
    train(DataLoader(Patches(f"{folder}/slide.tiff"), 8, num_workers=2))
