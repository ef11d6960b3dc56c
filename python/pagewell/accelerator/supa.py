"""Biren GPUs."""

from typing import Any

from pagewell.accelerator._vendor_accelerator import VendorAccelerator
from pagewell.accelerator._vendors import SUPA


class SUPAAccelerator(VendorAccelerator, vendor=SUPA):
    """Over `torch.supa`."""


def supa_module() -> Any:
    return SUPAAccelerator()._namespace()


def is_supa_available() -> bool:
    return SUPAAccelerator().is_available()
