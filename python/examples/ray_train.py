"""Trains with Ray Train on two workers.

python ray_train.py
"""

import tempfile

import ray.train.torch
import torch
import torch.distributed as dist
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer


def train() -> None:
    torch.manual_seed(dist.get_rank())
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        # Each worker's data has another slope, so only averaged gradients reach 1.5.
        x = torch.eye(4, device=ray.train.torch.get_device())
        x = torch.cat([x, -x])
        loss = (model(x) - (dist.get_rank() + 1) * x.sum(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        (2 * loss).backward()
        optimizer.step()
    slope = model.module.weight.mean().item()
    print(f"rank {dist.get_rank()} on {dist.get_backend()}: slope {slope:.2f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as storage:
        TorchTrainer(
            train,
            torch_config=TorchConfig(backend="allhands"),
            scaling_config=ScalingConfig(num_workers=2, use_gpu=torch.cuda.device_count() > 1),
            run_config=RunConfig(storage_path=storage),
        ).fit()


if __name__ == "__main__":
    main()
