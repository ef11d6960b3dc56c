"""Checks on arguments. The kernels trust them, and they raise AssertionError, as DeepEP's callers expect."""

import torch
from torch import Tensor

from pagewell._core import ep as native

ID_DTYPES = (torch.int64, torch.int32)
SCALE_DTYPES = (torch.float32, torch.int32)
PAIRS = (tuple, list)

# Each takes a name, a value, a device, dtypes and a shape. No dtypes means any, and a size of None means any.
tensor = native.checked_tensor
optional = native.checked_optional
rows = native.checked_rows  # For tensors whose last dimension is the hidden one.


def require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def plain(name: str, value: object, device: torch.device) -> Tensor:
    """For tensors of any type and shape, whose bytes are moved as they are."""
    checked = tensor(name, value, device, (), [None] * getattr(value, "ndim", 0))
    if checked.is_conj() or checked.is_neg():
        raise AssertionError(f"{name}'s bytes are not its values. Call .resolve_conj().resolve_neg() on it.")
    return checked


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.detach().as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def statistics(value: object, device: torch.device, local_experts: int) -> Tensor | None:
    return optional("cumulative_local_expert_recv_stats", value, device, (torch.int32,), (local_experts,))
