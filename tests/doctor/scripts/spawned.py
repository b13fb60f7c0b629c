"""Each spawned worker is sent the whole array."""

from common import Thumbnails, train
from torch.utils.data import DataLoader

if __name__ == "__main__":
    train(DataLoader(Thumbnails(), 8, num_workers=2, multiprocessing_context="spawn"))
