"""The loop keeps one row of each output, beside its step."""

import torch
from common import STEPS, Rows, pause
from torch.utils.data import DataLoader


def main():
    results = []
    for step, batch in zip(range(STEPS), DataLoader(Rows(), 4), strict=False):
        hidden = batch.float().reshape(4, 1, 1) + torch.ones(4, 256, 256)
        results.append({"step": step, "first": hidden[:, 0]})
        pause()


main()
