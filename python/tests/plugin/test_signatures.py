"""Switching from vLLM's function to ours is a changed import."""

import importlib
import inspect

import pytest
import vllm

import ferromamba

_MAMBA = "model_executor.layers.mamba.ops."
HOMES = {
    "_custom_ops": [
        *("cutlass_scaled_mm", "fused_add_rms_norm", "rms_norm", "rms_norm_per_block_quant"),
        *("rms_norm_dynamic_per_token_quant", "scaled_fp8_quant", "silu_and_mul_per_block_quant"),
    ],
    "model_executor.layers.quantization.utils.fp8_utils": [
        *("per_token_group_quant_fp8", "w8a8_triton_block_scaled_mm"),
    ],
    "third_party.flash_linear_attention.ops": [
        "fused_recurrent_gated_delta_rule_packed_decode",
        "fused_sigmoid_gating_delta_rule_update",
    ],
    "models.kimi_k3.nvidia.ops.third_party.kda": [
        *("fused_recurrent_kda", "fused_recurrent_kda_packed_decode"),
    ],
    _MAMBA + "causal_conv1d": ["causal_conv1d_fn", "causal_conv1d_update"],
    _MAMBA + "layernorm_gated": ["rms_norm_gated"],
    _MAMBA + "mamba_ssm": ["selective_state_update"],
    _MAMBA + "ssd_combined": ["mamba_chunk_scan_combined_varlen"],
    _MAMBA + "ssm_state_quantization": ["dequantize_ssm_state", "quantize_ssm_state"],
} | {
    _MAMBA + name: [name]
    for name in [f"selective_state_update_replayssm_{form}" for form in ("output_only", "spec")]
}


def parameters(function):
    """Those that can be given by position. Ours may add some that need a keyword."""
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in found if p.kind != p.KEYWORD_ONLY]


@pytest.mark.parametrize(("name", "home"), [(n, h) for h, names in HOMES.items() for n in names])
def test_names_order_and_defaults_are_vllms(name, home):
    is_old = vllm.__version__.startswith("0.35")
    if is_old and home.endswith("ssm_state_quantization"):
        pytest.skip("it came with vLLM 0.36")
    theirs = getattr(importlib.import_module(f"vllm.{home}"), name)
    ours = getattr(ferromamba, name)
    assert inspect.signature(theirs).parameters.keys() <= inspect.signature(ours).parameters.keys()
    theirs, ours = parameters(theirs), parameters(ours)
    # Ours may go on with what a newer vLLM has added, or give a default where it has none.
    assert [name for name, _ in ours][: len(theirs)] == [name for name, _ in theirs]
    defaults = {name: value for name, value in theirs if value is not inspect.Parameter.empty}
    assert defaults.items() <= dict(ours).items()
