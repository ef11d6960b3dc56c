"""Trains a small mixture-of-experts layer across ranks, and compares it with the same layer on one rank.

It uses a GPU for each rank if there are enough, and otherwise the CPU.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from pagewell import ep

TOKENS, HIDDEN, EXPERTS, TOPK = 64, 64, 8, 2


class Dispatch(torch.autograd.Function):
    """Gives a row for each token and local expert, grouped by expert. Its backward is a combine."""

    @staticmethod
    def forward(context, buffer, x, ids, weights):
        rows, _, row_weights, handle, _ = buffer.dispatch(x, ids, weights, num_experts=EXPERTS, do_expand=True)
        context.buffer, context.handle = buffer, handle
        return rows, row_weights, handle

    @staticmethod
    def backward(context, rows_gradient, weights_gradient, _):
        x, weights, _ = context.buffer.combine(
            rows_gradient.contiguous(), context.handle, weights_gradient.contiguous()
        )
        return None, x, None, weights


class Combine(torch.autograd.Function):
    """Adds each token's rows. Its backward is a dispatch along the same routes."""

    @staticmethod
    def forward(context, buffer, rows, handle):
        context.buffer, context.handle = buffer, handle
        return buffer.combine(rows, handle)[0]

    @staticmethod
    def backward(context, gradient):
        return None, context.buffer.dispatch(gradient.contiguous(), handle=context.handle, do_expand=True)[0], None


class Layer(nn.Module):
    """With a buffer it keeps only its rank's experts. Without one it is plain PyTorch."""

    def __init__(self, buffer=None):
        super().__init__()
        torch.manual_seed(0)
        self.buffer = buffer
        self.shared = nn.ModuleDict({"entry": nn.Linear(HIDDEN, HIDDEN), "router": nn.Linear(HIDDEN, EXPERTS)})
        experts = [nn.Sequential(nn.Linear(HIDDEN, 128), nn.GELU(), nn.Linear(128, HIDDEN)) for _ in range(EXPERTS)]
        share = EXPERTS // (buffer.num_ranks if buffer else 1)
        first = buffer.rank_idx * share if buffer else 0
        self.experts = nn.ModuleDict({str(index): experts[index] for index in range(first, first + share)})

    def forward(self, inputs):
        weights, ids = self.shared["router"](inputs).softmax(1).topk(TOPK)
        x = self.shared["entry"](inputs).bfloat16()
        if self.buffer is None:
            answers = torch.stack([expert(x.float()) for expert in self.experts.values()], 1)
            return (answers.take_along_dim(ids[:, :, None], 1) * weights[:, :, None]).sum(1)

        rows, row_weights, handle = Dispatch.apply(self.buffer, x, ids, weights)
        groups = rows.float().split(handle.num_recv_tokens_per_expert_list)
        answers = torch.cat([expert(group) for expert, group in zip(self.experts.values(), groups, strict=True)])
        return Combine.apply(self.buffer, (answers * row_weights[:, None]).bfloat16(), handle).float()


def step(layer, inputs, batch_size):
    """Leaves the whole batch's gradients in the layer, and returns its loss."""
    layer.zero_grad()
    loss = (layer(inputs) - inputs.roll(1, 1)).square().sum() / batch_size
    loss.backward()
    loss = loss.detach()
    if layer.buffer is not None:
        for tensor in (loss, *(parameter.grad for parameter in layer.shared.parameters())):
            dist.all_reduce(tensor)
    return loss.item()


def train(rank, ranks, steps, store):
    torch.set_num_threads(1)
    device = torch.device("cuda", rank) if torch.cuda.device_count() >= ranks else torch.device("cpu")
    dist.init_process_group("gloo", store, rank=rank, world_size=ranks)
    buffer = ep.ElasticBuffer(dist.group.WORLD, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN, device=device)
    spread, whole = Layer(buffer).to(device), Layer().to(device)
    batch = torch.randn(ranks * TOKENS, HIDDEN).to(device)

    for number in range(steps):
        loss, expected = step(spread, batch.chunk(ranks)[rank], len(batch)), step(whole, batch, len(batch))
        if rank == 0:
            print(f"step {number}: loss {loss:.3f} on {ranks} ranks, {expected:.3f} on one", flush=True)
        # Rows travel in BF16, so the two agree to its precision. Later a near tie may go to another expert.
        assert abs(loss - expected) <= 0.01 * expected
        for name, parameter in spread.named_parameters() if number == 0 else ():
            wanted = whole.get_parameter(name).grad
            assert (parameter.grad - wanted).norm() <= 0.01 * wanted.norm(), name
        with torch.no_grad():
            for parameter in (*spread.parameters(), *whole.parameters()):
                parameter.sub_(0.15 * parameter.grad)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=(1, 2, 4, 8), default=2, help="processes that share the experts")
    parser.add_argument("--steps", type=int, default=10, help="of training")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (args.ranks, args.steps, Path(folder, "store").as_uri()), args.ranks)
    print("The first gradients and all the losses match to 1%.")
