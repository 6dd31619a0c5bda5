"""GPU kernels for serving Mamba2, delta-rule and FP8 models, as PyTorch ops.

Where vLLM has a function for an op, the one here has its name, arguments and defaults.
"""

from ._native import VERSION as __version__
from ._native import SkippedRowError, declined, emulate, kernel_counts
from ._runtime import synchronize, warm_up
from .conv import causal_conv1d_fn, causal_conv1d_update
from .decode import (
    materialize_ssm_state,
    selective_state_update,
    selective_state_update_replayssm_output_only,
    selective_state_update_replayssm_spec,
)
from .delta import (
    delta_prefill,
    delta_replay,
    fused_recurrent_gated_delta_rule_packed_decode,
    fused_recurrent_kda,
    fused_recurrent_kda_packed_decode,
    fused_sigmoid_gating_delta_rule_update,
)
from .matmul import cutlass_scaled_mm, fp8_linear, linear, w8a8_triton_block_scaled_mm
from .norm import fused_add_rms_norm, rms_norm, rms_norm_gated
from .prefill import mamba_chunk_scan_combined_varlen, ssd_prefill
from .quantize import (
    dequantize_ssm_state,
    per_token_group_quant_fp8,
    quantize_ssm_state,
    rms_norm_dynamic_per_token_quant,
    rms_norm_per_block_quant,
    scaled_fp8_quant,
    silu_and_mul_per_block_quant,
)

__all__ = [
    "SkippedRowError",
    "__version__",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "cutlass_scaled_mm",
    "declined",
    "delta_prefill",
    "delta_replay",
    "dequantize_ssm_state",
    "emulate",
    "fp8_linear",
    "fused_add_rms_norm",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_kda",
    "fused_recurrent_kda_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
    "kernel_counts",
    "linear",
    "mamba_chunk_scan_combined_varlen",
    "materialize_ssm_state",
    "per_token_group_quant_fp8",
    "quantize_ssm_state",
    "rms_norm",
    "rms_norm_dynamic_per_token_quant",
    "rms_norm_gated",
    "rms_norm_per_block_quant",
    "scaled_fp8_quant",
    "selective_state_update",
    "selective_state_update_replayssm_output_only",
    "selective_state_update_replayssm_spec",
    "silu_and_mul_per_block_quant",
    "ssd_prefill",
    "synchronize",
    "w8a8_triton_block_scaled_mm",
    "warm_up",
]
