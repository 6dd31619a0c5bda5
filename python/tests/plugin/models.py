"""Small models' configs, and layers with the same random weights whatever their class."""

import contextlib
import json
import tempfile
from pathlib import Path

import torch
from vllm.config import (
    CacheConfig,
    MambaConfig,
    ModelConfig,
    ParallelConfig,
    SpeculativeConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import (
    destroy_distributed_environment,
    destroy_model_parallel,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops import ssu_dispatch
from vllm.model_executor.models import registry
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

HIDDEN, HEADS, HEADDIM, DSTATE, WIDTH = 256, 8, 64, 128, 4
INNER = HEADS * HEADDIM

_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 128}
_GRANITE_NAMES = {
    "mamba_n_heads": HEADS,
    "mamba_d_head": HEADDIM,
    "mamba_d_state": DSTATE,
    "mamba_n_groups": 1,
    "mamba_expand": 2,
}
MODELS = {
    "Mamba2ForCausalLM": {
        "model_type": "mamba2",
        "num_heads": HEADS,
        "head_dim": HEADDIM,
        "state_size": DSTATE,
        "n_groups": 1,
    },
    "NemotronHForCausalLM": _ATTENTION
    | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M*",
        "head_dim": 64,
        "mamba_num_heads": HEADS,
        "mamba_head_dim": HEADDIM,
        "ssm_state_size": DSTATE,
        "n_groups": 2,
        "chunk_size": 32,
    },
    "GraniteMoeHybridForCausalLM": _ATTENTION
    | _GRANITE_NAMES
    | {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"],
        "attention_multiplier": 128**-0.5,
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
    },
    "FalconH1ForCausalLM": _ATTENTION
    | _GRANITE_NAMES
    | {"model_type": "falcon_h1", "mamba_d_ssm": INNER, "head_dim": 64},
    "Zamba2ForCausalLM": _ATTENTION
    | {
        "model_type": "zamba2",
        "layers_block_type": ["mamba", "hybrid"],
        "n_mamba_heads": HEADS,
        "mamba_d_state": DSTATE,
    },
}
_QWEN = _ATTENTION | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_KDA = {"num_heads": 2, "head_dim": 128, "short_conv_kernel_size": WIDTH}
_KDA |= {"kda_layers": [1], "full_attn_layers": [2]}
_KIMI = _ATTENTION | {"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"]}
DELTA_MODELS = {
    "Qwen3_5ForCausalLM": _QWEN | {"model_type": "qwen3_5_text"},
    "Qwen3NextForCausalLM": _QWEN
    | {"model_type": "qwen3_next", "linear_allow_neg_eigval": True, "output_gate_type": "sigmoid"},
    "KimiLinear": _KIMI | {"linear_attn_config": _KDA},
    "KimiK3": _KIMI
    | {"linear_attn_config": _KDA | {"gate_lower_bound": -5.0, "use_full_rank_gate": True}},
}

_folders = tempfile.TemporaryDirectory()
# It would import vLLM again for each architecture, only to keep CUDA from starting here.
registry._run_in_subprocess = lambda inspect: inspect()


def make_config(
    architecture="NemotronHForCausalLM",
    dtype="bfloat16",
    drafts=0,
    state=None,
    ranks=1,
    is_stochastic=False,
    **cache,
):
    folder = Path(_folders.name, architecture)
    folder.mkdir(exist_ok=True)
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "vocab_size": 64}
    fields = sizes | {"architectures": [architecture]} | (MODELS | DELTA_MODELS)[architecture]
    (folder / "config.json").write_text(json.dumps(fields))
    model = ModelConfig(
        str(folder), dtype=dtype, max_model_len=256, enforce_eager=True, skip_tokenizer_init=True
    )
    parallel = ParallelConfig(tensor_parallel_size=ranks, distributed_executor_backend="uni")
    speculation = drafts and SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=drafts,
        target_model_config=model,
        target_parallel_config=parallel,
    )
    config = VllmConfig(
        model_config=model,
        cache_config=CacheConfig(enable_prefix_caching=False, **cache),
        parallel_config=parallel,
        speculative_config=speculation or None,
        additional_config={"ferromamba": {"state": state}} if state else {},
    )
    # Its check wants a GPU.
    config.mamba_config.enable_stochastic_rounding = is_stochastic
    return config


@contextlib.contextmanager
def building(config):
    load_general_plugins()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield


def join_ranks(rank, ranks, folder):
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
        initialize_model_parallel(ranks)
    ssu_dispatch._mamba_ssu_backend = ssu_dispatch.TritonSSUBackend(MambaConfig())


def leave_ranks():
    destroy_model_parallel()
    destroy_distributed_environment()


class StockMixer(MambaMixer2):
    """A plug-in does not replace a subclass."""


def make_mixer(config, kind=MambaMixer2, groups=2, has_norm=True, state=(HEADS, HEADDIM, DSTATE)):
    """Each rank draws all the weights, and vLLM's loaders take its share."""
    (heads, headdim, dstate), inner = state, state[0] * state[1]
    with building(config):
        layer = kind(
            *(HIDDEN, dstate, WIDTH, inner, True, False, groups, heads, headdim),
            use_rms_norm=has_norm,
            model_config=config.model_config,
            cache_config=config.cache_config,
            prefix="layers.0.mixer",
        )
    channels = inner + 2 * groups * dstate
    # Each weight's shape, mean and deviation. A is about -0.1, so that a state lasts.
    draws = {
        "A": ((heads,), -2.3, 0.5),
        "D": ((heads,), 1, 0.3),
        "dt_bias": ((heads,), -1, 0.3),
        "conv1d.weight": ((channels, 1, WIDTH), 0, 0.5),
        "conv1d.bias": ((channels,), 0, 0.3),
        "in_proj.weight": ((inner + channels + heads, HIDDEN), 0, HIDDEN**-0.5),
        "out_proj.weight": ((HIDDEN, inner), 0, inner**-0.5),
        "norm.weight": ((inner,), 1, 0.3),
    }
    for name, parameter in layer.named_parameters():
        shape, mean, deviation = draws[name]
        generator = torch.Generator().manual_seed(list(draws).index(name))
        values = torch.normal(mean, deviation, shape, generator=generator).bfloat16().float()
        with torch.no_grad():
            parameter.weight_loader(parameter, values)
    return layer
