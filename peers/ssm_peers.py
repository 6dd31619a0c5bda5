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

import itertools
import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ssm_inputs import (
    CONV_WIDTH,
    DECODE_BATCHES,
    DTYPES,
    MODELS,
    OTHER_MODELS,
    PREFILL_BATCHES,
    QUANT_MAX,
    SHARD,
    WINDOW,
    Model,
)
from ssm_ops import (
    conv_prefill,
    conv_update,
    decode,
    flashinfer_replay,
    gated_norm,
    replay_bytes,
    ssd_prefill,
    vllm_replay_decode,
    vllm_replay_verify,
)
from timing import (
    Record,
    Timer,
    command_line,
    describe,
    environment,
    processes,
)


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
    others = itertools.product((*OTHER_MODELS, SHARD), ("1x8192", "8x2048"))
    usual = (*itertools.product(MODELS, PREFILL_BATCHES), *others)
    one_long = (Model(32, 64, 128, 2), "1x8192+63x128", [8192] + [128] * 63)
    for m, name, lengths in (*((m, name, PREFILL_BATCHES[name]) for m, name in usual), one_long):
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


def other_decode_cases() -> Iterator[Case]:
    """vLLM alone: FlashInfer would need minutes to build for each shape."""
    batch, dtype = 64, torch.float32
    for m in OTHER_MODELS:
        shape, params = f"{m}/b{batch}/fp32", asdict(m) | {"batch": batch, "state": "fp32"}
        size = batch * (2 * m.state_bytes(dtype) + m.token_bytes) + m.param_bytes
        run = partial(decode, m=m, batch=batch, dtype=dtype, peer="vllm")
        yield Case("decode", shape, "vllm", size, params, run, str(m))
        size = replay_bytes(m, batch, dtype, 1)
        run = partial(vllm_replay_decode, m=m, batch=batch, dtype=dtype)
        yield Case("replay_decode", shape, "vllm", size, params, run, str(m))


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
        except Exception as error:  # noqa: BLE001 (one failure must not end the run)
            record["error"] = describe(error)
        outcome = record.get("error") or f"{record['us']:9.2f} us  {record['variant']}"
        print(f"{case.op:14}{case.shape:26}{case.peer:11}{outcome}", flush=True)
        records.append(record)
    return records


def main() -> None:
    cases = [*prefill_cases(), *decode_cases(), *other_decode_cases(), *pointwise_cases()]
    ops = list(dict.fromkeys(case.op for case in cases))
    peers = ["vllm", "flashinfer"]
    parser = command_line(__doc__, ops, peers, Path("ssm_peers.json"))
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
    if args.compile_only:
        return

    with processes(1) as pool:
        report: Record = pool.submit(
            environment, {"vllm": "0.35.0", "flashinfer": "0.7.8"}
        ).result() | {"records": []}
    for (op, peer), group in itertools.groupby(cases, lambda case: (case.op, case.peer)):
        try:
            with processes(1) as pool:
                report["records"] += pool.submit(measure, list(group)).result()
        except Exception as error:  # noqa: BLE001 (one failure must not end the run)
            report["records"].append({"op": op, "peer": peer, "error": describe(error)})
        args.out.write_text(json.dumps(report, indent=1) + "\n")
        print(f"{op} of {peer} done at {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
