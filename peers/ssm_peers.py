#!/usr/bin/env python3
"""Time the Mamba2 serving kernels of vLLM 0.35.0 and FlashInfer 0.7.8.

Run it on the GPU, from the folder that stage_ssm.py builds:

    python3 ssm_peers.py --list
    python3 ssm_peers.py --out all.json
    python3 ssm_peers.py --ops ssd_prefill --shapes 'h128.*/1x2048' --out one.json
    python3 ssm_peers.py --ops decode replay_decode --peers vllm --shapes /b64/

Kernels are compiled first, in parallel, and cached on disk. With 16 cores and cold
caches, all of vLLM takes about 80 s. FlashInfer's two replay ops add a build of
about 200 s (100 s for the 8-bit states alone); its decode, about 50 s.

Timing method
-------------
1. Allocate enough independent sets of random inputs, outputs and cache slots to
   cover 256 MB (five times an H100's L2), and at least two. Slots are drawn from
   one pool in random order. Per-head parameters and weights are shared.
2. Capture one CUDA graph, on one stream, that launches the op on each set in
   turn. Repeat that rotation within the graph until the graph moves 2 GB
   (launches times `min_bytes`) or holds 512 launches.
3. Replay it once to warm up, then 15 times back to back, with a CUDA event
   between replays. `us` is the median replay divided by the number of launches.
   A launch is one call of the op, however many kernels that takes.
4. Where a peer has variants (chunk size, algorithm, tactic), each is tried with
   3 replays; the fastest is then timed afresh as above.
Outputs are set to NaN before the replays and must be finite after them. Index
metadata that a server makes once per step for all layers (chunk tables, ring
cursors) is prepared beforehand and not timed.

Values
------
x, B, C ~ N(0, 1) in bf16, as column slices of one [tokens, H*P + 2*G*N] buffer.
dt ~ N(0, 0.5^2) in bf16, [tokens, H]; softplus is on, and softplus(dt_bias) is
log-uniform in [1e-3, 1e-1]. A ~ -U(1, 16) in fp32. D and dt_bias are bf16, one
per head. There is no z. H, P, N, G are nheads, headdim, dstate, ngroups.

Ops
---
ssd_prefill    Every sequence starts from an fp32 state in a slot and ends in that
               slot. vLLM: its Triton gather, then the five SSD kernels (the scatter
               is fused into one of them), autotuned anew for each shape. Both
               favour vLLM: its mixer gathers with slower torch ops and tunes once.
               `ragged64` has the lengths 17 + (389 * i) % 997, i = 0..63.
               FlashInfer's SSD refuses sm_90, so it is not here.
decode         One token per sequence; the state is read and written in place.
replay_decode  ReplaySSM with a window of 16: mean per step over a 16-step cycle
               with one flush, all rows in phase. The graph runs step 0 on every
               set, then step 1, and so on.
replay_verify  The same with 4 tokens per step, all accepted: a 4-step cycle with
               4, 8, 12 and 16 tokens of history, the last step flushing.
conv_prefill   Width 4, bias, SiLU, with initial states; bf16 states laid out
conv_update    [slot, 3, channels]. FlashInfer's conv1d is for sm_100 only.
gated_norm     rmsnorm(x * silu(z)) * weight, over groups of channels.

`min_bytes` counts each input read once and each output written once, per launch;
for ReplaySSM it is the cycle's mean (see `replay_bytes`).
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

DEVICE = "cuda"
IO = torch.bfloat16
ROTATION_BYTES = 256_000_000
GRAPH_BYTES = 2_000_000_000
GRAPH_LAUNCHES = 512
REPLAYS = 15
TRIAL_REPLAYS = 3
WINDOW = 16
CONV_WIDTH = 4
DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
QUANT_MAX = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}

Launch = Callable[[], Tensor]  # runs the op once and returns its output
Record = dict[str, Any]


@dataclass(frozen=True)
class Model:
    nheads: int
    headdim: int
    dstate: int
    ngroups: int

    def __str__(self) -> str:
        return f"h{self.nheads}p{self.headdim}n{self.dstate}g{self.ngroups}"

    @property
    def inner(self) -> int:
        return self.nheads * self.headdim

    @property
    def bc(self) -> int:
        return self.ngroups * self.dstate

    @property
    def conv_dim(self) -> int:
        return self.inner + 2 * self.bc

    @property
    def token_bytes(self) -> int:
        """x, B, C and dt in, y out."""
        return 2 * (self.conv_dim + self.nheads + self.inner)

    @property
    def ring_row_bytes(self) -> int:
        """x and B in bf16, dt in fp32."""
        return 2 * (self.inner + self.bc) + 4 * self.nheads

    @property
    def param_bytes(self) -> int:
        """A, D and dt_bias."""
        return 8 * self.nheads

    def state_bytes(self, dtype: torch.dtype) -> int:
        """One slot, with its fp32 row scales if it is quantised."""
        return self.inner * (self.dstate * dtype.itemsize + (4 if dtype in QUANT_MAX else 0))


MODELS = (Model(128, 64, 128, 8), Model(64, 64, 128, 8), Model(80, 64, 128, 1))
PREFILL_BATCHES = {
    "1x512": [512],
    "1x2048": [2048],
    "1x8192": [8192],
    "1x32768": [32768],
    "8x2048": [2048] * 8,
    "ragged64": [17 + (389 * i) % 997 for i in range(64)],
}
DECODE_BATCHES = (1, 16, 64, 256)
CHUNK_SIZES = (128, 256)


# --------------------------------------------------------------------- inputs


def vllm_ops(name: str) -> ModuleType:
    return import_module(f"vllm.model_executor.layers.mamba.ops.{name}")


def randn(*shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.randn(shape, dtype=dtype or IO, device=DEVICE)


def ints(values: Sequence[Any]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(lengths: Sequence[int]) -> Tensor:
    return ints([0, *itertools.accumulate(lengths)])


def head_params(m: Model) -> dict[str, Tensor]:
    uniform = torch.rand(2, m.nheads, device=DEVICE)
    step = 1e-3 * 100.0 ** uniform[0]
    return {
        "A": -1.0 - 15.0 * uniform[1],
        "D": 1.0 + 0.25 * randn(m.nheads),
        "dt_bias": step.expm1().log().to(IO),
    }


def token_inputs(m: Model, *lead: int) -> dict[str, Tensor]:
    x, b, c = randn(*lead, m.conv_dim).split([m.inner, m.bc, m.bc], dim=-1)
    return {
        "x": x.unflatten(-1, (m.nheads, m.headdim)),
        "dt": 0.5 * randn(*lead, m.nheads),
        "B": b.unflatten(-1, (m.ngroups, m.dstate)),
        "C": c.unflatten(-1, (m.ngroups, m.dstate)),
        "out": torch.zeros(*lead, m.nheads, m.headdim, dtype=IO, device=DEVICE),
    }


def tied(m: Model, args: dict[str, Tensor]) -> dict[str, Any]:
    """Give the per-head values the stride-0 axes that the decode kernels expect."""
    result: dict[str, Any] = dict(args, dt_softplus=True)
    for name in ("dt", "D", "dt_bias"):
        result[name] = args[name][..., None].expand(*args[name].shape, m.headdim)
    result["A"] = args["A"][:, None, None].expand(-1, m.headdim, m.dstate)
    return result


def state_pool(m: Model, slots: int, dtype: torch.dtype) -> dict[str, Tensor]:
    state = 0.1 * randn(slots, m.nheads, m.headdim, m.dstate, dtype=torch.float32)
    if dtype not in QUANT_MAX:
        return {"state": state.to(dtype)}
    scale = state.abs().amax(-1) / QUANT_MAX[dtype]
    state /= scale[..., None]
    state = state.round() if dtype == torch.int8 else state
    return {"state": state.to(dtype), "state_scale": scale}


def ring_pool(m: Model, slots: int, rows: int) -> dict[str, Tensor]:
    return {
        "x_cache": randn(slots, m.nheads, rows, m.headdim),
        "B_cache": randn(slots, m.ngroups, rows, m.dstate),
        "dt_cache": 1e-3 * 100.0 ** torch.rand(slots, m.nheads, rows, device=DEVICE),
    }


def set_count(footprint: int) -> int:
    return max(2, math.ceil(ROTATION_BYTES / footprint))


def slot_sets(footprint: int, batch: int) -> tuple[int, list[Tensor]]:
    """The pool's size and each set's slots. Slot 0 is vLLM's null slot."""
    count = set_count(footprint) * batch
    order = (torch.randperm(count, device=DEVICE) + 1).int()
    return count + 1, [part.clone() for part in order.split(batch)]


