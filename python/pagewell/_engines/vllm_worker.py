"""Fits one vLLM worker to the heap. None of these hooks is a promised interface, so each is checked first."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from typing import Any

import pagewell
from pagewell._engines.vllm_sleep import PREFIX, RegionAllocator

_log = logging.getLogger("vllm.pagewell")  # vLLM prints what is under its own name.

# The methods of vLLM's allocator that nothing outside it calls.
_ALLOCATORS_OWN = {"get_instance"}


def adopt(worker: Any) -> None:
    """Runs as the worker is constructed, before it has a device."""
    if worker.device_config.device_type != "cuda":
        return
    _offer_weight_transfer(worker.vllm_config)
    if hasattr(worker, "extensible_kv_cache_unsupported_reason"):
        _around(worker, "extensible_kv_cache_unsupported_reason", _refuse_own_mapping)

    memory = _connector_memory(worker.vllm_config)
    if not hasattr(worker, "_maybe_get_memory_pool_context"):
        if memory:
            raise RuntimeError(
                f"pagewell cannot choose the memory of the KV cache in {_release()}, and a KV connector cannot "
                "register paged memory. Use vLLM 0.26 or 0.36, or set VLLM_PLUGINS to leave pagewell's plugin out and "
                "start with `pagewell run --large-blocks plain`."
            )
        _keep_own_sleep("its worker has no _maybe_get_memory_pool_context")
        return
    sleeps = worker.model_config.enable_sleep_mode
    allocator = (
        _replace_allocator() if sleeps or getattr(worker.model_config, "enable_cumem_allocator", False) else None
    )
    if memory:
        _place_kv_cache(worker, memory, allocator)
    if allocator and sleeps:
        _place_graphs(worker, allocator)


def _around(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    """Has calls of this one object's method go to `hook`, with the method as first argument."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: hook(method, *arguments, **options))


def _release() -> str:
    import vllm

    return f"vLLM {vllm.__version__}"


# Sleep


def _keep_own_sleep(reason: str) -> None:
    _log.warning(
        "pagewell does not know the hooks of %s: %s. vLLM's own sleep stays in place. pagewell's needs vLLM 0.26 or "
        "0.36.",
        _release(),
        reason,
    )


def _replace_allocator() -> RegionAllocator | None:
    try:
        from vllm.device_allocator.cumem import CuMemAllocator
    except ImportError as error:
        _keep_own_sleep(str(error))
        return None
    if reason := _difference(CuMemAllocator):
        _keep_own_sleep(reason)
        return None
    if CuMemAllocator.instance is None:
        CuMemAllocator.instance = RegionAllocator(CuMemAllocator)
        _log.info("pagewell serves sleep mode, with regions whose tags begin with %r.", PREFIX)
    if isinstance(instance := CuMemAllocator.instance, RegionAllocator):
        return instance
    _log.warning("vLLM's allocator was in use before pagewell's plugin ran, so vLLM's own sleep stays in place.")
    return None


def _difference(theirs: Any) -> str | None:
    """How vLLM's allocator can be called in a way that ours cannot."""
    methods = {name for name, _ in inspect.getmembers(theirs, inspect.isroutine) if not name.startswith("_")}
    needed = ["instance", "use_memory_pool", "sleep", "wake_up"]
    if missing := [name for name in needed if not hasattr(theirs, name)]:
        return f"its allocator has no {missing[0]}"
    for name in sorted(methods - _ALLOCATORS_OWN):
        if not hasattr(RegionAllocator, name):
            return f"its allocator has a new method, {name}"
        wanted, offered = (list(inspect.signature(getattr(one, name)).parameters) for one in (theirs, RegionAllocator))
        if wanted != offered[: len(wanted)]:
            return f"its allocator's {name} takes ({', '.join(wanted[1:])})"
    return None


def _place_graphs(worker: Any, allocator: RegionAllocator) -> None:
    parallel = worker.parallel_config
    ranks = parallel.world_size * getattr(parallel, "data_parallel_size", 1)
    if ranks > 1 and not parallel.disable_custom_all_reduce:
        # It passes the graphs' tensors to cudaIpcGetMemHandle, and memory that a peer has mapped cannot pause.
        _log.info("pagewell leaves the graphs' pools to vLLM, since the custom all-reduce shares them between ranks.")
        return

    def capture(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with allocator.use_memory_pool("cudagraph"):
            return method(*arguments, **options)

    def warm_up(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Only now: the runner does not exist at first, and profiling captures graphs that it throws away.
        if hasattr(worker.model_runner, "capture_model"):
            _around(worker.model_runner, "capture_model", capture)
        try:
            return method(*arguments, **options)
        finally:
            vars(worker.model_runner).pop("capture_model", None)

    if hasattr(worker, "compile_or_warm_up_model"):
        _around(worker, "compile_or_warm_up_model", warm_up)


# The KV cache


def _refuse_own_mapping(reason: Callable[[], str | None]) -> str:
    """vLLM then turns its extensible cache off on every rank. Its own check comes first, since that is collective."""
    return reason() or "pagewell's heap and budget would not cover it"


def _connector_memory(config: Any) -> Any:
    """The kind of memory that the KV connector needs, or None if any will do."""
    transfer = getattr(config, "kv_transfer_config", None)
    if transfer is None or transfer.kv_connector is None:
        return None
    if hasattr(transfer, "kv_cache_access") and not transfer.kv_cache_access():
        return None  # It only copies within the process.
    # That flag asks vLLM for fabric handles. Within a host, UCX is fast only on memory with a legacy IPC handle.
    return "transferable" if getattr(config.model_config, "enable_cumem_allocator", False) else "plain"


def _place_kv_cache(worker: Any, memory: Any, allocator: RegionAllocator | None) -> None:
    def pool(usual: Callable[..., Any], tag: str) -> contextlib.AbstractContextManager[Any]:
        context: contextlib.AbstractContextManager[Any]
        if tag != "kv_cache":
            context = usual(tag=tag)
        elif not worker.model_config.enable_sleep_mode:
            _log.info("pagewell gives the KV cache %s memory, which the KV connector can register.", memory)
            context = pagewell.region(f"{PREFIX}{tag}.{memory}", memory=memory)
        else:
            _log.warning(
                "With both a KV connector and sleep mode, the KV cache stays with vLLM's own allocator. That memory "
                "has no legacy IPC handle, so without fabric handles, transfers within this host fall to RDMA or "
                "TCP. Its part of a pagewell budget is not lent during a sleep."
            )
            context = allocator.use_own_pool(tag) if allocator else usual(tag=tag)
        return context

    _around(worker, "_maybe_get_memory_pool_context", pool)


# Weights


def _offer_weight_transfer(config: Any) -> None:
    if getattr(getattr(config, "weight_transfer_config", None), "backend", None) != "pagewell":
        return
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

    with contextlib.suppress(ValueError):  # An earlier worker of this process has registered it.
        WeightTransferEngineFactory.register_engine("pagewell", "pagewell._engines.vllm_weights", "WeightReader")
