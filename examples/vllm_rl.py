"""A trainer and vLLM take turns on one GPU, and hand over weights without a copy through the host.

    pagewell run -- python examples/vllm_rl.py MODEL

Each round vLLM samples and goes to sleep. The trainer learns from the samples and pauses its optimizer. vLLM then wakes
and loads the new weights from the trainer's own memory.
"""

import argparse
import json
import multiprocessing
import time
from multiprocessing.connection import Connection

import torch

import pagewell

PROMPTS = [list(range(10 * row + 1, 10 * row + 9)) for row in range(4)]
NEW_TOKENS = 24


def train(model_name: str, server: Connection) -> None:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    offer = pagewell.publish("policy", model.state_dict())
    while samples := server.recv():
        pagewell.resume()
        tokens = torch.tensor(samples, device="cuda")
        labels = tokens.clone()
        labels[:, :-NEW_TOKENS] = -100  # The prompts are not scored.
        loss = model(tokens, labels=labels).loss
        loss.backward()
        with offer.update() as version, pagewell.region("optimizer", retain=True):
            optimizer.step()
        optimizer.zero_grad()
        pagewell.pause("optimizer")
        server.send((version, -loss.item()))


def main() -> None:
    from vllm import LLM, SamplingParams

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--options", type=json.loads, default={}, help="more arguments of vLLM's LLM, as JSON")
    args = parser.parse_args()

    trainer, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=train, args=(args.model, theirs), daemon=True)
    process.start()
    theirs.close()
    options = {"gpu_memory_utilization": 0.5, "max_model_len": 1024} | args.options
    llm = LLM(args.model, enable_sleep_mode=True, weight_transfer_config={"backend": "pagewell"}, **options)
    llm.collective_rpc("init_weight_transfer_engine", args=({"names": ["policy"]},))
    sampling = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)

    for _ in range(args.rounds):
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in PROMPTS], sampling, use_tqdm=False)
        by_vllm = sum(result.outputs[0].cumulative_logprob for result in results) / (len(results) * NEW_TOKENS)
        llm.sleep(level=2)  # The weights are about to be replaced, so nothing large is saved.

        trainer.send([[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results])
        version, by_trainer = trainer.recv()
        if abs(by_vllm - by_trainer) > 0.05:
            raise SystemExit(f"vLLM and the trainer disagree on the samples: {by_vllm:.3f} and {by_trainer:.3f}")

        start = time.perf_counter()
        llm.wake_up(["weights"])
        llm.collective_rpc("start_weight_update")
        llm.collective_rpc("update_weights", args=({"version": version},))
        llm.collective_rpc("finish_weight_update")
        llm.wake_up()
        print(
            f"Log-probability {by_vllm:.3f} by vLLM and {by_trainer:.3f} by the trainer. "
            f"vLLM serves version {version} after {time.perf_counter() - start:.2f} s."
        )
    trainer.send(None)
    process.join()


if __name__ == "__main__":
    main()
