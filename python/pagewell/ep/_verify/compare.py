"""Comparisons that say what differs, and in which case."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


@contextlib.contextmanager
def naming(*parts: object) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{', '.join(map(str, parts))}: {error}") from error


def same(name: str, got: Tensor | None, wanted: Tensor | None) -> None:
    """Bit for bit."""
    if got is None or wanted is None:
        if got is not wanted:
            raise AssertionError(f"{name} should {'' if wanted is None else 'not '}be None")
        return
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        raise AssertionError(f"{name} is {got.dtype} {list(got.shape)}, not {wanted.dtype} {list(wanted.shape)}")
    if not torch.equal(bits(got), bits(wanted)):
        wrong = (bits(got) != bits(wanted)).nonzero()
        raise AssertionError(f"{name} is wrong in {len(wrong)} of {got.numel()} places, first at {wrong[0].tolist()}")


def equal(name: str, got: object, wanted: object) -> None:
    if got != wanted:
        raise AssertionError(f"{name} is {got}, not {wanted}")


def bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])