def chunk_tables(lengths: Sequence[int], chunk_size: int) -> dict[str, Any]:
    """vLLM's chunking: every sequence begins a new chunk."""
    chunks = [
        (seq, min(chunk_size, length - start))
        for seq, length in enumerate(lengths)
        for start in range(0, length, chunk_size)
    ]
    return {
        "chunk_size": chunk_size,
        "cu_seqlens": offsets(lengths),
        "cu_chunk_seqlens": offsets([size for _, size in chunks]),
        "last_chunk_indices": offsets([math.ceil(n / chunk_size) for n in lengths])[1:] - 1,
        "seq_idx": ints([seq for seq, _ in chunks]),
    }


def conv_tables(lengths: Sequence[int]) -> SimpleNamespace:
    """vLLM's conv1d metadata: one program per 8 tokens of a sequence."""
    blocks = [(seq, i) for seq, n in enumerate(lengths) for i in range(math.ceil(n / 8))]
    tables = {
        "batch_ptr": ints([seq for seq, _ in blocks]),
        "token_chunk_offset_ptr": ints([i for _, i in blocks]),
    }
    counts = {"tot": len(blocks), "mlist_len": len(blocks), "mlist": None, "offsetlist": None}
    return SimpleNamespace(nums_dict={8: tables | counts}, **tables)


