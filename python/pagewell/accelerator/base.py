"""What every back end offers."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "int | str | torch.device | None"


class Accelerator(abc.ABC):
    """One kind of device. A device argument of None means the current one."""

    name: str
    device_type: str
    communication_backend_name: str

    @abc.abstractmethod
    def is_available(self) -> bool: ...

    @abc.abstractmethod
    def device(self, index: Device = None) -> torch.device: ...

    @abc.abstractmethod
    def device_name(self, index: Device = None) -> str: ...

    @abc.abstractmethod
    def set_device(self, index: Device) -> None: ...

    @abc.abstractmethod
    def current_device(self) -> int | str: ...

    @abc.abstractmethod
    def device_count(self) -> int: ...

    @abc.abstractmethod
    def synchronize(self, device: Device = None) -> None: ...

    @abc.abstractmethod
    def current_stream(self, device: Device = None) -> Any: ...

    @abc.abstractmethod
    def empty_cache(self) -> None: ...

    @abc.abstractmethod
    def mem_get_info(self, device: Device = None) -> tuple[int, int]:
        """Free bytes, then total bytes."""

    @abc.abstractmethod
    def memory_allocated(self, device: Device = None) -> int: ...

    @abc.abstractmethod
    def memory_reserved(self, device: Device = None) -> int: ...

    def accelerator_module(self) -> Any:
        return None

    def memory_module(self) -> Any:
        return None

    def get_device_properties(self, device: Device = None) -> Any:
        return None

    def supports(self, capability: str) -> bool:
        return False

    def post_import_torch(self) -> None:
        return None

    def default_stream(self, device: Device = None) -> Any:
        return None

    def stream(self, stream: Any) -> Any:
        raise NotImplementedError(f"Accelerator {self.name!r} does not support streams")

    @property
    def Stream(self) -> Any:
        return None

    @property
    def Event(self) -> Any:
        return None

    def autocast(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"Accelerator {self.name!r} does not support autocast")

    def ipc_collect(self) -> None:
        return None

    def set_allocator_expandable_segments(self) -> bool:
        return False

    def attach_oom_observer(self, callback: Callable[..., object]) -> bool:
        return False

    def manual_seed(self, seed: int) -> None:
        return None

    def manual_seed_all(self, seed: int) -> None:
        return None

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        import torch

        return torch.get_rng_state()

    def set_rng_state(self, state: torch.Tensor, device: Device = None) -> None:
        import torch

        torch.set_rng_state(state)

    def initial_seed(self) -> int:
        import torch

        return torch.initial_seed()

    def distributed_device_id(self, index: Device = None) -> torch.device | None:
        """The `device_id` for `torch.distributed.init_process_group`."""
        return self.device(index)

    def communication_backend(self, default: str = "nccl") -> str:
        """The back end's own library in place of "nccl". Any other choice stands."""
        return self.communication_backend_name if default == "nccl" else default

    def weight_update_backend(self, default: str = "nccl") -> str:
        return self.communication_backend(default)

    @property
    def visible_devices_env(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def resolve_visible_device_id(self, physical_device_id: int | float | str) -> int:
        """This process's index for a physical number or UUID. A number that is not listed is taken as local."""
        text = str(physical_device_id).strip()
        try:
            number = int(float(text))
        except (ValueError, OverflowError):
            number = None
        variable = self.visible_devices_env
        value = os.environ.get(variable)
        if not value:
            if number is None:
                raise ValueError(
                    f"Device id {text!r} is not a number, and {variable} is not set. "
                    f"Give the device's number, or list the id in {variable}."
                )
            return number
        entries = [entry.strip() for entry in value.split(",") if entry.strip()]
        if text in entries:
            return entries.index(text)
        if number is not None and str(number) in entries:
            return entries.index(str(number))
        if number is not None and 0 <= number < len(entries):
            return number
        raise RuntimeError(
            f"Device id {text} is not valid under {variable}={value}. Give one of its entries, or a position in it."
        )
