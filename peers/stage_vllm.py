"""Builds a folder from which the whole vLLM engine runs, on a Hopper machine with PyTorch alone.

    python3 stage_vllm.py DEST WHEEL_CACHE    # needs pip, binutils, zstd and a network

No line of vLLM's Python is changed. Its libraries keep their host code, and the kernels that the
models in vllm_models.py can reach. That is the peers' code: keep it out of version control.
"""

import re
import subprocess
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from fatbins import keep_sm90
from staging import copy_scripts, dest, fetch, stub

# What the engine imports that a machine with PyTorch, Triton and transformers lacks.
DEPENDENCIES = """
annotated-types==0.8.0 cachetools==8.0.5 cbor2==6.3.0 compressed-tensors==0.20.1 fastapi==0.136.3
httpx2==2.18.2 jiter==0.21.0 loguru==0.7.3 msgspec==0.23.0 openai==3.76.1 orjson==3.13.0
partial-json-parser==0.2.1.1.post7 pybase64==1.5.4 pydantic==2.14.4 pydantic-core==2.50.5
pyzmq==27.3.0 sniffio==1.3.1 starlette==1.11.2 typing-extensions==4.16.0 typing-inspection==0.4.5
""".split()
# Grammars and chat formats, which are imported but play no part in generating from token ids.
STUBBED = (
    "llguidance.py",
    "openai_harmony.py",
    "xgrammar/__init__.py",
    "xgrammar/openai_tool_call_schema.py",
    "xgrammar/structural_tag.py",
)
STUB = """
class Absent(type):
    def __getattr__(cls, name):
        return __getattr__(name)

    def __call__(cls, *args, **kwargs):
        raise RuntimeError(f"{__name__} was not staged")

    def __get_pydantic_core_schema__(cls, *args):
        return {"type": "any"}


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return Absent(name, (), {})
"""
LEFT_OUT = (
    "*.so",
    "*/RECORD",
    "vllm/vllm-rs",
    "vllm/entrypoints/serve/instrumentator/static/*",
    "vllm/benchmarks/*",
    "vllm/models/*/amd/*",
    "vllm/models/*/xpu/*",
    "vllm/models/minimax_m3/*",
    "vllm/third_party/fmha_sm100/*",
    "vllm/third_party/tml_fa4/*",
    "vllm/vllm_flash_attn/cute/*",
    "*/fused_moe/configs/*",
)


def is_core_kernel(name: bytes) -> bool:
    others = rb"marlin|gptq|machete|hadacore|minimax|inkling|muse_spark|fp32_router|hy_v4|Empty"
    return not re.search(others, name)


def is_attention_kernel(name: bytes) -> bool:
    """bf16 heads of 128 or 256, with no soft cap."""
    forward = rb"Li(128|256)ENS_10bfloat16_tEfNS_4arch4Sm90ELb.ELb.ELb0E"
    return b"FlashAttnFwdSm90" not in name or bool(re.search(forward, name))


LIBRARIES: dict[str, Callable[[bytes], bool]] = {
    "vllm/_C_stable_libtorch.abi3.so": is_core_kernel,
    "vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so": is_attention_kernel,
}


wheel = fetch("vllm", "0.35.0")
wheel.extractall(dest, [n for n in wheel.namelist() if not any(fnmatch(n, o) for o in LEFT_OUT)])
for name, is_wanted in LIBRARIES.items():
    library = Path(wheel.extract(name, dest))
    subprocess.check_call(["strip", library])
    keep_sm90(library, is_wanted)
subprocess.check_call(
    ["strip", wheel.extract("vllm/third_party/deep_gemm/_C_extension.abi3.so", dest)]
)
for requirement in DEPENDENCIES:
    fetch(*requirement.split("==")).extractall(dest)
for name in STUBBED:
    stub(name, STUB)
copy_scripts("vllm")
