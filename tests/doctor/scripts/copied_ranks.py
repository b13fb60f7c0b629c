"""Each rank builds the whole dataset."""

import torch.distributed as dist
from common import Thumbnails, train
from torch.utils.data import DataLoader, DistributedSampler

dataset = Thumbnails()
dist.init_process_group("gloo")
train(DataLoader(dataset, 8, sampler=DistributedSampler(dataset)))
dist.destroy_process_group()
