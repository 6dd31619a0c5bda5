"""Matrix products."""

import torch
from torch import Tensor

from ._runtime import ops, require


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, for bf16 and f16."""
    out = input.new_empty(*input.shape[:-1], weight.shape[0])
    ops.linear(input, weight, bias, out)
    return out


def fp8_linear(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    use_ue8m0: bool = False,
) -> Tensor:
    """Quantises `input`, and multiplies it by an e4m3 `weight` of `[n, k]`.

    With a scale for each 128 x 128 block, the input has one for each 128 columns. With a scale
    for each output feature, or for all, it has one for each token.
    """
    out = input.new_empty(*input.shape[:-1], weight.shape[0])
    ops.fp8_linear(input, weight, weight_scale, bias, use_ue8m0, out)
    return out


def w8a8_triton_block_scaled_mm(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: list[int],
    output_dtype: torch.dtype = torch.float16,
) -> Tensor:
    """Multiplies block-scaled codes of `[..., k]` by those of `[n, k]`."""
    require(list(block_size) == [128, 128], "block_size", "be [128, 128]", block_size)
    out = A.new_empty(*A.shape[:-1], B.shape[0], dtype=output_dtype)
    As, Bs = (s.float() if s.dtype == torch.float8_e8m0fnu else s for s in (As, Bs))
    ops.scaled_mm(A, B, As, Bs, None, out)
    return out


def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """Multiplies e4m3 codes of `[..., k]` by those of `[k, n]`, which are fastest column-major.

    Their scales are for the whole, for each token and output feature, or for blocks.
    """
    require(b.dim() == 2, "b", "be a matrix", b.shape)
    out = a.new_empty(*a.shape[:-1], b.shape[1], dtype=out_dtype)
    if scale_b.dim() == 2 and scale_b.shape != (b.shape[1], 1):
        scale_b = scale_b.T
    ops.cutlass_scaled_mm(a, b.T, scale_a, scale_b, bias, out)
    return out
