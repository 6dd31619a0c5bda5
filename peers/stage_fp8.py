"""Builds a folder from which fp8_peers.py can time DeepGEMM's, vLLM's and FlashInfer's kernels.

    python3 stage_fp8.py DEST WHEEL_CACHE              # needs pip, binutils and a network
    cd DEST && python3 fp8_peers.py --out fp8.json     # needs the GPU

DEST gets DeepGEMM, vLLM's CUDA ops cut down to their sm_90 machine code, the vLLM Python
definitions that the benchmark calls, over a few import stubs, and the sources of FlashInfer's two
Hopper GEMMs. That is the peers' code: keep it out of version control.
"""

import ast
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from fatbins import keep_sm90
from staging import copy_scripts, dest, fetch, stage_flashinfer

wheel = fetch("vllm", "0.35.0")

QUANT = "vllm/model_executor/layers/quantization/"
DEEP_GEMM = "vllm/third_party/deep_gemm/"

# Top-level definitions copied unchanged into vllm_fp8.py, in this order.
DEFINITIONS = {
    "vllm/utils/math_utils.py": "cdiv",
    "vllm/utils/deep_gemm.py": "_align get_tma_aligned_size",
    QUANT + "utils/quant_utils.py": """get_fp8_min_max _GroupShape GroupShape
        GroupShape.PER_TENSOR GroupShape.PER_TOKEN _normalize_quant_group_shape
        group_broadcast prep_scale_for_group_broadcast""",
    "vllm/_custom_ops.py": """scaled_fp8_quant cutlass_scaled_mm rms_norm_per_block_quant
        rms_norm_dynamic_per_token_quant silu_and_mul_per_block_quant""",
    QUANT + "utils/fp8_utils.py": """_per_token_group_quant_fp8 per_token_group_quant_fp8
        _per_token_group_quant_fp8_colmajor _w8a8_triton_block_scaled_mm
        get_w8a8_block_fp8_configs w8a8_triton_block_scaled_mm""",
    QUANT + "input_quant_fp8.py": "_FP8_DTYPE _FP8_MIN _FP8_MIN_SCALING_FACTOR QuantFP8",
}

STUBS = """\
import functools, json, logging, os, sys, types
from typing import Any, ClassVar, NamedTuple

import torch, triton
import torch.nn.functional as F
import triton.language as tl

ops = sys.modules[__name__]
logger = logging.getLogger(__name__)
envs = types.SimpleNamespace(VLLM_BATCH_INVARIANT=False)
rocm_aiter_ops = types.SimpleNamespace(is_linear_fp8_enabled=bool)
is_deep_gemm_e8m0_used = is_deep_gemm_supported = bool
sys.modules["vllm.model_executor.layers.quantization.utils"] = types.SimpleNamespace(fp8_utils=ops)


class current_platform:
    use_cuda_ops = True  # False sends per_token_group_quant_fp8 to its Triton kernel.
    is_rocm = is_xpu = is_fp8_fnuz = bool
    is_cuda_alike = classmethod(lambda cls: cls.use_cuda_ops)
    fp8_dtype = staticmethod(lambda: torch.float8_e4m3fn)


class CustomOp:
    register = staticmethod(lambda name: lambda cls: cls)

    def __init__(self, compile_native):
        pass


def get_device_name_as_file_name():
    return torch.cuda.get_device_name().replace(" ", "_")
"""


def extract(member: str, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(wheel.read(member))
    return path


def definitions(member: str, names: str) -> Iterator[str]:
    source = wheel.read(member).decode()
    lines, missing = source.split("\n"), set(names.split())
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign):
            name, first = ast.unparse(node.targets[0]).strip("(").split(",")[0], node.lineno
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            name, first = node.name, min(n.lineno for n in [node, *node.decorator_list])
        else:
            continue
        if name in missing:
            missing.remove(name)
            yield "\n".join(lines[first - 1 : node.end_lineno])
    if missing:
        sys.exit(f"{member} does not define {sorted(missing)}")


for member in wheel.namelist():
    if member.startswith(DEEP_GEMM) and not member.endswith("/"):
        extract(member, dest / "deep_gemm" / member.removeprefix(DEEP_GEMM))
    elif member.startswith(QUANT + "utils/configs/") and re.search("NVIDIA_H[12]00.*fp8", member):
        extract(member, dest / "configs" / Path(member).name)

cuda_ops = extract("vllm/_C_stable_libtorch.abi3.so", dest / "vllm_ops.so")
subprocess.check_call(["strip", cuda_ops, dest / "deep_gemm/_C_extension.abi3.so"])
keep_sm90(cuda_ops)

parts = [STUBS, *(d for item in DEFINITIONS.items() for d in definitions(*item))]
(dest / "vllm_fp8.py").write_text("\n\n\n".join(parts) + "\n")

TRTLLM = "csrc/nv_internal/tensorrt_llm"
stage_flashinfer(
    modules=["jit/gemm/fp8_blockscale"],
    sources=[
        "csrc/fp8_blockscale_gemm_sm90_binding.cu",
        "csrc/fp8bs_gemm_decodem_sm90*.cu",
        "csrc/fused_moe/cutlass_backend/deepgemm_jit_setup.cu",
        "csrc/nv_internal/cpp/common/*",
        f"{TRTLLM}/deep_gemm/*",
        f"{TRTLLM}/kernels/cutlass_kernels/fp8_blockscale_gemm/*.cu",
    ],
    roots=[
        "csrc/nv_internal",
        "csrc/nv_internal/include",
        f"{TRTLLM}/cutlass_extensions/include",
        f"{TRTLLM}/kernels/cutlass_kernels",
        f"{TRTLLM}/kernels/cutlass_kernels/include",
        "cutlass/tools/util/include",
        "cccl/cub",
        "cccl/thrust",
    ],
)
copy_scripts("fp8")
