"""The recurrence over whole prompts."""

import math

import torch
from torch import Tensor

from ._runtime import NULL_BLOCK_ID, PAD_SLOT_ID, dense_like, ops, renamed, require, rows


def ssd_prefill(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    cu_seqlens: Tensor,
    state: Tensor,
    state_indices: Tensor,
    has_initial_states: Tensor,
    *,
    dt_softplus: bool,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    state_scale: Tensor | None = None,
    snapshots: tuple[Tensor, Tensor, Tensor] | None = None,
    null_block_id: int = NULL_BLOCK_ID,
    out: Tensor | None = None,
) -> Tensor:
    """Runs packed sequences from and to their slots of `state`, in one launch.

    An 8-bit `state` needs `state_scale`. `snapshots` are each row's bounds among the entries,
    and each entry's offset into its row and slot: the state after that many tokens goes there.
    """
    out = dense_like(x) if out is None else out
    ops.ssd_prefill(
        *(x, dt, A, B, C, cu_seqlens, state, state_indices, has_initial_states, out),
        *(D, z, dt_bias, dt_softplus, *dt_limit, state_scale),
        *(snapshots or (None, None, None)),
        null_block_id,
    )
    return out


def _check_slots(states: Tensor, indices: Tensor, batch: int) -> None:
    is_float = states.dtype in (torch.float32, torch.bfloat16, torch.float16)
    found: object = states.dtype, states.shape
    require(is_float and states.dim() == 4, "final_states_out", "be floats with 4 axes", found)
    is_fit = indices.shape == (batch,) and not indices.is_floating_point()
    found = indices.dtype, indices.shape
    require(is_fit, "final_state_indices", "be an integer for each sequence", found)


def mamba_chunk_scan_combined_varlen(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    cu_seqlens: Tensor,
    cu_chunk_seqlens: Tensor,
    last_chunk_indices: Tensor,
    seq_idx: Tensor,
    out: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_intermediate_states: bool = False,
    state_dtype: torch.dtype | None = None,
    final_states_out: Tensor | None = None,
    final_state_indices: Tensor | None = None,
) -> Tensor | None:
    """Gives each sequence's last state, or each chunk's, unless they go to `final_states_out`.

    The chunks' tables only say where those states are. Initial states take a copy, which
    `ssd_prefill` does without.
    """
    has_slots = final_states_out is not None
    require(
        has_slots == (final_state_indices is not None),
        "final_state_indices",
        "come with `final_states_out`",
        "only one",
    )
    require(
        not (has_slots and return_intermediate_states),
        "return_intermediate_states",
        "be False with `final_states_out`",
        True,
    )
    batch, dtype = cu_seqlens.shape[0] - 1, state_dtype or C.dtype
    continues = x.new_full((batch,), initial_states is not None, dtype=torch.bool)

    def run(state: Tensor, slots: Tensor, snapshots: tuple[Tensor, Tensor, Tensor] | None) -> None:
        ssd_prefill(
            *(x, dt, A, B, C, cu_seqlens, state, slots, continues),
            dt_softplus=dt_softplus,
            D=D,
            z=z,
            dt_bias=dt_bias,
            dt_limit=dt_limit,
            snapshots=snapshots,
            null_block_id=PAD_SLOT_ID,
            out=out,
        )

    if final_states_out is not None and final_state_indices is not None:
        if initial_states is None:
            try:
                run(final_states_out, final_state_indices, None)
            except ValueError as error:
                names = {"state": "final_states_out", "state_indices": "final_state_indices"}
                raise renamed(error, **names) from None
            return None
        _check_slots(final_states_out, final_state_indices, batch)
        dtype = final_states_out.dtype

    chunks, snapshots = 0, None
    if return_intermediate_states:
        chunks = seq_idx.shape[0]
        bounds = torch.nn.functional.pad(last_chunk_indices + 1, (1, 0))
        snapshots = bounds, cu_chunk_seqlens[1:] - cu_seqlens[seq_idx], rows(x, chunks) + batch
    # Wide enough that the initial states are not rounded on their way in.
    wide = dtype if initial_states is None else torch.promote_types(dtype, initial_states.dtype)
    states = x.new_zeros((batch + chunks, *x.shape[1:], B.shape[-1]), dtype=wide)
    if initial_states is not None:
        expected = states[:batch].shape
        found = initial_states.shape
        require(found == expected, "initial_states", "have a state for each sequence", found)
        states[:batch] = initial_states
    run(states, rows(x, batch), snapshots)
    states = (states[batch:] if return_intermediate_states else states).to(dtype)
    if final_states_out is None or final_state_indices is None:
        return states
    final_states_out.index_copy_(0, final_state_indices.long(), states)
    return None
