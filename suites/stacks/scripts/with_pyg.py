"""130,000 small graphs, as many as QM9 has, in a list of PyG's Data objects."""

import common
import torch
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

common.seed()
graphs = [
    Data(x=torch.rand(nodes, 11), edge_index=torch.randint(nodes, (2, 2 * nodes)), y=torch.rand(1))
    for nodes in torch.randint(10, 29, (130_000,)).tolist()
]
model, loader = GCNConv(11, 1), DataLoader(graphs, 256, shuffle=True, num_workers=common.WORKERS)


def loss_of(batch):
    return (global_mean_pool(model(batch.x, batch.edge_index), batch.batch)[:, 0] - batch.y).square().mean()


common.report(model, common.train(model, loader, loss_of))
