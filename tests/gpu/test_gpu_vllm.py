"""Real vLLM under `pagewell run`, beside plain vLLM. They are skipped unless it can be imported."""

import importlib.util
import json
import os
import socket
import sys
from pathlib import Path

import pytest
import vllm_rig
from gpu_support import RUN, side_by_side

pytestmark = [
    pytest.mark.bare,
    pytest.mark.engine,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM: see tests/slim_vllm"),
]

HERE = Path(__file__).parent
CYCLES = 20
# vLLM asserts that free memory rises in a sleep. In a budget, other tests cannot change that figure.
IN_A_BUDGET = [*RUN, "--budget", "3GiB", "--"]


def program(output, *arguments):
    return [sys.executable, HERE / "vllm_program.py", "model", output, *arguments]


def check(logs, plain, ours):
    assert "pagewell serves sleep mode" in logs[ours]
    [expected] = json.loads(Path(plain).read_text())
    assert json.loads(Path(ours).read_text()) == [expected] * (2 * CYCLES + 1)


@pytest.mark.parametrize("how", ["--mode=eager", "--mode=graphs", "--mode=compiled", "--separate"])
def test_tokens_and_log_probabilities_are_those_of_plain_vllm_after_every_sleep(how):
    vllm_rig.write_small_model(Path("model"))
    commands = {"plain": program("plain", how), "ours": IN_A_BUDGET + program("ours", how, f"--cycles={CYCLES}")}
    check(side_by_side(commands), "plain", "ours")


def test_two_tensor_parallel_ranks():
    vllm_rig.write_small_model(Path("model"))
    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher", "seed": 0}
    options = f"--options={json.dumps(options | {'disable_custom_all_reduce': True})}"
    commands = {}
    for name, prefix, cycles in (("plain", [], 0), ("ours", IN_A_BUDGET, CYCLES)):
        with socket.create_server(("127.0.0.1", 0)) as free:
            place = ["MASTER_ADDR=127.0.0.1", f"MASTER_PORT={free.getsockname()[1]}", "WORLD_SIZE=2", "LOCAL_RANK=0"]
        for rank in range(2):
            # NCCL takes two ranks on one GPU if it believes that they are on two hosts.
            variables = ["env", *place, f"RANK={rank}", f"NCCL_HOSTID={rank}"]
            commands[f"{name}{rank}"] = variables + prefix + program(f"{name}{rank}", options, f"--cycles={cycles}")
    logs = side_by_side(commands)
    check(logs, "plain0", "ours0")
    check(logs, "plain1", "ours1")


def test_the_example_hands_a_trainers_weights_to_vllm():
    vllm_rig.write_small_model(Path("model"))
    os.environ.update(vllm_rig.ENVIRONMENT)
    example = [sys.executable, HERE.parents[1] / "examples/vllm_rl.py", "model"]
    log = side_by_side({"example": [*IN_A_BUDGET, *example, "--options", json.dumps(vllm_rig.options("graphs"))]})
    print(log["example"][-1500:])
    assert log["example"].count("vLLM serves version") == 4
