"""The buffer of DeepEP 2.5."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pagewell.ep._dispatcher import Dispatcher
from pagewell.ep._handle import EPHandle
from pagewell.ep._missing import Missing, refusal
from pagewell.ep._streams import Previous
from pagewell.ep._transfer import Rows

__all__ = ["EPBuffer", "EPHandle"]

_BALANCING = "load balancing with redundant experts"


class EPBuffer(Dispatcher):
    """`ElasticBuffer`'s dispatch and combine, with `defer_epilogue`. docs/expert-parallel.md has the layouts."""

    num_lb_bytes = 0
    lb_get_theoretical_num_sms = Missing(_BALANCING)
    lb_prefetch_weights = Missing(_BALANCING)
    lb_reduce_grads = Missing(_BALANCING)

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: object = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: str | torch.device | None = None,
        num_direct_bytes: int | None = None,
    ) -> None:
        if lb_allocation_plan_or_num_bytes != 0:
            raise NotImplementedError(refusal(_BALANCING, "lb_allocation_plan_or_num_bytes"))
        self._open(
            group,
            num_bytes,
            0,
            num_max_tokens_per_rank=num_max_tokens_per_rank,
            hidden=hidden,
            num_topk=num_topk,
            use_fp8_dispatch=use_fp8_dispatch,
            deterministic=deterministic,
            allow_hybrid_mode=allow_hybrid_mode,
            allow_multiple_reduction=allow_multiple_reduction,
            prefer_overlap_with_compute=prefer_overlap_with_compute,
            num_allocated_qps=num_allocated_qps,
            timeouts=(num_gpu_timeout_secs, num_cpu_timeout_secs),
            explicitly_destroy=explicitly_destroy,
            device=device,
            num_direct_bytes=num_direct_bytes,
        )

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns `recv_x`, `recv_topk_idx`, `recv_topk_weights`, the handle and the event.

        With `defer_epilogue` it returns only the event, and waiting on that gives the other four.
        """
        return self._dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            (num_experts, num_max_tokens_per_rank, expert_alignment),
            handle,
            sms=num_sms,
            qps=num_qps,
            previous=previous_event,
            before_epilogue=None,
            asynchronous=async_with_compute_stream,
            on_comm_stream=allocate_on_comm_stream,
            copies_ids=do_handle_copy,
            synced=do_cpu_sync,
            expands=do_expand,
            zeroes_padding=do_zero_padding,
            column_major=use_tma_aligned_col_major_sf,
            defers=defer_epilogue,
        )

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        """Returns each token's sum, its weights, and the event. The weights multiply nothing.

        With `defer_epilogue` it returns only the event. Waiting on that reads `bias`, and gives the other two.
        """
        return self._combine(
            x,
            handle,
            topk_weights,
            bias,
            sms=num_sms,
            qps=num_qps,
            previous=previous_event,
            before_epilogue=None,
            asynchronous=async_with_compute_stream,
            on_comm_stream=allocate_on_comm_stream,
            defers=defer_epilogue,
        )
