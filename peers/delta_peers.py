#!/usr/bin/env python3
"""Time the gated delta rule kernels of vLLM 0.35.0, FlashInfer 0.7.8, FlashQLA 0.1.3 and fla 0.6.2.

Run it on the GPU, from the folder that stage_delta.py builds:

    python3 delta_peers.py --list
    python3 delta_peers.py --out all.json
    python3 delta_peers.py --ops gdn_prefill --shapes 'k16v32/1x8192' --out one.json

The timing method is ssm_peers.py's. Here each set of buffers has a pool of its own, as a layer
does, and the sets hold copies of the same values. Before it is timed, every variant is compared
with a float64 recurrence (`rel_err`), and one that is off by more than 3% is dropped.

Shapes and values
-----------------
`k16v32` is Gated DeltaNet with 16 key heads and 32 value heads, and `h64` is KDA with 64 heads.
Every head is 128 x 128. q, k and v are silu(N(0, 1)) in bf16, as a convolution leaves them, so
keys are correlated. The raw gate is N(0, 0.5^2) and the raw beta N(0, 1). exp(A_log) is U(1, 16)
and softplus(dt_bias) log-uniform in [1e-3, 1e-1]. Under a bounded gate, exp(A_log) is U(0.5, 2).

Ops
---
gdn_prefill         From and to f32 states. Every peer is handed dense, normalised q and k and
                    finished gates, which vLLM makes in its convolution kernel.
                    flashinfer: its one-kernel form, or its four-kernel split of the sequence.
                    vllm: the form that FlashInfer picks, between vLLM's gather and scatter.
                    flashqla: it splits by its own model, and drops history decayed by e^-10.
                    vllm_triton: what vLLM runs on other cards.
kda_prefill         From raw q, k, gate and beta. flashkda takes only bounded gates.
                    vllm, vllm_triton: FlashKDA or its Triton kernels, with its gather and scatter.
gdn_decode          One token for each row; the state is read and written in place.
kda_decode          vllm_cuda also does the gated norm, and for KDA the convolution.
gdn_verify          4 tokens for each row, with the state after each stored in its own slot.
kda_verify
gdn_replay_decode   ReplaySSM with a window of 16: the mean step of a 16-step cycle.
gdn_replay_verify   The same with 4 tokens, all accepted: a cycle with 4, 8, 12 and 16 tokens of
kda_replay_verify   history, the last step flushing. FlashInfer takes bf16 states only.
gdn_recover_verify  RecoverSSM's verify of 4 tokens, which leaves records and stores no state.
kda_recover_verify  On Hopper FlashInfer gives only the outputs, so it has less to do.
kda_recover         That and the commit of all 4, per layer. One commit covers 16 layers.
"""

from __future__ import annotations

import gc
import json
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from delta_cases import Case, all_cases
from delta_inputs import (
    DRAFT,
    HERE,
    Model,
    Result,
    Tensors,
    randn,
    reference,
    rel_err,
)
from delta_ops import (
    commit_context,
)
from delta_plans import tilelang_library
from timing import Launch, Record, Timer, command_line, describe, environment, processes

ROTATION_BYTES, COMMIT_LAYERS, ERROR_LIMIT = 256_000_000, 16, 3e-2
VERSIONS = {"vllm": "0.35.0", "flashinfer": "0.7.8", "flashqla": "0.1.3", "fla": "0.6.2"}


