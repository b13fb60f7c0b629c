"""An image folder under DistributedDataParallel, with one copy of its file list on each machine.

torchrun --nproc-per-node 2 examples/image_folder_ddp.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torchvision import datasets, transforms

import flatload


def build_dataset():
    """Only one rank on each machine runs this."""
    for number in range(256):
        folder = Path(scratch.name) / ["dark", "light"][number % 2]
        folder.mkdir(exist_ok=True)
        pixels = np.random.default_rng(number).integers(128, size=(48, 48, 3), dtype=np.uint8) + 127 * (number % 2)
        Image.fromarray(pixels).save(folder / f"{number}.jpg")
    return datasets.ImageFolder(scratch.name, transforms.Compose([transforms.RandomCrop(32), transforms.ToTensor()]))


if __name__ == "__main__":
    scratch = tempfile.TemporaryDirectory()
    dataset = flatload.once_per_node(build_dataset)

    dist.init_process_group("gloo")
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = flatload.DataLoader(dataset, batch_size=16, sampler=sampler, num_workers="auto")
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)

    for epoch in range(3):
        sampler.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")
    dist.barrier()
    dist.destroy_process_group()
