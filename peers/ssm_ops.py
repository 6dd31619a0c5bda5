"""Calls each of the Mamba2 peers."""

from __future__ import annotations

import itertools
from functools import partial
from importlib import import_module
from typing import Any

import torch
import triton
from torch import Tensor

from ssm_inputs import (
    CHUNK_SIZES,
    CONV_WIDTH,
    DEVICE,
    IO,
    QUANT_MAX,
    WINDOW,
    Model,
    call,
    chunk_tables,
    conv_tables,
    head_params,
    ints,
    offsets,
    randn,
    ring_pool,
    set_count,
    slot_sets,
    state_pool,
    tied,
    token_inputs,
    vllm_ops,
)
from timing import (
    Timer,
)


def reset_ssd_tuning(shard: tuple[int, int] | None = None) -> None:
    """Forget vLLM's tuned SSD configs; with (i, n), keep only every n-th candidate."""
    vllm_ops("triton_helpers")._autotuned_configs.clear()
    for module in ("ssd_bmm", "ssd_chunk_scan", "ssd_chunk_state", "ssd_state_passing"):
        for kernel in vars(vllm_ops(module)).values():
            if isinstance(kernel, triton.runtime.Autotuner):
                kernel.cache.clear()
                kernel.do_bench = partial(triton.testing.do_bench, warmup=1, rep=4)
                if shard is not None:
                    kernel.configs = kernel.configs[shard[0] :: shard[1]] or kernel.configs[:1]


def ssd_prefill(timer: Timer, m: Model, lengths: list[int]) -> None:
    scan = vllm_ops("ssd_combined").mamba_chunk_scan_combined_varlen
    gather = vllm_ops("gather_initial_states").gather_initial_states
    reset_ssd_tuning(timer.shard)
    footprint = sum(lengths) * m.token_bytes + len(lengths) * m.state_bytes(torch.float32)
    slots, sets = slot_sets(footprint, len(lengths))
    state = state_pool(m, slots, torch.float32)["state"]
    has_initial = torch.ones(len(lengths), dtype=torch.bool, device=DEVICE)
    params = head_params(m)
    inputs = [token_inputs(m, sum(lengths)) | params for _ in sets]

    def launch(indices: Tensor, args: dict[str, Any]) -> Tensor:
        return call(
            scan,
            initial_states=gather(state, indices, has_initial),
            final_states_out=state,
            final_state_indices=indices,
            state_dtype=state.dtype,
            dt_softplus=True,
            **args,
        )

    for chunk_size in CHUNK_SIZES:
        tables = chunk_tables(lengths, chunk_size)
        rotation = [partial(launch, s, args | tables) for s, args in zip(sets, inputs)]
        timer(f"chunk{chunk_size}", rotation)


def decode(timer: Timer, m: Model, batch: int, dtype: torch.dtype, peer: str) -> None:
    slots, sets = slot_sets(batch * m.state_bytes(dtype), batch)
    shared = head_params(m) | state_pool(m, slots, dtype)
    inputs = [tied(m, token_inputs(m, batch) | shared | {"state_batch_indices": s}) for s in sets]
    if peer == "vllm":
        op = vllm_ops("mamba_ssm").selective_state_update
        timer("default", [partial(call, op, **args) for args in inputs])
        return
    op = import_module("flashinfer.mamba.selective_state_update").selective_state_update
    for algorithm in ("auto", "simple", "vertical", "horizontal"):
        timer(algorithm, [partial(op, algorithm=algorithm, **args) for args in inputs])


def replay_bytes(m: Model, batch: int, dtype: torch.dtype, tokens: int) -> int:
    """Mean bytes of one step of a ReplaySSM cycle.

    Each step reads the checkpoint and the history, and the cycle writes the
    checkpoint once. A plain decode flush can take in its own token, so its history
    is 0..15 rows and the flush appends nothing. Unverified tokens cannot be
    flushed, so a verify step has `tokens`..16 rows and always appends.
    """
    steps = WINDOW // tokens
    history = (WINDOW - 1) / 2 if tokens == 1 else (WINDOW + tokens) / 2
    appended = (steps - 1) / steps if tokens == 1 else tokens
    row = m.state_bytes(dtype) * (1 + 1 / steps) + tokens * m.token_bytes
    return round(batch * (row + (history + appended) * m.ring_row_bytes)) + m.param_bytes


def replay_inputs(
    m: Model, batch: int, dtype: torch.dtype, rows: int, *lead: int
) -> tuple[int, list[dict[str, Any]]]:
    slots, sets = slot_sets(batch * m.state_bytes(dtype), batch)
    shared = head_params(m) | state_pool(m, slots, dtype) | ring_pool(m, slots, rows)
    return slots, [
        tied(m, token_inputs(m, *lead) | shared | {"state_batch_indices": s}) for s in sets
    ]


def ring_cycle(slots: int, tokens: int) -> list[dict[str, Tensor]]:
    """The ring cursors of each step of a cycle in which every token is accepted."""
    return [
        {"ring_start": ints([0] * slots), "prev_num_accepted_tokens": ints([history] * slots)}
        for history in range(tokens, WINDOW + 1, tokens)
    ]


