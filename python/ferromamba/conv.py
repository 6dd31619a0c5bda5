"""The causal depthwise convolution. Its states are `[slots, channels, columns]`."""

import torch
from torch import Tensor

from ._runtime import NULL_BLOCK_ID, PAD_SLOT_ID, ops, renamed, require, rows


def _is_silu(activation: bool | str | None) -> bool:
    is_known = activation in (None, False, True, "silu", "swish")
    require(is_known, "activation", 'be None, "silu" or "swish"', activation)
    return bool(activation)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = PAD_SLOT_ID,
    null_block_id: int = NULL_BLOCK_ID,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """Convolves packed sequences of `[channels, tokens]`, and stores their last inputs."""
    is_padding = pad_slot_id < 0 or pad_slot_id == null_block_id
    require(is_padding, "pad_slot_id", "be negative, or the null block", pad_slot_id)
    batch = query_start_loc.shape[0] - 1
    if cache_indices is None:
        cache_indices, null_block_id = rows(x, batch), PAD_SLOT_ID
    if has_initial_state is None:
        has_initial_state = x.new_zeros(batch, dtype=torch.bool)
    out = torch.empty_like(x)
    ops.causal_conv1d_fn(
        *(x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state),
        *(_is_silu(activation), null_block_id, out),
    )
    return out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int = NULL_BLOCK_ID,
    validate_data: bool = False,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """Convolves up to 16 tokens of each row, into `out` or else in place.

    `x` is `[batch, channels]` or `[batch, channels, tokens]`, or with `query_start_loc` it is
    `[tokens, channels]`.
    """
    out = x if out is None else out
    if conv_state_indices is None:
        require(query_start_loc is None, "conv_state_indices", "come with `query_start_loc`", None)
        conv_state_indices, null_block_id = rows(x, x.shape[0]), PAD_SLOT_ID
    source, target, length = None if out is x else x, out, 1
    if query_start_loc is not None:
        length = max_query_len
    elif x.dim() == 3:
        require(out.shape == x.shape, "out", "have the shape of `x`", out.shape)
        source, length = x.mT.flatten(0, 1), x.shape[2]
        target = source.new_empty(source.shape)
    try:
        ops.causal_conv1d_update(
            *(target, source, conv_state, weight, bias, _is_silu(activation), conv_state_indices),
            *(num_accepted_tokens, query_start_loc, length, null_block_id),
        )
    except ValueError as error:
        raise renamed(error, out="x" if out is x else "out", cu_seqlens="query_start_loc") from None
    return out if target is out else out.copy_(target.view(x.mT.shape).mT)
