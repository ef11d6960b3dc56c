"""`pagewell.accelerator` and `pagewell doctor` on a real GPU, and forking after our imports."""

import importlib.util
import json
import multiprocessing
import os
import pkgutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from allocators import MiB
from gpu_support import block, command, filled, holds, occupy

import pagewell
from pagewell import accelerator


def test_selection_devices_and_capabilities():
    arrived = threading.Barrier(32, timeout=30)

    def ask(_):
        arrived.wait()
        return accelerator.initialize_accelerator()

    with ThreadPoolExecutor(32) as threads:
        (backend,) = set(threads.map(ask, range(32)))
    assert backend is accelerator.get_accelerator() and isinstance(backend, accelerator.CUDAAccelerator)
    accelerator.reset_accelerator()
    accelerator.register_accelerator("again", accelerator.CUDAAccelerator, priority=101)
    assert accelerator.get_accelerator() is not backend
    accelerator.set_accelerator(backend)
    for name in ("musa", "npu", "supa"):
        assert (
            not getattr(accelerator, f"is_{name}_available")() and not getattr(accelerator, f"is_{name}_environment")()
        )

    accelerator.post_import_torch()
    accelerator.set_device(0)
    assert accelerator.current_device() == 0 and accelerator.device_count() == torch.cuda.device_count()
    assert (accelerator.device_type(), accelerator.device_name()) == ("cuda", "cuda:0")
    assert torch.ones(1, device=accelerator.device()).device == accelerator.distributed_device_id()
    assert accelerator.get_device_properties().name == torch.cuda.get_device_name()
    assert accelerator.accelerator_module() is torch.cuda and accelerator.memory_module() is torch.cuda.memory
    supported = ["amp", "bf16", "device_memory", "events", "fp16", "nvml_affinity", "rng", "streams", "triton_kernels"]
    assert all(map(accelerator.supports, supported)) and not accelerator.supports("requires_cpu_initialization")
    os.environ[accelerator.visible_devices_env_key()] = "4,6"
    assert accelerator.resolve_visible_device_id(6) == 1


def test_memory():
    os.environ["SLIME_ENABLE_EXPANDABLE_SEGMENTS"] = "0"
    assert not accelerator.set_allocator_expandable_segments()
    tensor = block(256 * MiB)
    assert accelerator.memory_reserved() >= accelerator.memory_allocated() == tensor.nbytes
    free, total = accelerator.mem_get_info()
    assert 0 < free <= total - tensor.nbytes
    seen = []
    assert accelerator.attach_oom_observer(lambda device, *_: seen.append(device))
    torch.cuda.set_per_process_memory_fraction(512 * MiB / total)
    with pytest.raises(torch.OutOfMemoryError):
        block(1024 * MiB)
    assert seen == [0]
    del tensor
    accelerator.ipc_collect()
    accelerator.empty_cache()
    assert accelerator.memory_allocated(0) == accelerator.memory_reserved("cuda:0") == 0


@pytest.mark.bare
@pytest.mark.parametrize("on_heap", [False, True])
def test_expandable_segments_can_be_asked_for(on_heap):
    if on_heap:
        pagewell.install()
    os.environ["SLIME_ENABLE_EXPANDABLE_SEGMENTS"] = "1"
    assert accelerator.set_allocator_expandable_segments()
    tensor = filled(64 * MiB, 3)
    assert pagewell.stats("cuda").live_bytes == (tensor.nbytes if on_heap else 0)
    assert holds(tensor, 3) and all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_streams_events_autocast_and_random_numbers():
    side = accelerator.new_stream()
    start, end = (accelerator.new_event(enable_timing=True) for _ in range(2))
    with accelerator.stream(side):
        assert accelerator.current_stream() == side != accelerator.default_stream()
        start.record()
        occupy(0.02)
        end.record()
    accelerator.synchronize()
    assert end.query() and start.elapsed_time(end) > 0
    assert accelerator.current_stream(0) == accelerator.default_stream(0)

    accelerator.manual_seed_all(5)
    assert accelerator.initial_seed() == 5
    accelerator.manual_seed(7)
    state = accelerator.get_rng_state()
    first = torch.rand(8, 8, device="cuda")
    accelerator.set_rng_state(state, 0)
    assert accelerator.initial_seed() == 7 and torch.equal(torch.rand(8, 8, device="cuda"), first)
    with accelerator.autocast(dtype=torch.bfloat16):
        assert (first @ first).dtype == torch.bfloat16


@pytest.mark.pagewell_only
def test_a_process_group():
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none", NCCL_RAS_ENABLE="0")
    backend = accelerator.process_group_backend()
    assert backend == accelerator.weight_update_backend() == "nccl" and accelerator.is_accelerator_backend(backend)
    device = accelerator.distributed_device_id()
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1, device_id=device
    )
    tensor = filled(MiB, 2)
    torch.distributed.all_reduce(tensor)
    assert holds(tensor, 2)
    torch.distributed.destroy_process_group()


@pytest.mark.bare
def test_a_child_can_use_cuda_after_every_import_and_install():
    for module in pkgutil.iter_modules(pagewell.__path__):
        if module.name[0] != "_" and importlib.util.find_spec(f"pagewell.{module.name}").origin.endswith(".py"):
            importlib.import_module(f"pagewell.{module.name}")
    pagewell.install()
    assert accelerator.is_accelerator_backend("nccl") and not accelerator.is_npu_environment()

    def child():
        tensor = filled(MiB, 9)
        assert accelerator.memory_allocated() == pagewell.stats().live_bytes == tensor.nbytes
        assert holds(tensor, 9)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(40)
    process.kill()
    assert process.exitcode == 0


@pytest.mark.bare
@pytest.mark.lengthy
def test_doctor():
    result = command("doctor", "--json")
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    checks = {
        check["check"]: check["details"]
        for check in json.loads(result.stdout)["checks"]
        if check["details"].get("device", "cuda:0") == "cuda:0"
    }
    assert checks["heap"] == {"kind": "cuda", "tried": True}
    assert all(checks[name]["works"] for name in ("virtual_memory", "descriptor_export", "host_pages"))
    assert "works" in checks["fabric_handles"]  # Whether they do depends on the machine.
    properties = torch.cuda.get_device_properties(0)
    assert (checks["gpu"]["uuid"], checks["gpu"]["total_bytes"]) == (f"GPU-{properties.uuid}", properties.total_memory)
