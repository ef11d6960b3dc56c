"""The plugin under vLLM's released plugin loader, worker, sleep back end and allocator, on the CUDA double.

No kernel runs there, so a small runner stands in for the model's. The rest of vLLM is mocked.
"""

import contextlib
import ctypes
import gc
import logging
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import released
from actors import Actor
from cuda_double import MIB, block, count, libcuda, on_double
from test_share_cuda import ends, marked, marks

import pagewell

OLD, NEW = "0.26.0", "0.36.0"
REAL = (
    r"vllm\.(plugins|cumem_allocator|device_allocator.*|v1\.worker\.(gpu_worker|worker_base)|compilation\.cudagraph_pool"
    r"|distributed\.weight_transfer(\.(base|factory))?)"
)


@pytest.fixture(scope="module", params=[OLD, NEW])
def release(request):
    return request.param, released.fetch(f"vllm=={request.param}", REAL)


@pytest.fixture(scope="module")
def newest():
    return NEW, released.fetch(f"vllm=={NEW}", REAL)


class Runner(mock.MagicMock):
    """Allocates where vLLM's runners do. Each tensor is marked with a number of its own."""

    def _get_child_mock(self, **options):
        return mock.MagicMock(**options)

    def load_model(self, weights_allocation_context=None, runtime_allocation_context=None, **_):
        with weights_allocation_context or contextlib.nullcontext():
            self.weights, self.scale = marked(128, 1), marked(0.001, 2)
            self.table = marked(3, 3)  # As the rotary embedding's: large, and no parameter.
        with runtime_allocation_context or contextlib.nullcontext():
            self.state = marked(3, 4)
        self.model.named_parameters = lambda: [("weights", self.weights), ("scale", self.scale)]
        self.model.named_buffers = list  # The double has no copy for 0.26 to save them with.
        self.get_model, self.get_draft_model, self.extensible_kv_cache = lambda: self.model, lambda: None, None

    def initialize_kv_cache(self, _, kv_cache_allocation_context=None):
        with kv_cache_allocation_context or contextlib.nullcontext():
            self.cache, self.lookup = marked(192, 5), marked(0.001, 6)

    def capture_model(self):
        import torch

        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = block(2)
            block(100)
        for end in ends(self.output):
            end.value = 7
        return 0

    def tensors(self):
        return [self.weights, self.scale, self.table, self.state, self.cache, self.lookup, self.output]


def load_vllm(release):
    version, folder = release
    platform = mock.MagicMock()
    platform.is_xpu = platform.is_cpu = platform.is_rocm = lambda: False
    answers = {
        "__version__": version,
        "current_platform": platform,
        "VLLM_PLUGINS": None,
        "init_logger": logging.getLogger,
    }
    answers |= {"VLLM_FLOAT32_MATMUL_PRECISION": "highest", "instrument": lambda **_: lambda method: method}
    answers |= {"has_kv_transfer_group": lambda: False, "all_reduce_int": lambda group, value, *_: value}
    answers |= {"vmm_unavailable_reason": lambda _: None, "PIN_MEMORY": False}
    answers["find_loaded_library"] = lambda name: str(next(Path(folder).glob(f"vllm/{name}*.so")))
    sys.meta_path.insert(0, released.Package(folder, ["vllm"], answers))
    import vllm.envs
    from vllm.plugins import load_general_plugins

    vllm.envs = sys.modules["vllm.envs"]
    load_general_plugins()


def make_worker(sleep=True, connector=None, ranks=1, cumem=False, backend=None):
    import torch
    from vllm.v1.worker.gpu_worker import Worker

    config = mock.MagicMock(kv_transfer_config=connector, model_share_config=None)
    config.weight_transfer_config = backend and types.SimpleNamespace(backend=backend)
    config.device_config.device_type, config.profiler_config.profiler = "cuda", None
    config.model_config.configure_mock(
        enable_sleep_mode=sleep, enable_cumem_allocator=sleep or cumem, quantization=None
    )
    config.model_config.configure_mock(sleep_mode_backend="cumem", enforce_eager=False, is_moe=False)
    config.model_config.sleep_preserve_parameter_names = []
    config.parallel_config.configure_mock(world_size=ranks, data_parallel_size=1, disable_custom_all_reduce=False)
    config.cache_config.enable_extensible_kv_cache = False
    worker = Worker(config, 0, 0, "")
    worker.device, worker.model_runner = torch.device("cuda", 0), Runner()
    if hasattr(worker, "_external_weight_charges"):
        worker._external_weight_charges.fallback_bytes = 0
    return worker


def start(**settings):
    worker = make_worker(**settings)
    worker.load_model()
    worker.initialize_from_config(mock.MagicMock())
    worker.compile_or_warm_up_model()
    return worker, worker.model_runner


def regions():
    return {tag.removeprefix("vllm."): figures for tag, figures in pagewell.stats().regions.items()}


