"""The recurrence over a few tokens of each row.

`dt`, `A` and `dt_bias` have one value for each head. They may be expanded as vLLM expands them.
"""

import math

import torch
from torch import Tensor

from ._runtime import NULL_BLOCK_ID, PAD_SLOT_ID, dense_like, ops, require, rows


def _check_heads(dt: Tensor | None, A: Tensor | None, dt_bias: Tensor | None) -> None:
    for argument, values, rank in (("dt", dt, 2), ("A", A, 1), ("dt_bias", dt_bias, 1)):
        if (
            values is not None
            and any(values.stride()[rank:])
            and math.prod(values.shape[rank:]) > 1
        ):
            rule = "have one value for each head, repeated by strides of 0"
            require(False, argument, rule, values.stride())


def _rounding_key(state: Tensor, is_stochastic: bool) -> Tensor | None:
    return torch.randint(2**62, (1,), device=state.device) if is_stochastic else None


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    z: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    dst_state_batch_indices: Tensor | None = None,
    null_block_id: int = NULL_BLOCK_ID,
    out: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    is_blackwell: bool = False,
    enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> Tensor:
    """The plain step, which reads and stores each row's whole state."""
    _check_heads(dt, A, dt_bias)
    if dst_state_batch_indices is state_batch_indices:
        dst_state_batch_indices = None
    if state_batch_indices is None:
        batch = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        state_batch_indices, null_block_id = rows(x, batch), PAD_SLOT_ID
    out = dense_like(x) if out is None else out
    ops.selective_state_update(
        *(state, x, dt, A, B, C, D, dt_bias, z, dt_softplus),
        *(state_batch_indices, dst_state_batch_indices, null_block_id, out),
        *(num_accepted_tokens, cu_seqlens, _rounding_key(state, enable_stochastic_rounding)),
    )
    return out


def selective_state_update_replayssm_output_only(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    z: Tensor | None = None,
    dt_softplus: bool = False,
    x_cache: Tensor | None = None,
    dt_cache: Tensor | None = None,
    B_cache: Tensor | None = None,
    bc_pre: Tensor | None = None,
    write_pos: Tensor | None = None,
    is_flush: Tensor | None = None,
    max_cache_len: int = 16,
    state_batch_indices: Tensor | None = None,
    null_block_id: int = NULL_BLOCK_ID,
    out: Tensor | None = None,
    enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> Tensor:
    """ReplaySSM's step on a linear ring. It needs no scratch, so `bc_pre` is left as it is."""
    _check_heads(dt, A, dt_bias)
    if x_cache is None or dt_cache is None or B_cache is None:
        raise ValueError("`x_cache`, `dt_cache` and `B_cache` must be given")
    if write_pos is None or is_flush is None:
        raise ValueError("`write_pos` and `is_flush` must be given")
    require(dt_cache.shape[-1] == max_cache_len, "max_cache_len", "be the ring's", max_cache_len)
    if state_batch_indices is None:
        state_batch_indices, null_block_id = rows(x, x.shape[0]), PAD_SLOT_ID
    out = dense_like(x) if out is None else out
    ops.replay_linear(
        *(state, x, dt, A, B, C, D, dt_bias, z, dt_softplus, x_cache, dt_cache, B_cache),
        *(write_pos, is_flush, state_batch_indices, null_block_id, out),
        _rounding_key(state, enable_stochastic_rounding),
    )
    return out


def selective_state_update_replayssm_spec(
    state: Tensor,
    x_cache: Tensor,
    B_cache: Tensor,
    dt_cache: Tensor,
    ring_start: Tensor,
    prev_num_accepted_tokens: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    out: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    state_batch_indices: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    pad_slot_id: int = NULL_BLOCK_ID,
    *,
    state_scale: Tensor | None = None,
) -> Tensor:
    """ReplaySSM's step on a circular ring, whose cursors the caller moves.

    An 8-bit `state` needs `state_scale`.
    """
    _check_heads(dt, A, dt_bias)
    ops.replay_circular(
        *(state, x_cache, B_cache, dt_cache, ring_start, prev_num_accepted_tokens),
        *(x, dt, A, B, C, out, cu_seqlens, max_seqlen, state_batch_indices),
        *(D, dt_bias, dt_softplus, pad_slot_id, state_scale),
    )
    return out


def materialize_ssm_state(
    state: Tensor,
    x_cache: Tensor,
    B_cache: Tensor,
    dt_cache: Tensor,
    ring_start: Tensor,
    num_live: Tensor,
    A: Tensor | None,
    max_seqlen: int,
    state_indices: Tensor,
    *,
    dst_state_indices: Tensor | None = None,
    null_block_id: int = NULL_BLOCK_ID,
    state_scale: Tensor | None = None,
) -> None:
    """Folds circular rings' live entries into their states, or into copies in other slots.

    The delta rule's have no `A`. The caller then zeroes the cursors of the slots that were written.
    """
    _check_heads(None, A, None)
    ops.materialize_ssm_state(
        *(state, x_cache, B_cache, dt_cache, ring_start, num_live, A, max_seqlen),
        *(state_indices, dst_state_indices, null_block_id, state_scale),
    )
