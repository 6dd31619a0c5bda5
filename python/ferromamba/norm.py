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
    """The delta rule's `norm(x) * silu(z)`, or with `norm_before_gate=False` Mamba2's norm."""
    require(bias is None, "bias", "be None", "a tensor")
    out, is_grouped = dense_like(x), group_size not in (None, x.shape[-1])
    if z is None:
        require(not is_grouped, "group_size", "come with `z`", group_size)
        rms_norm(out, x, weight, eps)
    elif norm_before_gate:
        require(not is_grouped, "group_size", "come with `norm_before_gate=False`", group_size)
        require(weight.shape == x.shape[-1:], "weight", "be as long as a row", weight.shape)
        ops.rms_norm_gated(x, weight, z, eps, None, True, out)
    else:
        ops.rms_norm_gated(x, weight, z, eps, group_size, False, out)
    return out
