"""Pages that move under a running program, and compressed backups. Each case runs on the double and on a GPU, behind
the gate, and installs the heap itself."""

import os
import random
import resource
import time
from pathlib import Path

import driver_calls as cu
import pytest
from driver_calls import MIB
from gate_cases import filled, values
from watching import eventually

import pagewell
from pagewell._core import stats

CASES = []


def case(function):
    CASES.append(function)
    return function


def spilled():
    return pagewell.stats().spilled_bytes


def use(tensor):
    cu.add(0, tensor.data_ptr(), tensor.data_ptr())


def intact(tensors):
    return all(values(tensor) == {value} for value, tensor in tensors.items())


def leave_survivors():
    """They pin all of 512 MiB."""
    tensors = {value: filled(4, value) for value in range(128)}
    return {value: tensor for value, tensor in tensors.items() if value % 8 == 3}


@case
def survivors_make_way_for_a_large_tensor():
    pagewell.install("cuda", budget=512 * MIB)
    tensors = leave_survivors()
    assert stats("cuda", 0)["pages_split"] == 0
    tensors[200] = filled(440, 200)
    assert intact(tensors) and pagewell.stats().peak_held_bytes <= 512 * MIB


@case
def three_tensors_fit_a_limit_of_their_size():
    pagewell.install("cuda", budget=120 * MIB)
    assert intact({value: filled(40, value) for value in range(3)})


@case
def a_split_region_pauses_and_is_touched():
    pagewell.install("cuda", budget=512 * MIB)
    with pagewell.region("state", retain=True):
        tensors = leave_survivors()
    pagewell.pause()
    pagewell.resume()
    tensors[200] = filled(440, 200)
    pagewell.pause()
    assert values(tensors[99]) == {99}
    pagewell.resume()
    assert intact(tensors)


@case
def a_spike_displaces_cold_tensors_until_their_next_use():
    pagewell.install("cuda", budget=512 * MIB, spill=True)
    tensors = {value: filled(64, value) for value in range(7)}
    spike = filled(192, 9)
    for _ in range(50):
        use(spike)
    assert 128 * MIB <= spilled() <= 160 * MIB
    del spike
    assert intact(tensors) and spilled() == 0


@case
def copies_on_the_host_serve_only_unchanged_pages():
    """The first spike finds copies that were made ahead, and the others those that the returns left."""
    pagewell.install("cuda", budget=600 * MIB, spill=True)
    tensors = {value: filled(64, value) for value in range(9)}
    for _ in range(150):
        use(tensors[8])
        time.sleep(0.02)
    for mark, uses in ((100, 500), (101, 1500), (102, 4500)):  # To be cold, a tensor must stay unused ever longer.
        for tensor in tensors.values():
            cu.fill(tensor.data_ptr(), mark)
        for _ in range(uses):
            use(tensors[8])
        spike = filled(256, 20)
        assert spilled() >= 224 * MIB
        del spike
        assert all(values(tensor) == {value, mark} for value, tensor in tensors.items())
        assert pagewell.unspill() == 0


@case
def what_is_never_used_again_returns_once_there_is_room():
    pagewell.install("cuda", budget=512 * MIB, spill=True)
    tensors = {value: filled(64, value) for value in range(7)}
    filled(192, 9)
    assert spilled() > 0
    eventually(lambda: spilled() == 0)
    assert intact(tensors)


@case
def the_model_in_use_takes_the_place_of_the_other():
    pagewell.install("cuda", budget=512 * MIB, spill=True)
    models = [{first + value: filled(64, first + value) for value in range(6)} for first in (0, 10)]

    def evicted_after_passes(model):
        for tensor in [*model.values()] * 20:
            use(tensor)
        return stats("cuda", 0)["ever_spilled_bytes"]

    for model in models * 2:
        before = stats("cuda", 0)["ever_spilled_bytes"]
        eventually(lambda model=model, before=before: evicted_after_passes(model) >= before + 256 * MIB)
        assert evicted_after_passes(model) <= before + 384 * MIB
    assert intact(models[0] | models[1])


