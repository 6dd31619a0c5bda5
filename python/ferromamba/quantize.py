"""Quantisation of activations to e4m3, and of states to 8 bits."""

import math

import torch
from torch import Tensor

from ._runtime import NULL_BLOCK_ID, dense_like, ops, require

_E4M3 = torch.float8_e4m3fn
_DEFAULT_EPS = 1e-10


def _e4m3(argument: str, dtype: torch.dtype) -> torch.dtype:
    require(dtype == _E4M3, argument, "be float8_e4m3fn", dtype)
    return dtype


def _scales(
    like: Tensor, rows: tuple[int, ...], groups: int, is_transposed: bool, alignment: int = 1
) -> Tensor:
    """`[*rows, groups]`. Each transposed matrix's columns are padded to the alignment."""
    if not is_transposed:
        return like.new_empty(*rows, groups, dtype=torch.float32)
    height = (rows[-1] + alignment - 1) // alignment * alignment
    if len(rows) == 1:
        return like.new_empty_strided((*rows, groups), (1, height), dtype=torch.float32)
    columns = like.new_empty((*rows[:-1], groups, height), dtype=torch.float32)
    return columns.mT[..., : rows[-1], :]


def _count_groups(columns: int, group_size: int) -> int:
    require(group_size > 0, "group_size", "be positive", group_size)
    return (columns + group_size - 1) // group_size


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives codes and scales: one static scale, one dynamic one, or one for each token."""
    require(input.dim() == 2, "input", "be a matrix", input.shape)
    require(group_shape in (None, (-1, -1)), "group_shape", "be the whole tensor", group_shape)
    tokens, padding = input.shape[0], num_token_padding or 0
    height = max(tokens, padding) if padding else tokens
    if output is None:
        output = input.new_empty((height, input.shape[1]), dtype=_E4M3)
    is_per_token = scale is None and use_per_token_if_dynamic
    scales = own = input.new_empty((height, 1) if is_per_token else (1,), dtype=torch.float32)
    if is_per_token and padding:
        own = scales.fill_(1.0)[:tokens]
    ops.scaled_fp8_quant(input, scale, padding, scale_ub, is_per_token, output, own)
    return output, scales if scale is None else scale


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = _DEFAULT_EPS,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives codes, and a scale for each group of columns."""
    require(eps == _DEFAULT_EPS, "eps", "be left as it is: scales have a fixed floor", eps)
    if out_q is None:
        out_q = dense_like(x, _e4m3("dtype", dtype or _E4M3))
    groups = _count_groups(x.shape[-1], group_size)
    scales = _scales(x, x.shape[:-1], groups, column_major_scales, 4 if tma_aligned_scales else 1)
    ops.per_token_group_quant_fp8(x, group_size, bool(use_ue8m0), out_q, scales)
    return out_q, scales


def rms_norm_dynamic_per_token_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    codes = dense_like(input, _e4m3("quant_dtype", quant_dtype))
    scales = _scales(input, (math.prod(input.shape[:-1]),), 1, False)
    ops.rms_norm_quant(input, weight, epsilon, None, scale_ub, residual, codes, scales)
    return codes, scales


def rms_norm_per_block_quant(
    input: Tensor,
    weight: Tensor,
    epsilon: float,
    quant_dtype: torch.dtype,
    group_size: list[int],
    scale_ub: Tensor | None = None,
    residual: Tensor | None = None,
    is_scale_transposed: bool = False,
    tma_alignment: int = 0,
) -> tuple[Tensor, Tensor]:
    is_by_token = len(group_size) == 2 and group_size[0] == 1
    require(is_by_token, "group_size", "be [1, columns]", group_size)
    require(tma_alignment in (0, 4), "tma_alignment", "be 0 or 4", tma_alignment)
    codes, size = dense_like(input, _e4m3("quant_dtype", quant_dtype)), group_size[1]
    is_padded = is_scale_transposed and tma_alignment > 0
    rows = input.shape[:-1] if is_padded else (math.prod(input.shape[:-1]),)
    groups = _count_groups(input.shape[-1], size)
    scales = _scales(input, rows, groups, is_scale_transposed, tma_alignment or 1)
    ops.rms_norm_quant(input, weight, epsilon, size, scale_ub, residual, codes, scales)
    return codes, scales


def silu_and_mul_per_block_quant(
    input: Tensor,
    group_size: int,
    quant_dtype: torch.dtype,
    scale_ub: Tensor | None = None,
    is_scale_transposed: bool = False,
) -> tuple[Tensor, Tensor]:
    """Quantises `silu(gate) * up`, where each row is `gate` and then `up`."""
    require(input.dim() == 2, "input", "be a matrix", input.shape)
    tokens, columns = input.shape[0], input.shape[1] // 2
    codes = input.new_empty(tokens, columns, dtype=_e4m3("quant_dtype", quant_dtype))
    scales = _scales(input, (tokens,), _count_groups(columns, group_size), is_scale_transposed)
    ops.silu_and_mul_quant(input, group_size, scale_ub, codes, scales)
    return codes, scales


def quantize_ssm_state(
    states: Tensor,
    state: Tensor,
    state_scale: Tensor,
    state_indices: Tensor,
    source_indices: Tensor | None = None,
) -> None:
    """Stores `states` in slots of INT8 or e4m3, with a scale for each row. Slot 0 is padding."""
    ops.quantize_ssm_state(states, state, state_scale, state_indices, source_indices, NULL_BLOCK_ID)


def dequantize_ssm_state(
    state: Tensor, state_scale: Tensor, state_indices: Tensor, has_initial: Tensor
) -> Tensor:
    """Gives those slots' states in f32, or zeros for a row with no initial state."""
    out = state.new_empty((state_indices.shape[0], *state.shape[1:]), dtype=torch.float32)
    ops.dequantize_ssm_state(state, state_scale, state_indices, has_initial, out)
    return out
