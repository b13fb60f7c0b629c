"""The loop keeps two tiny tensors of each batch, and runs out of descriptors."""

import resource

import torch
from common import STEPS, Rows, pause
from torch.utils.data import DataLoader


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    labels, places = [], []
    dataset = Rows(lambda i: (torch.tensor(i), torch.tensor([i, i])), 4 * STEPS)
    for label, place in DataLoader(dataset, 4, num_workers=2):
        labels.append(label)
        places.append(place)
        pause()


main()
