"""The package's functions that select a back end and pass the call on to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pagewell import accelerator as _package
from pagewell.accelerator.base import Device

if TYPE_CHECKING:
    import torch


def device(index: Device = None) -> torch.device:
    return _package.get_accelerator().device(index)


def device_name(index: Device = None) -> str:
    return _package.get_accelerator().device_name(index)


def set_device(index: Device) -> None:
    _package.get_accelerator().set_device(index)


def current_device() -> int | str:
    return _package.get_accelerator().current_device()


def device_count() -> int:
    return _package.get_accelerator().device_count()


def get_device_properties(device_arg: Device = None) -> Any:
    return _package.get_accelerator().get_device_properties(device_arg)


def accelerator_module() -> Any:
    return _package.get_accelerator().accelerator_module()


def memory_module() -> Any:
    return _package.get_accelerator().memory_module()


def supports(capability: str) -> bool:
    return _package.get_accelerator().supports(capability)


def post_import_torch() -> None:
    _package.get_accelerator().post_import_torch()


def synchronize(device_arg: Device = None) -> None:
    _package.get_accelerator().synchronize(device_arg)


def current_stream(device_arg: Device = None) -> Any:
    return _package.get_accelerator().current_stream(device_arg)


def default_stream(device_arg: Device = None) -> Any:
    return _package.get_accelerator().default_stream(device_arg)


def stream(stream_arg: Any) -> Any:
    return _package.get_accelerator().stream(stream_arg)


def autocast(*args: Any, **kwargs: Any) -> Any:
    return _package.get_accelerator().autocast(*args, **kwargs)


def empty_cache() -> None:
    _package.get_accelerator().empty_cache()


def ipc_collect() -> None:
    _package.get_accelerator().ipc_collect()


def mem_get_info(device_arg: Device = None) -> tuple[int, int]:
    return _package.get_accelerator().mem_get_info(device_arg)


def memory_allocated(device_arg: Device = None) -> int:
    return _package.get_accelerator().memory_allocated(device_arg)


def memory_reserved(device_arg: Device = None) -> int:
    return _package.get_accelerator().memory_reserved(device_arg)


def set_allocator_expandable_segments() -> bool:
    return _package.get_accelerator().set_allocator_expandable_segments()


def attach_oom_observer(callback: Callable[..., object]) -> bool:
    return _package.get_accelerator().attach_oom_observer(callback)


def manual_seed(seed: int) -> None:
    _package.get_accelerator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    _package.get_accelerator().manual_seed_all(seed)


def get_rng_state(device_arg: Device = None) -> torch.Tensor:
    return _package.get_accelerator().get_rng_state(device_arg)


def set_rng_state(state: torch.Tensor, device_arg: Device = None) -> None:
    _package.get_accelerator().set_rng_state(state, device_arg)


def initial_seed() -> int:
    return _package.get_accelerator().initial_seed()


def distributed_device_id(index: Device = None) -> torch.device | None:
    return _package.get_accelerator().distributed_device_id(index)


def process_group_backend(default: str = "nccl") -> str:
    return _package.get_accelerator().communication_backend(default)


def weight_update_backend(default: str = "nccl") -> str:
    return _package.get_accelerator().weight_update_backend(default)


def resolve_visible_device_id(physical_device_id: int | float | str) -> int:
    return _package.get_accelerator().resolve_visible_device_id(physical_device_id)


def device_type() -> str:
    return _package.get_accelerator().device_type


def visible_devices_env_key() -> str:
    return _package.get_accelerator().visible_devices_env


def new_stream(*args: Any, **kwargs: Any) -> Any:
    return _class_of("Stream")(*args, **kwargs)


def new_event(*args: Any, **kwargs: Any) -> Any:
    return _class_of("Event")(*args, **kwargs)


def _class_of(name: str) -> Any:
    backend = _package.get_accelerator()
    if (found := getattr(backend, name)) is None:
        raise NotImplementedError(f"Accelerator {backend.name!r} does not support {name.lower()}s")
    return found