def paused():
    return {tag for tag, figures in regions().items() if figures.paused}


def connector(access=1):
    return types.SimpleNamespace(kv_connector="NixlConnector", kv_cache_access=lambda: access)


def has_legacy_handle(tensor):
    driver = ctypes.CDLL(str(libcuda()))  # The gate would give one for any memory.
    return driver.cuIpcGetMemHandle(ctypes.create_string_buffer(64), ctypes.c_uint64(tensor.data_ptr())) == 0


@contextlib.contextmanager
def logged():
    lines = []
    with mock.patch.object(logging.getLogger("vllm.pagewell"), "handle", lambda one: lines.append(one.getMessage())):
        yield lines


@on_double
def test_both_levels_and_partial_wakes(release):
    pagewell.install(budget="800MiB")
    with pagewell.region("weights"):  # A trainer's, in the same process.
        own = marked(3, 9)
    load_vllm(release)
    worker, runner = start()
    ours = set(pagewell.stats().regions) - {"weights"}
    assert ours >= {"vllm.weights", "vllm.kv_cache", "vllm.cudagraph"}
    assert pagewell.stats().regions["vllm.cudagraph"].held_bytes >= 100 * MIB
    addresses = [tensor.data_ptr() for tensor in runner.tensors()]

    for level in (1, 1, 2, 1, 2, 2):
        worker.sleep(level)
        now = pagewell.stats()
        assert {tag for tag in now.regions if now.regions[tag].paused} == ours and now.held_bytes <= 8 * MIB
        assert (now.regions["vllm.weights"].backup_bytes >= 128 * MIB) == (level == 1)
        assert now.regions["vllm.kv_cache"].backup_bytes == 2 * MIB
        assert now.regions["vllm.cudagraph"].backup_bytes <= 4 * MIB
        worker.wake_up(["weights"])
        assert paused() == {"kv_cache"}
        worker.wake_up(["kv_cache"] if level == 1 else None)
        # At level 2, vLLM 0.26 saves its buffers itself, and 0.36 leaves all but the parameters to the allocator.
        weights, (table, state) = int(level == 1), (0, 0) if level == 2 and release[0] == OLD else (3, 4)
        assert marks([*runner.tensors(), own]) == [{weights}, {2}, {table}, {state}, {0}, {6}, {7}, {9}]
        for tensor, value in ((runner.weights, 1), (runner.table, 3), (runner.state, 4), (runner.cache, 5)):
            for end in ends(tensor):
                end.value = value
    assert addresses == [tensor.data_ptr() for tensor in runner.tensors()]


@on_double
def test_a_failed_wake_can_be_retried_and_a_later_engine_can_start(release):
    import torch

    pagewell.install(budget="700MiB")
    load_vllm(release)
    worker, runner = start()
    worker.sleep(1)
    crowd = block(500)
    with pytest.raises(MemoryError, match="still paused"):
        worker.wake_up()
    del crowd
    worker.wake_up()
    assert marks([runner.weights]) == [{1}]

    from vllm.device_allocator import get_mem_allocator_instance

    get_mem_allocator_instance().release_pools()
    assert regions()["weights"].backup_bytes == 0
    worker.sleep(1)
    for name in ("weights", "scale", "table", "state", "cache", "lookup", "output", "graph"):
        delattr(runner, name)  # The mocks keep the runner itself.
    gc.collect()
    torch.cuda.empty_cache()
    worker, runner = start()
    assert paused() == set() and marks([runner.weights]) == [{1}]


@on_double
def test_it_does_nothing_without_the_heap(release):
    load_vllm(release)
    from vllm.device_allocator.cumem import CuMemAllocator

    worker = make_worker()
    assert CuMemAllocator.instance is None and "compile_or_warm_up_model" not in vars(worker)


@on_double
def test_without_sleep_mode_memory_stays_in_the_callers_region(release):
    import torch

    pagewell.install()
    load_vllm(release)
    assert not torch.cuda.is_initialized()
    with pagewell.region("mine"):
        start(sleep=False)
    assert set(regions()) == {"mine"}


@pytest.mark.parametrize("change", ["argument", "method"])
@on_double
def test_hooks_that_differ_leave_vllms_sleep_in_place(newest, change):
    pagewell.install()
    load_vllm(newest)
    from vllm.device_allocator.cumem import CuMemAllocator

    name = {"argument": "wake_up", "method": "hibernate"}[change]
    setattr(CuMemAllocator, name, lambda self, tags=None, eagerly=False: None)
    with logged() as lines:
        worker = make_worker()
    assert len(lines) == 1 and all(words in lines[0] for words in ("vLLM 0.36.0", name, "own sleep stays"))
    worker.load_model()
    assert type(CuMemAllocator.instance) is CuMemAllocator and CuMemAllocator.instance.get_current_usage() > 128 * MIB
    assert regions() == {}


