"""Whole training loops, and the libraries that ask the allocator for workspaces."""

import os
from functools import partial
from pathlib import Path

import allocators
import pytest
import torch
import torch.distributed as dist
from bench_fixed_loop import count_warm_calls
from gpu_support import in_children
from torch import nn


@pytest.mark.pagewell_only
@pytest.mark.lengthy
def test_a_warm_loop_of_fixed_shapes_calls_no_driver():
    calls = count_warm_calls()
    assert (calls["driver_calls"], calls["host_waits"]) == (0, 0)


@pytest.mark.lengthy
def test_library_workspaces_and_copies():
    torch.backends.cudnn.benchmark = True  # Sizes its trial workspaces by asking the allocator.
    image, kernel = torch.randn(8, 16, 32, 32), torch.randn(16, 16, 3, 3)
    convolved = nn.functional.conv2d(image.cuda(), kernel.cuda())
    torch.testing.assert_close(convolved.cpu(), nn.functional.conv2d(image, kernel), rtol=0.01, atol=0.1)

    numbers = torch.randint(1000, (1_000_000,))
    on_device = numbers.cuda()
    assert torch.equal(on_device.sort().values.cpu(), numbers.sort().values)
    assert torch.equal(on_device.unique().cpu(), numbers.unique())

    assert torch.equal(torch._lazy_clone(on_device).add_(1).cpu(), numbers + 1)
    assert torch.equal(on_device.resize_(3_000_000)[:1_000_000].cpu(), numbers)


def train(wrap, rank):
    """Returns each step's loss, which depends on every gradient exchanged before it."""
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.Tanh()) for _ in range(3))).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    torch.manual_seed(1 + rank)
    losses = []
    for batch in (256, 4096, 64, 2048):
        loss = (model(torch.randn(batch, 1024, device="cuda")) - 0.5).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if batch == 64:
            torch.cuda.empty_cache()
    return losses


def run_rank(allocator, rank, store):
    from torch.distributed import fsdp

    def shard(model):
        for layer in model:
            fsdp.fully_shard(layer)
        return fsdp.fully_shard(model)

    # NCCL refuses two ranks on one GPU unless they seem to be on two hosts. They talk over loopback only.
    os.environ.update(NCCL_HOSTID=f"{allocator}-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN")
    os.environ.update(NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none", NCCL_RAS_ENABLE="0")
    allocators.use(allocator)
    torch.cuda.set_device(0)
    torch.cuda.init()
    dist.init_process_group("nccl", init_method=store.as_uri(), rank=rank, world_size=2)
    by_layer = fsdp.wrap.ModuleWrapPolicy({nn.Linear})
    wrappers = {
        "alone": lambda model: model,
        "ddp": partial(nn.parallel.DistributedDataParallel, device_ids=[0]),
        "fsdp": partial(fsdp.FullyShardedDataParallel, device_id=0, auto_wrap_policy=by_layer),
        "fully_shard": shard,
    }
    losses = {name: train(wrap, rank) for name, wrap in wrappers.items()}
    allocators.confirm(allocator)
    dist.barrier(device_ids=[0])
    torch.cuda.synchronize()
    dist.destroy_process_group()
    return losses


@pytest.mark.bare
@pytest.mark.lengthy
def test_ddp_and_fsdp_give_identical_results_on_both_allocators():
    ranks = {
        (allocator, rank): partial(run_rank, allocator, rank, Path(allocator).resolve())
        for allocator in ("native", "pagewell")
        for rank in range(2)
    }
    losses = in_children(ranks, timeout=90)
    for rank in range(2):
        ours = losses["pagewell", rank]
        assert ours == losses["native", rank]
        assert ours["ddp"] != ours["alone"]
        assert ours["fsdp"] == pytest.approx(ours["ddp"], rel=1e-5)
        assert ours["fully_shard"] == pytest.approx(ours["ddp"], rel=1e-5)
