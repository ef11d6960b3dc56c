"""Triton reads a kernel from its file."""

import torch
import triton
from triton import language


@triton.jit
def _double(source, destination, size: language.constexpr):
    offsets = language.program_id(0) * size + language.arange(0, size)
    language.store(destination + offsets, language.load(source + offsets) * 2)


def doubled(x):
    result = torch.empty_like(x)
    _double[(x.numel() // 256,)](x, result, 256)
    return result
