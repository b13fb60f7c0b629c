"""The workers are forked while another thread holds a lock that they need."""

import threading

from common import train
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset):
    def __init__(self):
        self.guard = threading.Lock()

    def refresh(self, holding, forked):
        with self.guard:
            holding.set()
            forked.wait()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        with self.guard:
            return index


clips, holding, forked = Clips(), threading.Event(), threading.Event()
loader = DataLoader(clips, 4, num_workers=2)
train(loader)
threading.Thread(target=clips.refresh, args=(holding, forked)).start()
holding.wait()
batches = iter(loader)
forked.set()
train(batches)
