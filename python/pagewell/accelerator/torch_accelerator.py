"""A back end over a namespace that is shaped like `torch.cuda`."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any

from pagewell.accelerator.base import Accelerator, Device

if TYPE_CHECKING:
    import torch

_MEMBERS_FOR = {
    "device_memory": ("empty_cache", "mem_get_info", "memory_allocated"),
    "events": ("Event",),
    "rng": ("get_rng_state", "set_rng_state", "manual_seed"),
    "streams": ("Stream", "current_stream", "stream"),
}


def _if_given(device: Device) -> tuple[Device, ...]:
    return () if device is None else (device,)


class TorchAccelerator(Accelerator):
    """The namespace is looked up at every call, since vendors' packages add and patch theirs late."""

    def _namespace(self) -> Any:
        import torch

        return getattr(torch, self.device_type, None)

    def _module(self) -> Any:
        if (namespace := self._namespace()) is None:
            raise RuntimeError(
                f"Accelerator {self.name!r} needs a package that exposes torch.{self.device_type}. "
                "Install the vendor's extension of PyTorch, and import it."
            )
        return namespace

    def _optional(self, member: str) -> Any:
        return getattr(self._module(), member, None)

    def _required(self, member: str, what: str) -> Any:
        if (found := self._optional(member)) is None:
            raise NotImplementedError(f"Accelerator {self.name!r} does not expose {what}")
        return found

    def _or_current(self, device: Device) -> Device:
        return self.current_device() if device is None else device

    def is_available(self) -> bool:
        try:
            check = self._optional("is_available")
        except RuntimeError:  # There is no namespace.
            return False
        return bool(check and check())

    def accelerator_module(self) -> Any:
        return self._module()

    def memory_module(self) -> Any:
        return self._optional("memory")

    def device(self, index: Device = None) -> torch.device:
        import torch

        return torch.device(self.device_name(index))

    def device_name(self, index: Device = None) -> str:
        import torch

        text = str(self._or_current(index))
        is_name = isinstance(index, torch.device) or ":" in text or text.isidentifier()
        return text if is_name else f"{self.device_type}:{text}"

    def set_device(self, index: Device) -> None:
        self._module().set_device(index)

    def current_device(self) -> int | str:
        return int(self._module().current_device())

    def device_count(self) -> int:
        return int(self._module().device_count())

    def get_device_properties(self, device: Device = None) -> Any:
        return self._module().get_device_properties(self._or_current(device))

    def supports(self, capability: str) -> bool:
        if capability in _MEMBERS_FOR:
            return all(hasattr(self._module(), member) for member in _MEMBERS_FOR[capability])
        return capability in ("amp", "fp16")

    def synchronize(self, device: Device = None) -> None:
        self._module().synchronize(*_if_given(device))

    def current_stream(self, device: Device = None) -> Any:
        return self._module().current_stream(*_if_given(device))

    def default_stream(self, device: Device = None) -> Any:
        return self._required("default_stream", "a default stream")(*_if_given(device))

    def stream(self, stream: Any) -> Any:
        return self._required("stream", "stream contexts")(stream)

    @property
    def Stream(self) -> Any:
        return self._optional("Stream")

    @property
    def Event(self) -> Any:
        return self._optional("Event")

    def autocast(self, *args: Any, **kwargs: Any) -> Any:
        import torch

        return torch.autocast(self.device_type, *args, **kwargs)

    def empty_cache(self) -> None:
        self._module().empty_cache()

    def ipc_collect(self) -> None:
        if collect := self._optional("ipc_collect"):
            collect()

    def mem_get_info(self, device: Device = None) -> tuple[int, int]:
        free, total = self._module().mem_get_info(self._or_current(device))
        return int(free), int(total)

    def memory_allocated(self, device: Device = None) -> int:
        return int(self._module().memory_allocated(device))

    def memory_reserved(self, device: Device = None) -> int:
        return int(self._module().memory_reserved(device))

    def set_allocator_expandable_segments(self) -> bool:
        value = os.environ.get("SLIME_ENABLE_EXPANDABLE_SEGMENTS", "0")
        if value not in ("0", "1"):
            raise ValueError(f"SLIME_ENABLE_EXPANDABLE_SEGMENTS must be 0 or 1, and is {value!r}")
        if value == "0":
            return False
        apply = getattr(self.memory_module(), "_set_allocator_settings", None)
        if apply is None:
            logging.getLogger(__name__).warning(
                "Accelerator %r has no allocator settings, so SLIME_ENABLE_EXPANDABLE_SEGMENTS is ignored", self.name
            )
            return False
        apply("expandable_segments:True")
        return True

    def manual_seed(self, seed: int) -> None:
        self._module().manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        self._module().manual_seed_all(seed)

    def get_rng_state(self, device: Device = None) -> torch.Tensor:
        state: torch.Tensor = self._module().get_rng_state(*_if_given(device))
        return state

    def set_rng_state(self, state: torch.Tensor, device: Device = None) -> None:
        self._module().set_rng_state(state, *_if_given(device))

    def initial_seed(self) -> int:
        return int(self._module().initial_seed())