def tune_quickly(shard: tuple[int, int] = (0, 1)) -> None:
    """Has Triton tune anew over this share of its configs, with four launches for each."""
    tuner = triton.runtime.Autotuner

    def bench(launch: Callable[[], None], **_: Any) -> list[float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        launch()
        torch.cuda._sleep(600_000)  # so that the launches queue up
        start.record()
        for _launch in range(3):
            launch()
        end.record()
        end.synchronize()
        return [start.elapsed_time(end)] * 3

    for kernel in (x for x in gc.get_objects() if type(x).__name__.endswith("Autotuner")):
        kernel.cache.clear()
    tuner.prune = getattr(tuner, "prune", tuner.prune_configs)
    tuner.prune_configs = lambda *a: (c := tuner.prune(*a))[shard[0] % len(c) :: shard[1]]
    tuner.do_bench = staticmethod(bench)


def copy_set(steps: list[Tensors]) -> list[Tensors]:
    """Tensors that the steps share stay shared. All sets share the parameters and indices."""
    shared = ("A_log", "dt_bias", "taps", "norm")
    own = (
        x for t in steps for name, x in t.items() if name not in shared and x.is_floating_point()
    )
    copies = {key: x.clone() for key, x in {id(x): x for x in own}.items()}
    return [{name: copies.get(id(x), x) for name, x in t.items()} for t in steps]


def with_commit(launch: Launch, m: Model, layers: Sequence[Tensors]) -> Launch:
    """`launch`, and then the commit of every token in those layers."""
    starts = range(0, len(layers), COMMIT_LAYERS)
    groups = [commit_context(m, layers[i : i + COMMIT_LAYERS]) for i in starts]
    args = (layers[0]["accepted"] * DRAFT, layers[0]["slots"][:, 0], layers[0]["cu_seqlens"])

    def both() -> Tensor:
        out = launch()
        for group in groups:
            group.commit(*args)
        return out

    return both


def check(case: Case, call: Callable[[Model, Tensors], Result], steps: list[Tensors]) -> Record:
    """Runs one cycle, and returns its errors against the reference."""
    m, slots = case.m, steps[0]["slots"].long()
    exact = stored = steps[0]["state"][slots[:, 0]].double()
    outs, exact_outs = [], []
    for t in steps:
        before, (y, exact) = exact, reference(m, t, exact)
        if "z" in t:
            y = y * (y.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * t["z"].double().sigmoid()
        out, state = call(m, t)
        outs.append(out.reshape(y.shape).clone())
        exact_outs.append(y)
        stored = before if case.form in ("replay_verify", "recover_verify") else exact
    if case.form == "recover":
        with_commit(lambda: out, m, steps)()
    state = state[slots[:, -1]] if len(state) > len(slots) else state
    return {"out": rel_err(torch.cat(outs), torch.cat(exact_outs)), "state": rel_err(state, stored)}


def rotation(
    case: Case, call: Callable[[Model, Tensors], Result], steps: list[Tensors]
) -> list[Launch]:
    count = max(2, math.ceil(ROTATION_BYTES / case.min_bytes))
    if case.form == "recover":
        count = COMMIT_LAYERS * math.ceil(count / COMMIT_LAYERS)
    steps = steps[1:] if case.form == "replay_verify" else steps
    sets = [steps, *(copy_set(steps) for _ in range(count - 1))]

    def launch(t: Tensors) -> Tensor:
        return call(case.m, t)[0]

    launches: list[Launch] = [partial(launch, t) for step in zip(*sets) for t in step]
    if case.form == "recover":
        launches[-1] = with_commit(launches[-1], case.m, [steps[0] for steps in sets])
    return launches


def measure_case(case: Case) -> Record:
    timer, errors = Timer(case.min_bytes), {}
    for variant in case.variants:
        try:
            torch.manual_seed(0)
            if case.form == "prefill" and variant.name == "triton":
                tune_quickly()
            call, steps = variant.bound(), case.inputs()
            error = errors[variant.name] = check(case, call, steps)
            if not all(value < ERROR_LIMIT for value in error.values()):
                raise ValueError(f"wrong results: {error}")
            launches = rotation(case, call, steps)
            if len(case.variants) > 1:
                timer(variant.name, launches)
            else:  # nothing to choose between
                timer.trials[variant.name], timer.rotations[variant.name] = 0, launches
        except Exception as failure:  # noqa: BLE001 (one failure must not end the run)
            timer.errors[variant.name] = describe(failure)
    result = timer.result()
    return result if "error" in result else result | {"rel_err": errors[result["variant"]]}


def measure(cases: Sequence[Case], log: Path) -> None:
    """Stops after a case that leaves the context unusable."""
    torch.set_grad_enabled(False)
    for case in cases:
        torch.cuda.synchronize()
        start, record = time.monotonic(), case.header()
        try:
            record |= measure_case(case)
        except Exception as error:  # noqa: BLE001 (one failure must not end the run)
            record["error"] = describe(error)
        outcome = record.get("error") or f"{record['us']:9.2f} us  {record['variant']}"
        spent = time.monotonic() - start
        print(f"{case.op:19}{case.shape:18}{case.peer:11}{outcome}  ({spent:.1f} s)", flush=True)
        with log.open("a") as file:
            file.write(json.dumps(record) + "\n")


def precompile(cases: Sequence[Case], shard: tuple[int, int]) -> None:
    """Fills Triton's cache on disk. A failure here shows again when timing."""
    torch.set_grad_enabled(False)
    tune_quickly(shard)
    for case in cases:
        steps = case.inputs()
        case.variants[0].bound()(case.m, steps[0])
        if case.form == "recover":
            with_commit(partial(randn, 1), case.m, steps * COMMIT_LAYERS)()
        if case.batch == "b1":
            reference(case.m, steps[0], steps[0]["state"][:1])


def compile_all(cases: Sequence[Case], jobs: int) -> None:
    with processes(jobs) as pool:
        plans = (HERE / f"plans/{v.plan}.json" for case in cases for v in case.variants)
        text = "".join(path.read_text() for path in plans if path.exists())
        for name in set(re.findall(r"tile_\w+", text)):
            pool.submit(tilelang_library, name)
        builds: dict[tuple[str, str, Model], list[Case]] = {}
        for case in cases:
            if case.variants[0].name == "triton":
                builds.setdefault((case.form.split("_")[0], case.peer, case.m), []).append(case)
        for (form, *_), group in builds.items():
            shards = 8 if form == "prefill" else 1
            for shard in range(shards):
                pool.submit(precompile, group[:1] if shards > 1 else group, (shard, shards))


def main() -> None:
    cases = all_cases()
    ops = list(dict.fromkeys(case.op for case in cases))
    peers = list(dict.fromkeys(case.peer for case in cases))
    parser = command_line(__doc__, ops, peers, Path("delta_peers.json"))
    parser.add_argument("--skip", type=Path, help="keep the times in this report, and add the rest")
    args = parser.parse_args()

    earlier = json.loads(args.skip.read_text())["records"] if args.skip else []
    timed = {(r["op"], r["shape"], r["peer"]) for r in earlier if "us" in r}
    cases = [
        case
        for case in sorted(cases, key=lambda case: ops.index(case.op))
        if case.op in args.ops and case.peer in args.peers and re.search(args.shapes, case.shape)
        if (case.op, case.shape, case.peer) not in timed
    ]
    if not cases:
        parser.error("no case matches; see --list")
    if args.list:
        for case in cases:
            print(f"{case.op:19}{case.shape:18}{case.peer:11}{case.min_bytes:14,} bytes")
        return

    os.environ["FLA_CACHE_RESULTS"] = "0"
    start, log = time.monotonic(), args.out.with_suffix(".jsonl")
    log.write_text("")
    compile_all(cases, args.jobs)
    print(f"compiled in {time.monotonic() - start:.0f} s", flush=True)
    if args.compile_only:
        return
    with processes(1) as pool:
        report = pool.submit(environment, VERSIONS).result()
    args.out.write_text(json.dumps(report) + "\n")
    done: list[Record] = []
    while len(done) < len(cases):
        with processes(1) as pool:
            failure = pool.submit(measure, cases[len(done) :], log).exception()
        before, done = len(done), [json.loads(line) for line in log.read_text().splitlines()]
        if failure and len(done) == before:
            done.append(cases[before].header() | {"error": describe(failure)})
            log.write_text("".join(json.dumps(record) + "\n" for record in done))
    report["records"] = [record for record in earlier if "us" in record] + done
    args.out.write_text(json.dumps(report, indent=1) + "\n")
    log.unlink()


if __name__ == "__main__":
    main()
