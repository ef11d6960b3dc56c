"""Trains with Adam. With the argument `ranks` it starts two NCCL ranks on the one GPU, which share the gibibytes."""

import os
import sys

import rounds
import torch
from torch import distributed, multiprocessing, nn


def train(layers, average=lambda gradient: None):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(2048, 2048), nn.LayerNorm(2048))))
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    for _ in range(3):
        model(torch.randn(256, 2048, device="cuda")).sin().mean().backward()
        for layer in model[::8]:
            average(layer.bias.grad)
        optimizer.step()
    return sum(parameter.view(torch.int32).sum() for parameter in model.parameters()).item()


def agree(ending):
    votes = torch.tensor(int(ending), device="cuda")
    distributed.all_reduce(votes)
    return votes.item() > 0


def as_rank(rank):
    # NCCL takes two ranks on one GPU if it believes that they are on two hosts.
    os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo")
    distributed.init_process_group("nccl", f"file://{os.getcwd()}/store-{os.getppid()}", rank=rank, world_size=2)
    rounds.repeat(lambda: train(8 * rounds.gibibytes(), distributed.all_reduce), agree)
    distributed.destroy_process_group()


if __name__ == "__main__":
    if "ranks" in sys.argv:
        multiprocessing.start_processes(as_rank, nprocs=2, start_method="fork")
    else:
        rounds.repeat(lambda: train(16 * rounds.gibibytes()))
