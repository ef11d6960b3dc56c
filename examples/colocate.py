"""A trainer and an inference server take turns on one GPU, in a budget that cannot hold both.

Each round, the server samples from a Llama with random weights and the trainer learns from the samples. Whichever is
not working is paused. Kill either process: the other carries on, and a restarted one rejoins.
"""

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Client, Listener, wait
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import pagewell

MIB = 2**20
HEAD = 64
PATIENCE = 120  # Seconds. A process that was killed takes a moment to give its memory back.
LAST_WORDS = 30  # Seconds that one side has to finish, once the other has.


@dataclasses.dataclass(frozen=True)
class Setup:
    device: str
    budget: str
    layers: int
    hidden: int
    vocabulary: int
    batch: int
    tokens: int  # Of each sample.
    context: int  # What the KV cache has room for.
    rounds: int = 10
    pausing: bool = True


SETUPS = {
    "cuda": Setup("cuda", "15GiB", layers=12, hidden=2048, vocabulary=16000, batch=16, tokens=16, context=6144),
    "cpu": Setup("cpu", "116MiB", layers=6, hidden=256, vocabulary=500, batch=4, tokens=5, context=2880),
}


def make_model(setup: Setup) -> Any:
    config = LlamaConfig(
        vocab_size=setup.vocabulary,
        hidden_size=setup.hidden,
        intermediate_size=4 * setup.hidden,
        num_hidden_layers=setup.layers,
        num_attention_heads=setup.hidden // HEAD,
        max_position_embeddings=setup.context,
    )
    with torch.device(setup.device):
        return LlamaForCausalLM(config)


# The server


class Sampler:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        with pagewell.region("weights", retain=True):  # It keeps its host buffers, so only the first pause makes them.
            self.model = make_model(setup).eval()
        with pagewell.region("kv_cache", keep=None):  # Not worth saving.
            self.cache = StaticCache(self.model.config, max_cache_len=setup.context)
            self.cache.early_initialization(setup.batch, setup.hidden // HEAD, HEAD, self.model.dtype, setup.device)
        self.token = torch.zeros(setup.batch, 1, dtype=torch.long, device=setup.device)
        self.graph = None
        if setup.device == "cuda":
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.decode()  # Libraries set themselves up at first use, which a capture forbids.
            # Once is enough: every resume puts memory back at the addresses that the graph knows.
            self.graph = torch.cuda.CUDAGraph()
            with pagewell.region("graph", keep=None), torch.cuda.graph(self.graph, stream=stream):
                self.decode()

    def decode(self) -> None:
        seen = torch.arange(self.setup.context, device=self.setup.device) <= self.cache.get_seq_length()
        mask = seen.expand(self.setup.batch, 1, 1, -1)
        self.logits = self.model(self.token, attention_mask=mask, past_key_values=self.cache).logits[:, -1]

    def sample(self, seed: int) -> dict[str, Any]:
        generator = torch.Generator(self.setup.device).manual_seed(seed)
        self.cache.reset()
        columns, likelihood = [self.token.random_(self.setup.vocabulary, generator=generator).clone()], 0
        for _ in range(self.setup.tokens):
            self.graph.replay() if self.graph else self.decode()
            chances = self.logits.float().softmax(-1)
            self.token.copy_(torch.multinomial(chances, 1, generator=generator))
            columns.append(self.token.clone())
            likelihood += chances.gather(1, self.token).log().sum()
        return {"samples": torch.cat(columns, 1).tolist(), "likelihood": float(likelihood)}


@torch.no_grad()
def serve(setup: Setup, address: str) -> None:
    torch.set_default_dtype(torch.bfloat16)
    sampler = None
    if Path(address).is_socket():  # A server that was killed leaves it.
        Path(address).unlink()
    with Listener(address) as listener:
        while True:  # For each trainer, until one finishes.
            policy = None
            with contextlib.suppress(EOFError, ConnectionError), listener.accept() as trainer:
                while number := trainer.recv():  # The trainer has paused.
                    try:
                        policy = policy or pagewell.attach("policy", timeout=PATIENCE)  # No copy is made.
                    except RuntimeError as error:
                        print(f"the trainer has gone: {error}", file=sys.stderr)
                        raise EOFError from None
                    sampler = sampler or Sampler(setup)  # Not earlier: a trainer might be using the budget.
                    pagewell.resume(timeout=PATIENCE)
                    sampler.model.load_state_dict(policy)
                    answer = sampler.sample(seed=number)
                    if setup.pausing:
                        pagewell.pause()
                    trainer.send(answer | {"number": number, "peak": pagewell.stats(setup.device).peak_live_bytes})
                return


# The trainer


def answers(address: str, rounds: int) -> Iterator[dict[str, Any]]:
    """Asks the server for each round's samples. If there is no server, it waits for one and asks again."""
    number = 1
    while True:
        with contextlib.suppress(EOFError, ConnectionError, FileNotFoundError), Client(address) as server:
            while number <= rounds:
                server.send(number)
                yield server.recv()
                number += 1
            server.send(None)
            return
        time.sleep(0.1)


def learn(model: Any, optimizer: torch.optim.Optimizer, samples: torch.Tensor) -> float:
    """One step of REINFORCE, with a reward for even tokens."""
    inputs, chosen = samples[:, :-1], samples[:, 1:]
    likelihood = model(inputs, use_cache=False).logits.log_softmax(-1).gather(2, chosen[..., None])[..., 0]
    loss = -(torch.where(chosen % 2 == 0, 1.0, -1.0) * likelihood).mean()
    loss.backward()
    with pagewell.region("optimizer", retain=True):  # Its first step makes its state.
        optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def train(setup: Setup, address: str) -> None:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)  # So that two runs can be compared bit for bit.
    torch.manual_seed(0)
    model = make_model(setup)  # In no region, since the server reads it during a pause. Load a checkpoint here.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    with pagewell.publish("policy", model.state_dict()):
        for answer in answers(address, setup.rounds):  # The server has paused.
            pagewell.resume(timeout=PATIENCE)
            loss = learn(model, optimizer, torch.tensor(answer["samples"], device=setup.device))
            print(f"round {answer['number']}: log-likelihood {answer['likelihood']}, loss {loss}", flush=True)
            if setup.pausing:
                pagewell.pause()
    peak = pagewell.stats(setup.device).peak_live_bytes
    print(f"the trainer needed {peak // MIB} MiB and the server {answer['peak'] // MIB} MiB", flush=True)


