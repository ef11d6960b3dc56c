"""Trains a small Llama with random weights on batches of varying length, and prints its figures as JSON.

An ordinary PyTorch program: it knows nothing of pagewell.
"""

import argparse
import json
import os
import random
import resource
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, required=True)
    steps = parser.parse_args().steps

    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    layers, hidden, batch, longest = (6, 512, 8, 1024) if on_gpu else (2, 128, 2, 512)
    if not on_gpu:
        torch.set_num_threads(1)  # On a busy machine, threads that wait for each other would swamp the times.

    # So that the losses of two runs can be compared bit for bit.
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.manual_seed(0)
    lengths = random.Random(0)

    config = LlamaConfig(
        vocab_size=16000,
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
    )
    with torch.device(device):
        model = LlamaForCausalLM(config)  # type: ignore[no-untyped-call]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        # Counting sequences, which the model learns in a few steps.
        first = torch.randint(100, (batch, 1), device=device)
        ids = (first + torch.arange(lengths.randint(longest // 8, longest), device=device)) % 100
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)

    figures = {
        "device": torch.cuda.get_device_name() if on_gpu else "CPU",
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "losses": losses,
        "seconds": sum(seconds[1:]),
    }
    if on_gpu:
        stats = torch.cuda.memory_stats()
        figures |= {"live": stats["requested_bytes.all.peak"], "held": stats["reserved_bytes.all.peak"]}
    else:
        figures["resident"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
