"""One rank's calls at the shape of a large model, for timing."""

from typing import Any

import torch
from torch import Tensor

from pagewell import ep

HIDDEN = 7168
TOPK = 8


class Workload:
    def __init__(self, group: Any, device: torch.device, tokens: int) -> None:
        self.group, self.device, self.tokens = group, device, tokens
        self.experts = max(256 // group.size(), 1) * group.size()
        generator = torch.Generator(device).manual_seed(group.rank())
        self.x = torch.randn(tokens, HIDDEN, generator=generator, device=device, dtype=torch.bfloat16)
        self.weights, self.ids = torch.rand(tokens, self.experts, generator=generator, device=device).topk(TOPK)

    def elastic_buffer(self, direct: bool) -> ep.ElasticBuffer:
        return ep.ElasticBuffer(
            self.group,
            num_max_tokens_per_rank=self.tokens,
            hidden=HIDDEN,
            num_topk=TOPK,
            prefer_overlap_with_compute=False,
            device=self.device,
            num_direct_bytes=None if direct else 0,
        )

    def dispatch(self, buffer: ep.ElasticBuffer, **options: Any) -> tuple[Any, ep.EPHandle]:
        rows, _, _, handle, _ = buffer.dispatch(self.x, self.ids, self.weights, num_experts=self.experts, **options)
        return rows, handle

    def low_latency_buffer(self) -> ep.Buffer:
        size = ep.Buffer.get_low_latency_rdma_size_hint(self.tokens, HIDDEN, self.group.size(), self.experts)
        return ep.Buffer(self.group, 0, size, low_latency_mode=True, device=self.device)

    def low_latency_answers(self) -> Tensor:
        return self.x.repeat(self.experts // self.group.size(), self.group.size(), 1)

    def low_latency(self, buffer: ep.Buffer, answers: Tensor) -> Tensor:
        """An FP8 dispatch and a BF16 combine."""
        handle = buffer.low_latency_dispatch(self.x, self.ids, self.tokens, self.experts)[2]
        return buffer.low_latency_combine(answers, self.ids, self.weights, handle)[0]
