"""Every mode of every front end, against the reference. Each function is collective, and raises at a difference."""

from typing import Any

import torch

from pagewell.ep._verify import elastic, low_latency, normal
from pagewell.ep._verify.problem import Size

# The first runs the whole matrix, and the others a sample of it.
SIZES = {
    "usual": Size(most=20, hidden=264, topk=6, local=6),
    "wide": Size(most=24, hidden=7168, topk=8, local=8, fewer=3),
    "long": Size(most=300, hidden=264, topk=6, local=7, fewer=37),
    "narrow": Size(most=9, hidden=8, topk=32, local=33, fewer=9),
    "single": Size(most=5, hidden=8, topk=1, local=1, fewer=0),
}
FRONT_ENDS = elastic.check, normal.check, low_latency.check


def one_size(group: Any, device: torch.device, name: str, every: int = 1) -> None:
    """`every` thins the cases out. It must share no factor with 6."""
    size = SIZES[name]
    sample = every * (1 if name == "usual" else 23)
    elastic.check(group, device, size, sample)
    elastic.check(group, device, size, max(sample, 11), num_direct_bytes=0, allow_multiple_reduction=False)
    elastic.check(group, device, size, max(sample, 11), num_bytes=2**21, allow_hybrid_mode=False)
    elastic.check(
        group, device, size, max(sample, 29), allow_multiple_reduction=False, prefer_overlap_with_compute=False
    )
    elastic.check(group, device, size, max(sample, 29), num_bytes=2**21, num_direct_bytes=0)
    sample = every * (1 if name == "usual" else 7)
    normal.check(group, device, size, sample)
    normal.check(group, device, size, max(sample, 7), rows=size.most // 3 + 1, num_direct_bytes=0)
    normal.check(group, device, size, max(sample, 11), rows=size.most // 2 + 1, num_direct_bytes=2**22)
    low_latency.check(group, device, size, every * (1 if name == "usual" else 5))
