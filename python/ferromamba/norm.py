"""Normalisation along the last axis."""

from torch import Tensor

from ._runtime import dense_like, ops, require


def _or_ones(weight: Tensor | None, like: Tensor) -> Tensor:
    return like.new_ones(like.shape[-1]) if weight is None else weight


def rms_norm(out: Tensor, input: Tensor, weight: Tensor | None, epsilon: float) -> None:
    if out is input:
        ops.rms_norm_in_place(input, None, _or_ones(weight, input), epsilon)
    else:
        ops.rms_norm(out, input, _or_ones(weight, input), epsilon)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    """Leaves the sum in `residual`, and its norm in `input`."""
    ops.rms_norm_in_place(input, residual, _or_ones(weight, input), epsilon)


def rms_norm_gated(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """Mamba2's norm of `x * silu(z)`, which needs `norm_before_gate=False`."""
    require(bias is None, "bias", "be None", "a tensor")
    out = dense_like(x)
    if z is None:
        require(group_size in (None, x.shape[-1]), "group_size", "come with `z`", group_size)
        rms_norm(out, x, weight, eps)
    else:
        require(not norm_before_gate, "norm_before_gate", "be False with `z`", norm_before_gate)
        ops.rms_norm_gated(x, weight, z, eps, group_size, out)
    return out
