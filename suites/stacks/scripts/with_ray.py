"""Two of Ray Train's workers on a local cluster, each with 500,000 records in a list of dicts."""

import os

import common
import ray
import ray.train.torch
import torch


def train():
    common.seed()
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 10))
    loader = torch.utils.data.DataLoader(common.Records(500_000), 512, shuffle=True, num_workers=common.WORKERS)
    seconds = common.train(model, ray.train.torch.prepare_data_loader(loader))
    if ray.train.get_context().get_world_rank() == 0:
        common.report(model, seconds)


ray.cloudpickle.register_pickle_by_value(common)
common.start_ray()
where = ray.train.RunConfig(storage_path=os.getcwd())
ray.train.torch.TorchTrainer(train, scaling_config=ray.train.ScalingConfig(num_workers=2), run_config=where).fit()
