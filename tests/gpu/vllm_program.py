"""A user's program for vLLM, which knows nothing of pagewell. It writes the digest of each generation to a file."""

import argparse
import json
from pathlib import Path

import vllm_rig


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--mode", default="graphs")
    parser.add_argument("--separate", action="store_true")
    parser.add_argument("--cycles", type=int, default=0, help="of sleep, at each level")
    parser.add_argument("--options", type=json.loads, default={})
    args = parser.parse_args()
    llm = vllm_rig.start(
        args.model, args.mode, separate=args.separate, enable_sleep_mode=args.cycles > 0, **args.options
    )
    digests = [vllm_rig.digest(llm, 8)]
    for level in (1, 2) * args.cycles:
        llm.sleep(level)
        llm.wake_up(["weights"])
        if level == 2:
            llm.collective_rpc("reload_weights")
        llm.wake_up()
        digests.append(vllm_rig.digest(llm, 8))
    args.output.write_text(json.dumps(digests))


if __name__ == "__main__":
    main()