@case
def a_kernel_that_works_on_tiles_gets_back_a_new_input():
    pagewell.install("cuda", budget=512 * MIB, spill=True)
    tensors = {value: filled(64, value) for value in range(8)}
    for tensor in [*tensors.values()] * 3:
        use(tensor)
    tensors[8] = filled(64, 8)
    evicted = stats("cuda", 0)["ever_spilled_bytes"]
    for shared, more in ((0, 0), (32 << 10, 64 * MIB)):
        cu.add(0, tensors[8].data_ptr(), tensors[8].data_ptr(), shared=shared)
        assert stats("cuda", 0)["ever_spilled_bytes"] == evicted + more
    assert intact(tensors)


@case
def an_evicted_tensor_can_be_published():
    pagewell.install("cuda", budget=512 * MIB, spill=True)
    tensors = {value: filled(64, value) for value in range(10)}
    with pagewell.publish("oldest", {"tensor": tensors[1]}):
        assert intact(tensors)


def mixed_contents():
    """Weights with every 16-bit pattern among them, FP32 values, zeroes and noise, changing within pages."""
    import torch

    weights = torch.randn(16 * MIB).mul_(0.02).bfloat16().view(torch.int16)
    weights[::256] = torch.arange(-32768, 32768, dtype=torch.int16)
    noise = torch.frombuffer(bytearray(random.Random(0).randbytes(3 * MIB + 8)), dtype=torch.uint8)
    parts = weights, torch.randn(MIB + 6), torch.zeros(4 * MIB), noise, weights[: 9 * MIB]
    return torch.cat([part.view(torch.uint8) for part in parts])


def upload(contents):
    import torch

    tensor = torch.empty(len(contents), dtype=torch.uint8, device="cuda")
    cu.start()
    cu.call("cuMemcpyHtoD", tensor.data_ptr(), contents.data_ptr(), len(contents))
    return tensor


def equals(tensor, contents):
    copy = contents.new_empty(len(contents))
    cu.call("cuMemcpyDtoH", copy.data_ptr(), tensor.data_ptr(), len(contents))
    return copy.equal(contents)


def host_bytes():
    if hasattr(cu.driver(), "double_count"):  # Its device is in host memory too.
        return cu.driver().double_count(b"registered_kib") * 1024
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def backup_file():
    folder = os.environ["PAGEWELL_BACKUP_DIR"]
    [path] = [path for path in Path("/proc/self/fd").iterdir() if os.path.realpath(path).startswith(folder + "/#")]
    return path


@case
def a_compressed_backup_takes_less_memory_and_gives_every_bit_back():
    pagewell.install("cuda")
    contents = mixed_contents()
    with pagewell.region("weights"):
        tensor = upload(contents)
    growth = []
    for _ in range(2):  # The first loads the compiler.
        pagewell.trim()
        before = host_bytes()
        pagewell.pause()
        growth.append(host_bytes() - before)
        pagewell.resume()
        assert equals(tensor, contents)
    assert 0.4 < growth[1] / len(contents) < 0.75


@case
def a_compressed_backup_can_be_viewed():
    from pagewell.memory_saver import torch_memory_saver as saver

    contents = mixed_contents()
    with saver.region(enable_cpu_backup=True):
        tensor = upload(contents)
    for value in (1, 2):
        saver.pause()
        view = saver.get_cpu_backup(tensor, zero_copy=True)
        assert view.equal(contents)
        view[MIB] = contents[MIB] = value
        saver.resume()
        assert equals(tensor, contents)


@case
def damage_to_a_compressed_file_is_detected():
    os.environ["PAGEWELL_BACKUP_DIR"] = os.getcwd()
    pagewell.install("cuda")
    contents = mixed_contents()
    with pagewell.region("weights", keep="disk"):
        tensor = upload(contents)
    pagewell.pause()
    written = os.stat(backup_file())
    assert written.st_blocks * 512 < 0.75 * len(contents), written
    pagewell.resume()
    assert equals(tensor, contents)
    pagewell.trim()
    pagewell.pause()
    with open(backup_file(), "r+b") as file:
        file.write(random.Random(1).randbytes(65536))
    with pytest.raises(OSError, match="damaged"):
        pagewell.resume()