def call(op: Callable[..., Any], **kwargs: Any) -> Tensor:
    op(**kwargs)
    return kwargs["out"]


# --------------------------------------------------------------------- timing


def time_graph(rotation: Sequence[Launch], min_bytes: int, replays: int) -> list[float]:
    """Microseconds per launch, for each replay."""
    wanted = min(GRAPH_LAUNCHES, GRAPH_BYTES / min_bytes)
    launches = list(rotation) * math.ceil(wanted / len(rotation))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Kept alive, so that ops which allocate their output rotate it too.
        outputs = [launch() for launch in launches]
    outputs[-1].fill_(math.nan)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    if not outputs[-1].isfinite().all():
        raise RuntimeError("the output is unwritten or not finite")
    return [1e3 * a.elapsed_time(b) / len(launches) for a, b in itertools.pairwise(events)]


@dataclass
class Timer:
    """Tries a peer's variants. With a `shard`, it only has them compiled."""

    min_bytes: int
    shard: tuple[int, int] | None = None
    trials: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    rotations: dict[str, Sequence[Launch]] = field(default_factory=dict)

    def __call__(self, variant: str, rotation: Sequence[Launch]) -> float:
        if variant not in self.trials and variant not in self.errors:
            try:
                rotation[0]()
                if self.shard is None:
                    samples = time_graph(rotation, self.min_bytes, TRIAL_REPLAYS)
                    self.trials[variant] = statistics.median(samples)
                    self.rotations[variant] = rotation
            except Exception as error:
                self.errors[variant] = describe(error)
        return self.trials.get(variant, math.inf)

    def result(self) -> Record:
        if not self.trials:
            return {"error": next(iter(self.errors.values()))}
        best = min(self.trials, key=self.trials.__getitem__)
        samples = time_graph(self.rotations[best], self.min_bytes, REPLAYS)
        record = {
            "us": round(statistics.median(samples), 2),
            "us_min": round(min(samples), 2),
            "us_max": round(max(samples), 2),
            "variant": best,
        }
        if len(self.trials) > 1:
            record["trials_us"] = {name: round(us, 2) for name, us in self.trials.items()}
        if self.errors:
            record["failed_variants"] = self.errors
        return record


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:400]}"