@on_double
def test_graphs_stay_shareable_for_the_custom_all_reduce(release):
    pagewell.install()
    load_vllm(release)
    worker, runner = start(ranks=2)
    worker.sleep(1)
    assert "cudagraph" not in regions() and has_legacy_handle(runner.output)


@pytest.mark.parametrize("memory", ["plain", "transferable"])
@on_double
def test_a_connectors_cache_can_be_registered(release, memory):
    pagewell.install()
    load_vllm(release)
    _, runner = start(sleep=False, connector=connector(), cumem=memory == "transferable")
    assert regions()[f"kv_cache.{memory}"].held_bytes >= 192 * MIB
    assert has_legacy_handle(runner.cache) == (memory == "plain") and not has_legacy_handle(runner.weights)


@on_double
def test_a_connectors_cache_sleeps_in_vllms_own_memory_with_a_warning(release):
    import torch

    pagewell.install()
    load_vllm(release)
    with logged() as lines:
        worker, runner = start(connector=connector())
    assert "kv_cache" not in regions() and any("fall to RDMA or TCP" in line for line in lines)
    worker.sleep(1)
    free, total = torch.cuda.mem_get_info()
    assert total - free <= 4 * MIB  # What 0.26 allocates in no pool.
    worker.wake_up()
    assert marks([runner.weights, runner.cache]) == [{1}, {0}]


@on_double
def test_what_only_the_newest_has(newest):
    import torch

    pagewell.install()
    load_vllm(newest)
    from vllm.compilation.cudagraph_pool import capture_pool

    worker, runner = start(connector=connector(access=0))
    assert "budget" in worker.extensible_kv_cache_unsupported_reason()
    with worker._maybe_get_memory_pool_context("runtime"), worker._maybe_get_memory_pool_context("workspace"):
        scratch = marked(70, 8)
    before, graph = regions()["cudagraph"].held_bytes, torch.cuda.CUDAGraph()
    with capture_pool(None, worker.vllm_config) as pool, torch.cuda.graph(graph, pool=pool):
        block(40)
    assert regions()["cudagraph"].held_bytes >= before + 40 * MIB

    worker.discard(("kv_cache",))
    assert paused() == {"kv_cache"}
    worker.model_config.sleep_preserve_parameter_names = ["weig*"]
    worker.sleep(2)
    worker.wake_up()
    assert marks([runner.weights, runner.cache, scratch]) == [{1}, {0}, {0}]


@on_double
def test_vllm_sees_the_budget_as_the_device():
    import torch

    pagewell.install(budget="300MiB")
    torch.cuda.init()
    assert torch.accelerator.get_memory_info(0)[1] == 300 * MIB


def train():
    weights = {"weights": marked(40, 1)}
    with pagewell.publish("policy", weights) as offer:
        while value := (yield offer.version):
            with offer.update():
                ends(weights["weights"])[0].value = abs(value)
                if value < 0:
                    os._exit(0)
                ends(weights["weights"])[1].value = value


@on_double
def test_the_weight_transfer_engine_loads_only_whole_versions(release):
    trainer, successor = Actor(train, "cuda"), Actor(train, "cuda")
    pagewell.install()
    load_vllm(release)
    worker, runner = start(backend="pagewell")
    loaded = []
    runner.model.load_weights = lambda pairs: loaded.append(marks(dict(pairs).values()))

    def update(**info):
        worker.start_weight_update()
        worker.update_weights(info)
        worker.finish_weight_update()
        return loaded.pop()

    with pytest.raises(RuntimeError, match="init_weight_transfer_engine"):
        update()
    with pytest.raises(ValueError, match="not a list"):
        worker.init_weight_transfer_engine({"names": "policy"})
    worker.init_weight_transfer_engine({"names": ["policy"]})
    trainer.start()
    assert update() == [{1}] and trainer.result() == 1
    imports = count("allocations")
    trainer.start(2)
    assert update(version=2) == [{2}] and trainer.result() == 2 and count("allocations") == imports
    with pytest.raises(RuntimeError, match="at 2 already"):
        update(version=1)
    assert update() == [{2}]
    with mock.patch.object(runner.model, "load_weights", side_effect=KeyError("module.weight")):
        with pytest.raises(RuntimeError, match=r"module.weight.*update again"):
            update()
        assert not any(parameter.is_meta for parameter in runner.model.parameters())

    trainer.start(-3)
    trainer.wait()
    worker.weight_transfer_engine._settings.timeout = 0.05
    with pytest.raises(TimeoutError, match="publisher has ended"):
        update(version=3)
    assert loaded == []
    worker.init_weight_transfer_engine({"names": ["policy"], "stay_attached": False, "in_place": True})
    before = count("allocations")
    successor.start()
    assert update() == [{1}] and count("allocations") == before
