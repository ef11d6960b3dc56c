"""Serves the model in the folder `model`, with graphs."""

from pathlib import Path

import rounds
import vllm_rig

llm = vllm_rig.start(
    Path("model"), "graphs", kv_cache_memory_bytes=rounds.gibibytes() << 30, gpu_memory_utilization=0.01
)
rounds.repeat(lambda: vllm_rig.digest(llm))
