"""The gate, under real libraries."""

import ctypes
import importlib
import io
import os

import driver_calls as cu
import gate_cases
import pytest
import torch
from actors import Actor
from allocators import MiB
from gpu_support import filled, holds, libcuda
from torch.nn import functional

import pagewell

pytestmark = pytest.mark.skipif("TEST_THROUGH_THE_GATE" not in os.environ, reason="needs the gate")


def with_triton(x):
    return importlib.import_module("triton_kernel").doubled(x)


def with_cupy(x):
    cupy = pytest.importorskip("cupy")
    return torch.from_dlpack(cupy.from_dlpack(x) * 2)


LIBRARIES = {
    "pytorch": lambda x: x.sin().sum(),
    "cublas": lambda x: x @ x,
    "cublaslt": lambda x: functional.linear(x.half(), x.half(), x[0].half()),
    "cudnn": lambda x: functional.conv2d(x.view(4, 16, 32, 32), x.view(256, 16, 4, 4)),
    "attention": lambda x: functional.scaled_dot_product_attention(*[x.half().view(2, 4, 128, 64)] * 3),
    "cufft": torch.fft.fft2,
    "cusolver": torch.linalg.inv,
    "cusparse": lambda x: x.to_sparse_csr() @ x,
    "triton": with_triton,
    "cupy": with_cupy,
}


@pytest.mark.pagewell_only
@pytest.mark.parametrize("case", gate_cases.CASES, ids=lambda case: case.__name__)
def test_case(case):
    case()


@pytest.mark.pagewell_only
@pytest.mark.parametrize("library", LIBRARIES)
def test_it_counts_the_kernels_that_the_profiler_does(library):
    launched = libcuda().pagewell_gate_kernels
    launched.restype = ctypes.c_uint64
    x = torch.randn(256, 256, device="cuda")
    LIBRARIES[library](x)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        before = launched()
        LIBRARIES[library](x)
        torch.cuda.synchronize()
        seen = launched() - before
    on_device = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert seen == sum(not name.startswith(("Memcpy", "Memset")) for name in on_device) > 0


@pytest.mark.pagewell_only
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_can_use_a_paused_tensor(library):
    with pagewell.region("input"):
        x = torch.randn(256, 256, device="cuda")
    expected = LIBRARIES[library](x)
    pagewell.pause()
    torch.testing.assert_close(LIBRARIES[library](x), expected)


@pytest.mark.pagewell_only
def test_a_paused_model_can_be_printed_and_saved():
    with pagewell.region("weights"):
        model = torch.nn.Linear(2048, 2048, device="cuda")
    text, weight, file = repr(model.weight), model.weight.clone(), io.BytesIO()
    pagewell.pause()
    assert repr(model.weight) == text
    pagewell.pause()
    torch.save(model.state_dict(), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"], weight)


@pytest.mark.pagewell_only
def test_cudnns_dropout_state_may_be_in_another_models_region():
    inputs = torch.ones(8, 64, 256, device="cuda")
    with pagewell.region("first"):
        torch.nn.LSTM(256, 256, 2, dropout=0.5).cuda()(inputs)
    second = torch.nn.LSTM(256, 256, 2, dropout=0.5).cuda()
    pagewell.pause("first")
    assert second(inputs)[0].isfinite().all()


@pytest.mark.bare
def test_legacy_ipc():
    def send():
        tensor = filled(100 * MiB, 0)
        torch.cuda.synchronize()
        yield cu.export(tensor.data_ptr())
        yield holds(tensor, 0x01010101)

    def receive():
        cu.start()
        handle, offset = yield
        cu.fill(cu.open_handle(handle) + offset, 1, 100 * MiB)
        yield cu.call("cuCtxSynchronize")

    sender, receiver = Actor(send, "cuda"), Actor(receive)
    receiver()
    receiver(sender())
    assert sender()
