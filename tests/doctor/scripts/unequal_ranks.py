"""One rank has three batches more than the other."""

import torch
import torch.distributed as dist
from common import Rows, pause
from torch import nn
from torch.utils.data import DataLoader


def main():
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    loader = DataLoader(Rows(lambda i: torch.ones(8), 4 * (30 + 3 * dist.get_rank())), 4)
    for batch in loader:
        model(batch).sum().backward()
        pause()
    dist.barrier()
    dist.destroy_process_group()


main()
