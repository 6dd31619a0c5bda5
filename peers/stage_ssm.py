"""Builds a folder from which ssm_peers.py can time vLLM's and FlashInfer's Mamba2 kernels,
without either package being installed.

    python3 stage_ssm.py DEST WHEEL_CACHE              # needs pip and a network
    cd DEST && python3 ssm_peers.py --out ssm.json     # needs the GPU

The kernels and their Python wrappers are copied unchanged from the wheels. The surrounding
framework is replaced by the stubs below, and FlashInfer's build is spared some instantiations that
are never launched. DEST holds the peers' code: keep it out of version control.

The GPU machine needs torch, triton, numpy, packaging, jinja2, filelock, ninja and nvcc.
"""

import re

from staging import FLASHINFER_DATA, copy_scripts, dest, extract, fetch, stage_flashinfer, stub

# ---------------------------------------------------------------------- vLLM
ops = "vllm/model_executor/layers/mamba/ops"
extract(
    fetch("vllm", "0.35.0"),
    *(
        f"{ops}/{module}.py"
        for module in [
            "causal_conv1d",
            "gather_initial_states",
            "layernorm_gated",
            "mamba_ssm",
            "replayssm_config",
            "selective_state_update_replayssm_*",
            "ssd_bmm",
            "ssd_chunk_*",
            "ssd_combined",
            "ssd_state_passing",
            "triton_helpers",
        ]
    ),
    f"{ops}/configs/selective_state_update/*NVIDIA_H*.json",
    "vllm/triton_utils/allocation.py",
    "vllm/triton_utils/tensor_descriptor.py",
    "vllm/v1/worker/gpu/model_states/recoverssm.py",
)
stub("vllm/__init__.py")
stub("vllm/envs.py", "VLLM_TUNED_CONFIG_FOLDER = None\nVLLM_TRITON_USE_TD = None\n")
stub(
    "vllm/logger.py",
    """
class _Logger:
    def info_once(self, *args, **kwargs): pass
    def warning_once(self, message, *args, **kwargs): print(message % args)

def init_logger(name): return _Logger()
""",
)
stub(
    "vllm/platforms.py",
    """
import torch

def _capability():
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
    return 10 * major + minor

class _Cuda:
    def is_cuda(self): return True
    def is_cpu(self): return False
    def is_rocm(self): return False
    def is_xpu(self): return False
    def is_arch_support_pdl(self): return _capability() >= 90
    def is_device_capability(self, value): return _capability() == value
    def is_device_capability_family(self, value): return _capability() // 10 == value // 10

current_platform = _Cuda()
""",
)
stub(
    "vllm/triton_utils/__init__.py",
    """
import triton
import triton.language as tl

from .tensor_descriptor import tensor_descriptor_compatible, use_tensor_descriptor

HAS_TRITON = True
""",
)
stub(
    "vllm/utils/platform_utils.py",
    """
import torch

def get_device_name_as_file_name():
    return "_".join(torch.cuda.get_device_name().split()) if torch.cuda.is_available() else "cpu"
""",
)
stub("vllm/v1/attention/backends/utils.py", "PAD_SLOT_ID = -1\nNULL_BLOCK_ID = 0\n")
stub("vllm/v1/attention/backends/recoverssm_metadata.py", "class RecoverSSMMetadata: pass\n")
stub("vllm/v1/worker/utils.py", "AttentionGroup = groups_with_metadata_builders = object\n")

# ---------------------------------------------------------------- FlashInfer
stage_flashinfer(
    modules=[
        "jit/mamba/__init__",
        "jit/mamba/checkpointing_ssu",
        "jit/mamba/selective_state_update",
        "jit/mamba/seq_chunk_cumsum",
        "mamba/checkpointing_ssu",
        "mamba/selective_state_update",
    ],
    sources=[
        "csrc/checkpointing_ssu*",
        "csrc/selective_state_update*",
        "csrc/flashinfer_mamba_binding.cu",
    ],
    roots=[],
)
# checkpointing_ssu takes minutes to build. Drop the file that compiles it all a
# second time, and the host's branches to the varlen and no-softplus kernels.
stub(f"{FLASHINFER_DATA}/csrc/checkpointing_ssu_kernel_inst.cu")
launcher = dest / FLASHINFER_DATA / "include/flashinfer/mamba/launch_checkpointing_ssu.cuh"
text, count = re.subn(
    r"launch\w*\.template operator\(\)<(D_SPLIT, true|HEADS_PER_CTA, PNW, false)>\(\);",
    'FLASHINFER_CHECK(false, "left out by stage_ssm.py");',
    launcher.read_text(encoding="utf-8"),
)
assert count == 2, "FlashInfer's launcher has changed"
launcher.write_text(text, encoding="utf-8")

stub(
    "flashinfer/api_logging.py",
    """
def flashinfer_api(function=None, **kwargs):
    return function if function is not None else (lambda f: f)
""",
)
stub(
    "flashinfer/utils.py",
    """
import torch

get_compute_capability = torch.cuda.get_device_capability

def register_custom_op(*args, **kwargs): return lambda f: f
def register_fake_op(*args, **kwargs): return lambda f: f
""",
)
stub(
    "flashinfer/autotuner.py",
    '''
"""Runs whichever tactic the caller put in AutoTuner.tactic; -1 is FlashInfer's default."""

class _Inert:
    def __init__(self, *args, **kwargs): pass

ConstraintSpec = DynamicTensorSpec = OptimizationProfile = TuningConfig = _Inert
autotuner_initializer_empty = autotuner_initializer_ones = None

class TunableRunner:
    def __call__(self, inputs, **kwargs): return self.forward(inputs, **kwargs)

class AutoTuner:
    tactic = -1

    @classmethod
    def get(cls): return cls()

    def choose_one(self, name, runners, config, inputs): return runners[0], self.tactic
''',
)
stub(
    "flashinfer/fused_moe/utils.py",
    "get_hybrid_num_tokens_buckets = map_to_hybrid_bucket_uncapped = None\n",
)
stub("flashinfer/trace/templates/mamba.py", "selective_state_update_trace = None\n")

copy_scripts("ssm")
