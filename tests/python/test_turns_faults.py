"""Either side of a switch is killed, stopped or interrupted, at each of its steps."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda_double import needs_cuda_13
from turns_support import Machine
from watching import eventually

pytestmark = needs_cuda_13

# The driver's calls, in the order of a switch. `transfer` is any copy.
STEPS = {
    "giver": ["cuCtxRecordEvent", "cuLaunchKernel", "transfer", "cuMemUnmap", "cuMemRelease"],
    "taker": ["cuMemGetInfo", "cuMemCreate", "cuMemMap", "transfer", "cuStreamSynchronize"],
}


def state_of(pid):
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "gone"


def suffer(folder, party, step, number):
    folder.mkdir()
    machine = Machine(folder)
    machine.environment |= {"PAGEWELL_STATE_DIR": str(folder / "state"), "DOUBLE_MEMORY_MIB": "160"}
    try:
        taker, giver = machine.start(80), machine.start(80)
        victim, other = (giver, taker) if party == "giver" else (taker, giver)
        victim(f"cu.driver().double_signal_at(b'{step}', {number}) and None")
        taker.start("intact()")
        if other is taker:
            assert taker.result()
        eventually(lambda: state_of(victim.pid) == ("T" if number == signal.SIGSTOP else "gone"))
        assert other("step() or intact()"), other.printed()
        if number == signal.SIGSTOP:
            os.kill(victim.pid, signal.SIGCONT)
            assert (victim is giver or taker.result()) and victim("intact()") and other("intact()")
    finally:
        machine.close()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT], ids=lambda number: number.name)
@pytest.mark.parametrize("party", STEPS)
def test_the_other_loses_nothing_and_goes_on(tmp_path, party, number):
    with ThreadPoolExecutor(5) as pool:  # Most of the time is spent in waiting.
        list(pool.map(lambda step: suffer(tmp_path / step, party, step, int(number)), STEPS[party]))
