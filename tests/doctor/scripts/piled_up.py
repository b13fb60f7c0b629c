"""Each evaluation leaves its workers behind."""

from common import Rows, image, train
from torch.utils.data import DataLoader

rounds = []


def evaluate(step, _):
    if step % 20 == 0:
        rounds.append(DataLoader(Rows(image, 8), 2, num_workers=2, persistent_workers=True))
        for _ in rounds[-1]:
            pass


train(DataLoader(Rows()), evaluate)