# ------------------------------------------------------------------------ ops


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


# ---------------------------------------------------------------------- cases


@dataclass(frozen=True)
class Case:
    op: str
    shape: str
    peer: str
    min_bytes: int
    params: dict[str, Any]
    run: Callable[[Timer], None]
    build: str  # cases with the same `build` share their compiled kernels


def prefill_cases() -> Iterator[Case]:
    for m, (name, lengths) in itertools.product(MODELS, PREFILL_BATCHES.items()):
        states = 2 * len(lengths) * m.state_bytes(torch.float32)
        size = sum(lengths) * m.token_bytes + states + m.param_bytes
        params = asdict(m) | {"batch": len(lengths), "tokens": sum(lengths), "state": "fp32"}
        run = partial(ssd_prefill, m=m, lengths=lengths)
        yield Case("ssd_prefill", f"{m}/{name}", "vllm", size, params, run, str(m))


def decode_cases() -> Iterator[Case]:
    m = MODELS[0]
    for state, batch, peer in itertools.product(DTYPES, DECODE_BATCHES, ("vllm", "flashinfer")):
        dtype, shape = DTYPES[state], f"{m}/b{batch}/{state}"
        if peer == "vllm" and dtype in QUANT_MAX:
            continue
        params = asdict(m) | {"batch": batch, "state": state}
        common: dict[str, Any] = {"m": m, "batch": batch, "dtype": dtype}
        if state in ("fp32", "bf16"):
            size = batch * (2 * m.state_bytes(dtype) + m.token_bytes) + m.param_bytes
            yield Case(
                "decode", shape, peer, size, params, partial(decode, **common, peer=peer), state
            )
        for op, tokens in (("replay_decode", 1), ("replay_verify", 4)):
            if peer == "flashinfer":
                run = partial(flashinfer_replay, **common, tokens=tokens)
            elif tokens == 1:
                run = partial(vllm_replay_decode, **common)
            else:
                run = partial(vllm_replay_verify, **common, tokens=tokens)
            size = replay_bytes(m, batch, dtype, tokens)
            window = {"window": WINDOW, "tokens_per_step": tokens}
            yield Case(op, shape, peer, size, params | window, run, state)