def vllm_replay_decode(timer: Timer, m: Model, batch: int, dtype: torch.dtype) -> None:
    name = "selective_state_update_replayssm_output_only"
    op = getattr(vllm_ops(name), name)
    _, inputs = replay_inputs(m, batch, dtype, WINDOW, batch)
    scratch = torch.empty(batch, m.ngroups, WINDOW, device=DEVICE)
    cycle = [
        {"write_pos": ints([i] * batch), "is_flush": ints([i == WINDOW - 1] * batch).char()}
        for i in range(WINDOW)
    ]
    launch = partial(op, bc_pre=scratch, max_cache_len=WINDOW)
    timer("default", [partial(launch, **step, **args) for step in cycle for args in inputs])


def vllm_replay_verify(timer: Timer, m: Model, batch: int, dtype: torch.dtype, tokens: int) -> None:
    name = "selective_state_update_replayssm_spec"
    op = getattr(vllm_ops(name), name)
    slots, inputs = replay_inputs(m, batch, dtype, WINDOW + tokens, batch * tokens)
    launch = partial(op, cu_seqlens=offsets([tokens] * batch), max_seqlen=tokens)
    cycle = ring_cycle(slots, tokens)
    timer("default", [partial(launch, **step, **args) for step in cycle for args in inputs])


def flashinfer_replay(timer: Timer, m: Model, batch: int, dtype: torch.dtype, tokens: int) -> None:
    """checkpointing_ssu, with a coordinate search in place of its exhaustive tuner."""
    module = import_module("flashinfer.mamba.checkpointing_ssu")
    slots, inputs = replay_inputs(m, batch, dtype, WINDOW + tokens, batch, tokens)
    buffers = module.allocate_checkpointing_ssu_scratch(batch, m.nheads, tokens, WINDOW, IO, DEVICE)
    scratch = dict(zip(("cb_scaled", "cumAdt_vec", "cb_old"), buffers))
    cycle = ring_cycle(slots, tokens)

    def launch(tactic: Any, step: dict[str, Tensor], args: dict[str, Any]) -> Tensor:
        module.AutoTuner.tactic = tactic
        return module.checkpointing_ssu(**step, **args, **scratch)

    def trial(tactic: Any) -> float:
        name = "default" if tactic == -1 else "stages{}_ctas{}_heads{}_split{}".format(*tactic)
        return timer(name, [partial(launch, tactic, s, args) for s in cycle for args in inputs])

    trial(-1)
    if dtype in QUANT_MAX or timer.shard is not None:
        return
    # A tactic is (stages, CTAs per SM, heads per CTA, split of headdim). Zero leaves
    # the choice to the launcher; three zeros select the single-kernel form.
    for split in (1, 2):
        trial((0, 0, 0, split))
    best: tuple[int, ...] = min(itertools.product((1, 2), (0,), (0,), (1, 2)), key=trial)
    for axis, values in ((1, (2, 3, 4, 5, 6, 8, 10, 12, 16, 32)), (2, (1, 4, 8, 16))):
        best = min([best, *((*best[:axis], v, *best[axis + 1 :]) for v in values)], key=trial)


def conv_inputs(channels: int, slots: int, width: int = CONV_WIDTH) -> tuple[Tensor, ...]:
    """Weight, bias, and the state pool as the kernels see it: [slot, channel, time]."""
    state = randn(slots, width - 1, channels).transpose(1, 2)
    return 0.5 * randn(channels, width), 0.5 * randn(channels), state


def conv_prefill(timer: Timer, channels: int, lengths: list[int]) -> None:
    slots, sets = slot_sets(4 * channels * sum(lengths), len(lengths))
    weight, bias, state = conv_inputs(channels, slots)
    launch = partial(
        vllm_ops("causal_conv1d").causal_conv1d_fn,
        weight=weight,
        bias=bias,
        conv_states=state,
        query_start_loc=offsets(lengths),
        has_initial_state=torch.ones(len(lengths), dtype=torch.bool, device=DEVICE),
        activation="silu",
        metadata=conv_tables(lengths),
    )
    rotation = [partial(launch, randn(sum(lengths), channels).T, cache_indices=s) for s in sets]
    timer("default", rotation)


def conv_update(timer: Timer, channels: int, batch: int) -> None:
    slots, sets = slot_sets(2 * (CONV_WIDTH + 1) * channels * batch, batch)
    weight, bias, state = conv_inputs(channels, slots)
    op = vllm_ops("causal_conv1d").causal_conv1d_update
    launch = partial(op, conv_state=state, weight=weight, bias=bias, activation="silu")
    rotation = [
        partial(launch, randn(batch, channels), conv_state_indices=s, out=randn(batch, channels))
        for s in sets
    ]
    timer("default", rotation)


def gated_norm(timer: Timer, channels: int, group_size: int, tokens: int) -> None:
    launch = partial(
        vllm_ops("layernorm_gated").rms_norm_gated,
        weight=randn(channels),
        bias=None,
        eps=1e-5,
        group_size=group_size,
        norm_before_gate=False,
    )
    sets = range(set_count(timer.min_bytes))
    rotation = [partial(launch, randn(tokens, channels), z=randn(tokens, channels)) for _ in sets]
    timer("default", rotation)