# Starting them

ROLES = {"trainer": train, "server": serve}


def supervise(setup: Setup, address: str) -> None:
    """Forks both sides, which then share this process's budget, and restarts one that is killed."""
    running = {}

    def start(role: str) -> None:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=ROLES[role], args=(setup, address), name=role, daemon=True)
        process.start()
        running[process.sentinel] = process
        print(f"the {role} is pid {process.pid}", flush=True)

    for role in ROLES:
        start(role)
    finished = False
    while running:
        if finished and not wait(running, LAST_WORDS):  # Restarted after the last round, it has nobody to meet.
            next(iter(running.values())).kill()
        process = running.pop(wait(running)[0])
        process.join()
        if process.exitcode == 0:
            finished = True
        elif process.exitcode not in (-signal.SIGKILL, -signal.SIGTERM):
            sys.exit(f"the {process.name} failed with status {process.exitcode}")
        elif not finished:
            start(process.name)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SETUPS, help="cpu is a small version; by default a GPU if there is one")
    parser.add_argument("--budget", default=os.environ.get("PAGEWELL_BUDGET"), help="for both sides together")
    parser.add_argument("--rounds", type=int, default=Setup.rounds, help="turns that each side takes")
    parser.add_argument("--no-pause", action="store_true", help="keep both in memory, with no budget, to compare")
    parser.add_argument("--role", choices=ROLES, help="run one side alone, as in a container of its own")
    parser.add_argument("--socket", help="the path at which the two sides meet")
    args = parser.parse_args(argv)
    if args.rounds < 1 or (args.role and not args.socket):
        parser.error("it takes at least one round, and --role needs --socket")
    setup = SETUPS[args.device or ("cuda" if torch.cuda.device_count() else "cpu")]
    setup = dataclasses.replace(
        setup, budget=args.budget or setup.budget, rounds=args.rounds, pausing=not args.no_pause
    )

    pagewell.install(setup.device, budget=setup.budget if setup.pausing else None)
    if args.role:
        ROLES[args.role](setup, args.socket)
        return
    if setup.pausing:
        print(f"the budget is {setup.budget}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        supervise(setup, args.socket or f"{folder}/socket")


if __name__ == "__main__":
    signal.signal(signal.SIGINT, lambda *_: sys.exit(130))  # Ctrl-C ends all three processes with no traceback.
    main()
