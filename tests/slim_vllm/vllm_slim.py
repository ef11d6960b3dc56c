"""Builds a vLLM without its large libraries: `python vllm_slim.py OUT.tar.xz [PYTHON_VERSION]`.

Unpack it and put the folder on PYTHONPATH. It expects PyTorch 2.11 with Triton, torchvision, transformers 5 and
what EXPECTED lists.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VLLM = "vllm==0.26.0"  # The last release for PyTorch 2.11.
PACKED = [
    "pydantic==2.14.4",
    "pydantic-core==2.50.5",
    "annotated-types",
    "typing-inspection",
    "cachetools",
    "blake3",
    "pyzmq",
    "msgspec",
    "pybase64",
    "cbor2",
    "openai",
    "httpx2",
    "httpcore2",
    "truststore",
    "openai-harmony",
    "distro",
    "sniffio",
    "jiter",
    "fastapi==0.136.0",
    "starlette",
    "partial-json-parser",
]
EXPECTED = [
    "aiohttp",
    "cloudpickle",
    "einops",
    "numba",
    "pillow",
    "prometheus-client",
    "psutil",
    "py-cpuinfo",
    "requests",
    "uvloop",
]
GRAMMARS = {"llguidance": "LLMatcher = LLTokenizer", "xgrammar": "GrammarMatcher = CompiledGrammar"}  # Only in hints.
KEPT = re.compile(r"\.py$|dist-info/|cumem_allocator|spinloop")
DROPPED = re.compile(r"third_party/(deep_gemm|fmha_sm100)|vllm_flash_attn/cute/|RECORD$")
SCHEMA = re.compile(rb"(?<=\0)[\w.]+\([ -~]*\) *-> *[ -~]+")


def add_vllm(wheel, site):
    wheel.extractall(site, [name for name in wheel.namelist() if KEPT.search(name) and not DROPPED.search(name)])
    schemas = SCHEMA.findall(wheel.read("vllm/_C_stable_libtorch.abi3.so"))
    (site / "vllm/schemas.txt").write_bytes(b"\n".join({s.split(b"(")[0]: s for s in schemas}.values()))
    shutil.copy(Path(__file__).with_name("vllm_shim.py"), site / "vllm/_C_stable_libtorch.py")
    (site / "vllm/vllm_flash_attn/_vllm_fa2_C.py").touch()  # Its package must import, though nothing calls it.
    for name, kinds in GRAMMARS.items():
        (site / f"{name}.py").write_text(f"{kinds} = object\n")


def main(out, python):
    with tempfile.TemporaryDirectory() as scratch:
        wheels, site = Path(scratch, "wheels"), Path(scratch, "site")
        platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_26", "2014")]
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        subprocess.run([*download, f"--python-version={python}", *platforms, "-d", wheels, VLLM, *PACKED], check=True)
        for path in wheels.iterdir():
            with zipfile.ZipFile(path) as wheel:
                add_vllm(wheel, site) if path.name.startswith("vllm-") else wheel.extractall(site)
        subprocess.run(["tar", "-cJf", out, "-C", site, "."], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument("python", nargs="?", default="3.12")
    main(**vars(parser.parse_args()))