def pointwise_cases() -> Iterator[Case]:
    channels = MODELS[0].conv_dim
    weights = 2 * channels * (CONV_WIDTH + 1)
    states = 2 * 2 * channels * (CONV_WIDTH - 1)
    params = {"channels": channels, "width": CONV_WIDTH}
    for name in ("1x2048", "8x2048", "ragged64"):
        lengths = PREFILL_BATCHES[name]
        size = 4 * channels * sum(lengths) + len(lengths) * states + weights
        sizes = {"batch": len(lengths), "tokens": sum(lengths)}
        run = partial(conv_prefill, channels=channels, lengths=lengths)
        yield Case("conv_prefill", f"c{channels}/{name}", "vllm", size, params | sizes, run, "")
    for batch in (16, 64, 256):
        size = batch * (4 * channels + states) + weights
        run = partial(conv_update, channels=channels, batch=batch)
        sizes = {"batch": batch}
        yield Case("conv_update", f"c{channels}/b{batch}", "vllm", size, params | sizes, run, "")
    for m, tokens in itertools.product((MODELS[0], MODELS[2]), (64, 8192)):
        sizes = {"channels": m.inner, "group_size": m.inner // m.ngroups, "tokens": tokens}
        size = 2 * m.inner * (3 * tokens + 1)
        shape = f"c{m.inner}g{m.ngroups}/t{tokens}"
        run = partial(gated_norm, channels=m.inner, group_size=sizes["group_size"], tokens=tokens)
        yield Case("gated_norm", shape, "vllm", size, sizes, run, str(m))


# --------------------------------------------------------------------- driver


def precompile(case: Case, shard: tuple[int, int]) -> None:
    """Fill the on-disk kernel caches. A failure here shows again when timing."""
    case.run(Timer(case.min_bytes, shard))


def measure(cases: Sequence[Case]) -> list[Record]:
    records = []
    for case in cases:
        record = {k: getattr(case, k) for k in ("op", "shape", "peer", "params", "min_bytes")}
        try:
            torch.manual_seed(0)
            timer = Timer(case.min_bytes)
            case.run(timer)
            record |= timer.result()
        except Exception as error:
            record["error"] = describe(error)
        outcome = record.get("error") or f"{record['us']:9.2f} us  {record['variant']}"
        print(f"{case.op:14}{case.shape:26}{case.peer:11}{outcome}", flush=True)
        records.append(record)
    return records


def environment() -> Record:
    """The card, the versions, and the bandwidth (read plus written) of a 1 GiB copy."""
    source = randn(1 << 29)
    # A kernel, as the ops are: copy_ would be captured as a memcpy node.
    copy = partial(torch.neg, source, out=torch.empty_like(source))
    us = statistics.median(time_graph([copy] * 4, 1 << 31, REPLAYS))
    return {
        "gpu": torch.cuda.get_device_name(),
        "copy_tb_per_s": round((1 << 31) / us / 1e6, 3),
        "versions": {
            "vllm": "0.35.0",
            "flashinfer": "0.7.8",
            "torch": str(torch.__version__),
            "triton": triton.__version__,
        },
    }


def processes(count: int) -> ProcessPoolExecutor:
    """One fresh process per task, so that a CUDA fault spoils no other task."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    return ProcessPoolExecutor(count, context, max_tasks_per_child=1)


def main() -> None:
    cases = [*prefill_cases(), *decode_cases(), *pointwise_cases()]
    ops = list(dict.fromkeys(case.op for case in cases))
    peers = ["vllm", "flashinfer"]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops)
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--shapes", default="", help="regular expression to find in the shape")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--list", action="store_true", help="print the cases and stop")
    parser.add_argument("--out", type=Path, default=Path("ssm_peers.json"))
    args = parser.parse_args()

    cases = [
        case
        for case in sorted(cases, key=lambda case: (ops.index(case.op), case.peer))
        if case.op in args.ops and case.peer in args.peers and re.search(args.shapes, case.shape)
    ]
    if not cases:
        parser.error("no case matches; see --list")
    if args.list:
        for case in cases:
            print(f"{case.op:14}{case.shape:26}{case.peer:11}{case.min_bytes:13,} bytes")
        return

    start = time.monotonic()
    smallest = {(c.op, c.peer, c.build): c for c in sorted(cases, key=lambda c: -c.min_bytes)}
    with processes(args.jobs) as pool:
        for case in sorted(smallest.values(), key=lambda case: case.peer):  # nvcc builds first
            shards = 5 if case.op == "ssd_prefill" else 1
            for shard in range(shards):
                pool.submit(precompile, case, (shard, shards))
    print(f"compiled in {time.monotonic() - start:.0f} s", flush=True)

    with processes(1) as pool:
        report: Record = pool.submit(environment).result() | {"records": []}
    for (op, peer), group in itertools.groupby(cases, lambda case: (case.op, case.peer)):
        try:
            with processes(1) as pool:
                report["records"] += pool.submit(measure, list(group)).result()
        except Exception as error:
            report["records"].append({"op": op, "peer": peer, "error": describe(error)})
        args.out.write_text(json.dumps(report, indent=1) + "\n")
        print(f"{op} of {peer} done at {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
