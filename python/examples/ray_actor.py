"""One long-lived actor owns two devices, and trains on both, round after round.

python ray_actor.py
"""

import os

import ray
import torch
from torch.nn.parallel import DistributedDataParallel

import allhands


def build(worker: allhands.Worker) -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 1).to(worker.device))
    worker.state.update(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))


def train(worker: allhands.Worker, x: torch.Tensor, y: torch.Tensor) -> tuple[int, float]:
    """Gives the worker's process id, and the loss on all of the data."""
    model, optimizer = worker.state["model"], worker.state["optimizer"]
    x, y = x.to(worker.device), y.to(worker.device)
    mine = slice(worker.rank, None, worker.size)
    for _ in range(5):
        optimizer.zero_grad()
        (model(x[mine]) - y[mine]).square().mean().backward()
        optimizer.step()
    return os.getpid(), (model.module(x) - y).square().mean().item()


class Learner:
    def __init__(self, devices: list[str]) -> None:
        self.pool = allhands.Pool(devices)
        self.pool.run(build)

    def learn(self, x: torch.Tensor, y: torch.Tensor) -> list[tuple[int, float]]:
        return self.pool.run(train, x, y)


def main() -> None:
    gpus = 2 if torch.cuda.device_count() > 1 else 0
    devices = ["cuda:0", "cuda:1"] if gpus else ["cpu", "cpu"]
    learner = ray.remote(num_gpus=gpus)(Learner).remote(devices)
    for number in range(4):
        x = torch.randn(256, 4)
        for pid, loss in ray.get(learner.learn.remote(x, x.sum(1, keepdim=True))):
            print(f"round {number}: pid {pid}, loss {loss:.9f}")


if __name__ == "__main__":
    main()
