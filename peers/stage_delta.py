"""Builds a folder from which delta_peers.py can time the peers' gated delta rule kernels.

    python3 stage_delta.py DEST WHEEL_CACHE                # needs pip, g++, binutils and a network
    cd DEST && python3 delta_peers.py --out delta.json     # needs the GPU and nvcc

vLLM's and fla's kernels and wrappers are copied unchanged, over the stubs below. The other peers'
come from stage_delta_plans.py, in an environment of several gigabytes that stays in WHEEL_CACHE.
DEST holds the peers' code: keep it out of version control.
"""

import subprocess
import sys
from pathlib import Path

from fatbins import keep_sm90
from staging import cache, copy_scripts, dest, extract, fetch, stage_tvm_ffi, stub

COMPILERS = """
torch==2.11.0 tilelang==0.1.12 nvidia-cutlass-dsl[cu13]==4.8.0
einops nvidia-ml-py packaging portalocker requests tabulate
""".split()
# The one function that FlashInfer's kernels need from their compiler's large runtime library.
ERROR_HOOK = """
#include <stdio.h>
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
void CuteDSLRT_TVMFFISetRaisedCudaError(const char *context, int code) {
    char message[256];
    snprintf(message, sizeof message, "%s: CUDA error %d", context, code);
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", message);
}
"""

VLLM_STUBS = {
    "__init__": "",
    "envs": "VLLM_TRITON_JIT_WARMUP_NUM_THREADS = 1\n",
    "platforms": """
from types import SimpleNamespace

import torch

class _Hopper:
    device_type = "cuda"
    def is_cuda(self): return True
    def is_cuda_alike(self): return True
    def is_rocm(self): return False
    def is_arch_support_pdl(self): return torch.cuda.is_available()
    def get_device_name(self, device_id=0): return "NVIDIA H100"
    def get_device_capability(self, device_id=0): return SimpleNamespace(major=9, minor=0)
    def has_device_capability(self, value, device_id=0): return value <= 90
    def is_device_capability(self, value, device_id=0): return value == 90
    def is_device_capability_family(self, value, device_id=0): return value // 10 == 9

current_platform = _Hopper()
""",
    "triton_utils": """
import triton
import triton.language as tl
import triton.language.extra.libdevice as tldevice

HAS_TRITON = True
""",
    "utils/platform_utils": """
import torch

def cuda_get_device_properties(device, names, init_cuda=False):
    return tuple(getattr(torch.cuda.get_device_properties(device), name) for name in names)

def num_compute_units(device_id=0):
    return torch.cuda.get_device_properties(device_id).multi_processor_count
""",
    "utils/gpu_sync_debug": "from contextlib import nullcontext as gpu_sync_allowed\n",
    "utils/torch_utils": "def async_tensor_h2d(data, device, dtype): return data.to(device, dtype)\n",
    "v1/attention/backends/utils": "NULL_BLOCK_ID = 0\n",
    "model_executor/layers/mamba/mamba_utils": "is_conv_state_dim_first = bool\n",
    "models/kimi_k3/nvidia/recoverssm/kernels": "cute_recoverssm_commit = None  # sm_100 only\n",
}


vllm, kimi = fetch("vllm", "0.35.0"), "vllm/models/kimi_k3/nvidia/ops"
ops = ("gather_initial_states", "scatter_states", "replayssm_config")
extract(
    vllm,
    *(f"vllm/model_executor/layers/mamba/ops/{name}.py" for name in ops),
    *(f"{kimi}/recoverssm.py", f"{kimi}/third_party/kda/*.py"),
    "vllm/third_party/flash_linear_attention/ops/[!_]*.py",
    "vllm/model_executor/warmup/jit_warmup*.py",
    "vllm/utils/math_utils.py",
)
for name, text in VLLM_STUBS.items():
    stub(f"vllm/{name}.py", text)
for name, member in (("_C", "_C_stable_libtorch"), ("_flashkda_C", "_flashkda_C")):
    (dest / f"{name}.so").write_bytes(vllm.read(f"vllm/{member}.abi3.so"))
subprocess.check_call(["strip", dest / "_C.so"])
keep_sm90(dest / "_C.so", lambda name: b"gdn" in name.lower() or b"kda" in name.lower())

extract(fetch("fla-core", "0.6.2"), "fla/*.py")
stub("fla/ops/__init__.py")
stage_tvm_ffi()
command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", str(dest / "error_hook.so")]
subprocess.run(command, input=ERROR_HOOK, text=True, check=True)
copy_scripts("delta")

environment = cache / "delta-environment"
subprocess.check_call([sys.executable, "-m", "venv", environment])
python = environment / "bin/python"
subprocess.check_call([python, "-m", "pip", "install", "--quiet", "--no-compile", *COMPILERS])
subprocess.check_call([python, "-B", Path(__file__).with_name("stage_delta_plans.py"), dest, cache])
