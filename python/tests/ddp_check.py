"""Trains DDP with the fp16 hook, destroys the group, and evaluates on rank 0 alone.

scripts/gpu-check runs it with the argument `cuda`, and the test suite with `cpu`.
"""

import copy
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import allhands


def choose_device(kind, rank, size):
    if kind == "cpu":
        return torch.device("cpu")
    if torch.cuda.device_count() < size:
        # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def check_collectives(device, rank, size):
    # The fill is still queued behind the products when the call is made.
    slow = torch.ones(512, 512, device=device)
    for _ in range(20):
        slow = slow @ slow / 512
    strided = (slow * (rank + 1)).t()
    dist.all_reduce(strided)
    assert (strided == size * (size + 1) / 2).all()

    parts = [torch.empty(3, device=device) for _ in range(size)]
    work = dist.all_gather(parts, torch.full((3,), float(rank), device=device), async_op=True)
    assert [part.mean().item() for part in work.get_future().wait()] == list(range(size))


def train(model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(x.device.type)
    for _ in range(20):
        optimizer.zero_grad()
        scaler.scale(nn.functional.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()


def main(kind):
    allhands.init()
    rank, size = dist.get_rank(), dist.get_world_size()
    device = choose_device(kind, rank, size)
    torch.manual_seed(0)
    x = torch.randn(128 * size, 64).to(device)
    y = x[:, :4].argmax(1)
    network = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 4)).to(device)
    alone = copy.deepcopy(network)

    # On a GPU, a stream that is not the default one.
    stream = torch.cuda.Stream() if kind == "cuda" else None
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        check_collectives(device, rank, size)
        model = DistributedDataParallel(network, bucket_cap_mb=0.002)
        model.register_comm_hook(None, allhands.fp16_compress_hook)
        train(model, x[rank::size], y[rank::size])
    dist.destroy_process_group()
    if stream is not None:
        stream.synchronize()

    if rank == 0:
        with allhands.solo():
            train(alone, x, y)
            torch.testing.assert_close(network.state_dict(), alone.state_dict(), atol=1e-3, rtol=0)
            accuracy = (network(x).argmax(1) == y).float().mean().item()
        assert accuracy > 0.7, accuracy
        print(f"DDP on {device} matches one process; accuracy alone {accuracy:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
