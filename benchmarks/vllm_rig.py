"""Starts a real vLLM with no network and none of its compiled kernels, for the benchmarks and the GPU tests.

tests/slim_vllm builds such a vLLM. A full one works too.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "TORCHINDUCTOR_DETERMINISTIC": "1",  # Kernels that are chosen by timing differ in their last bits.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
MODES = {
    "eager": {"mode": 0, "cudagraph_mode": "NONE"},
    "graphs": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1, 2, 4, 8]},
    "compiled": {
        "mode": 3,
        "cudagraph_mode": "FULL_AND_PIECEWISE",
        "cudagraph_capture_sizes": [1, 2, 4, 8],
        "inductor_compile_config": {"combo_kernels": False, "benchmark_combo_kernel": False},
    },
}
SMALL = {"width": 1024, "inner": 4096, "layers": 4, "kv_heads": 8, "vocabulary": 8192}
LLAMA_8B = {"width": 4096, "inner": 14336, "layers": 32, "kv_heads": 8, "vocabulary": 128256}
HEAD = 128
PROMPTS = [{"prompt_token_ids": [(7 * i + 131 * n) % 8000 for i in range(5 + 40 * n)]} for n in range(6)]


def shapes(width: int, inner: int, layers: int, kv_heads: int, vocabulary: int) -> dict[str, tuple[int, ...]]:
    """A Llama's weights, by their names in a checkpoint."""
    layer = {f"self_attn.{name}_proj": (width, width) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (kv_heads * HEAD, width) for name in "kv"}
    layer |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    found = {"model.embed_tokens": (vocabulary, width), "lm_head": (vocabulary, width), "model.norm": (width,)}
    found |= {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in found.items()}


def write_config(folder: Path, width: int, inner: int, layers: int, kv_heads: int, vocabulary: int) -> None:
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": width // HEAD,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 2048,
    }
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))


def write_small_model(folder: Path) -> None:
    """vLLM's dummy weights are so small that lost ones might give the same tokens."""
    import torch
    from safetensors.torch import save_file

    write_config(folder, **SMALL)
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) * 0.04 + (len(shape) == 1) for name, shape in shapes(**SMALL).items()}
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, folder / "model.safetensors")


def options(mode: str) -> dict[str, Any]:
    """Arguments of `LLM` that keep to Triton's and PyTorch's kernels."""
    return {
        "skip_tokenizer_init": True,
        "max_model_len": 1024,
        "max_num_seqs": 8,
        "gpu_memory_utilization": 0.03,
        "kv_cache_memory_bytes": 256 << 20,
        "enable_prefix_caching": False,
        "attention_backend": "TRITON_ATTN",
        "compilation_config": MODES[mode] | {"custom_ops": ["none"]},
        "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
        "enforce_eager": mode == "eager",
    }


def start(folder: Path, mode: str, *, separate: bool = False, **more: Any) -> Any:
    os.environ.update(ENVIRONMENT, VLLM_ENABLE_V1_MULTIPROCESSING=str(int(separate)))
    from vllm import LLM

    return LLM(str(folder), **options(mode) | more)


def digest(llm: Any, tokens: int = 32) -> str:
    """Of the tokens and log-probabilities of two batches."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)
    batches = [llm.generate(PROMPTS[:1], sampling, use_tqdm=False)]
    llm.sleep(0)  # It holds the scheduler, so that the batch does not depend on when each request arrives.
    llm.enqueue(PROMPTS[1:], sampling, use_tqdm=False)
    llm.wake_up(["scheduling"])
    batches.append(llm.wait_for_completion(use_tqdm=False))
    outputs = [request.outputs[0] for batch in batches for request in batch]
    return hashlib.sha256(repr([(list(one.token_ids), one.cumulative_logprob) for one in outputs]).encode()).hexdigest()
