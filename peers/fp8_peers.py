"""Times other implementations of FP8 quantisation and block-scaled GEMM on a Hopper GPU.

Run it from a folder made by stage_fp8.py; it needs PyTorch >= 2.11 (CUDA 13), Triton and nvcc.

    python fp8_peers.py --out all.json
    python fp8_peers.py --ops gemm --m 1 4096 --nk 4096x7168 --out gemm.json
    python fp8_peers.py --ops quant_group --peers vllm_cuda --out quant.json

Timing method (copy it exactly to get comparable numbers):

1. Make S independent random input sets, S = ceil(200 MB / input bytes of one set), at least 2
   and at most 256. Weights rotate too, and each set has an output of its own. Only the M = 1
   quantisers hit the cap and so run from L2; `rotated_mb` in each record says how much rotated.
   Values are standard normal, rounded to bf16; FP8 operands are such values quantised with
   1x128 (activations) or 128x128 (weights) scales. Power draw, and so speed, depends on the data.
2. Capture one CUDA graph of L calls on one stream, call i using set i mod S, where L is the
   smallest multiple of S that is at least 64. A call is everything the op needs, even if that is
   several kernels. Scales are already in the layout the peer wants; that is not timed.
3. Replay once, then take the median t of three more (`trial_us`, a call). Only the three fastest
   peers go on, and of those only the ones within 15% of the first.
4. Let R = ceil(0.25 s / t). Queue R untimed and max(R, 11) timed replays back to back, with an
   event between timed replays and a single synchronisation at the end.
5. `us` is the median replay time divided by L; `us_min` and `us_max` are the extremes.

These are sustained rates. A large GEMM can run over 10% faster in a short burst, so a shorter
warm-up gives better but less repeatable numbers. Even so, GEMMs with M >= 512 move by up to 6%
between runs, and torch.compile does not always pick the same tiles at small M: to compare closely,
run the peer and the candidate on the same card, one after the other.

`gb_s` counts each input and output byte once, scales included; `tflop_s` counts 2 M N K.
`rel_err` is |out - ref| / |ref| in the 2-norm on set 0, with ref computed in float64: from the
dequantised operands for a GEMM, and from unquantised activations otherwise (so about 0.026).
A peer that fails, or is off by more than 0.05, gets a record with `error` and no time.

`linear` is the whole layer, from bf16 activations. Its peers are FlashInfer's two routes, and every
quantiser with `deepgemm`, `deepgemm_no_pdl`, `cublas`, `vllm_cutlass` or `vllm_triton`, named
`quantiser+gemm`.
"""

import argparse
import functools
import json
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from fp8_ops import (
    BLOCK,
    GEMM_PEERS,
    LINEAR_PEERS,
    MOST_TOKENS,
    QUANT_OPS,
    QUANT_PEERS,
    RMS_EPSILON,
    Peer,
    copy_kernel,
    copy_memcpy,
    dequantise_blocks,
    empty_kernel,
    normal,
    plain_fp8_gemm,
    quantise_blocks,
    relative_error,
    rmsnorm_quant_cuda,
    silu_mul_quant_cuda,
)
from fp8_timing import Rotation

ROTATED_BYTES = 200_000_000
MIN_SETS, MAX_SETS = 2, 256
FINALISTS, FINALIST_MARGIN = 3, 1.15
MAX_RELATIVE_ERROR = 0.05

GEMM_M = (1, 16, 64, 128, 512, 4096)
LINEAR_M = (1, 16, 128, 4096)
GEMM_NK = ((4096, 7168), (7168, 2048), (24576, 1536), (7168, 16384), (2112, 7168))
QUANT_M = (1, 64, 4096, 16384)
HIDDEN = 7168

Record = dict[str, Any]


# Workloads


@dataclass(frozen=True)
class Case:
    """One op at one shape; `k` is the row length of a quantiser's output."""

    op: str
    m: int = 0
    n: int = 0
    k: int = 0


@dataclass(frozen=True)
class Workload:
    peers: dict[str, Peer]
    make_inputs: Callable[[], tuple[Tensor, ...]]
    error: Callable[..., float] | None = None
    """Takes a call's output followed by its inputs."""
    flops: int = 0


def gemm_workload(case: Case) -> Workload:
    def make_inputs() -> tuple[Tensor, ...]:
        a, w = normal(case.m, case.k), normal(case.n, case.k)
        return *quantise_blocks(a, 1), *quantise_blocks(w, BLOCK)

    def error(out: Tensor, a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor) -> float:
        ref = dequantise_blocks(a, a_scale, 1) @ dequantise_blocks(w, w_scale, BLOCK).t()
        return relative_error(out, ref)

    return Workload(GEMM_PEERS, make_inputs, error, 2 * case.m * case.n * case.k)


def bf16_workload(case: Case) -> Workload:
    return Workload(
        {"cublas": lambda x, w: functools.partial(F.linear, x, w)},
        lambda: (normal(case.m, case.k), normal(case.n, case.k)),
        lambda out, x, w: relative_error(out, x.double() @ w.double().t()),
        2 * case.m * case.n * case.k,
    )


def linear_workload(case: Case) -> Workload:
    return Workload(
        LINEAR_PEERS,
        lambda: (normal(case.m, case.k), *quantise_blocks(normal(case.n, case.k), BLOCK)),
        lambda out, x, w, w_scale: relative_error(
            out, x.double() @ dequantise_blocks(w, w_scale, BLOCK).t()
        ),
        2 * case.m * case.n * case.k,
    )


def quant_error(out: tuple[Tensor, Tensor], ref: Tensor) -> float:
    q, scale = out[0], torch.atleast_2d(out[1])
    rows, columns = q.shape[0] // scale.shape[0], q.shape[1] // scale.shape[1]
    return relative_error(dequantise_blocks(q, scale, rows, columns), ref.double())


def quant_workload(case: Case) -> Workload:
    bound: dict[str, Peer] = {
        name: functools.partial(f, case.op) for name, f in QUANT_PEERS.items()
    }
    if not case.op.startswith("quant_group"):
        del bound["vllm_triton"]
    return Workload(bound, lambda: (normal(case.m, case.k),), quant_error)


def rmsnorm_workload(case: Case) -> Workload:
    return Workload(
        {"vllm_cuda": rmsnorm_quant_cuda},
        lambda: (normal(case.m, case.k), 1 + normal(case.k) / 8),
        lambda out, x, w: quant_error(
            out, F.rms_norm(x.double(), w.shape, w.double(), RMS_EPSILON)
        ),
    )


def silu_mul_workload(case: Case) -> Workload:
    return Workload(
        {"vllm_cuda": silu_mul_quant_cuda},
        lambda: (normal(case.m, 2 * case.k),),
        lambda out, x: quant_error(out, F.silu(x[:, : case.k].double()) * x[:, case.k :]),
    )


def plain_gemm_workload(case: Case) -> Workload:
    def make_inputs() -> tuple[Tensor, ...]:
        a, w = normal(case.m, case.k), normal(case.n, case.k)
        return quantise_blocks(a, 1)[0], quantise_blocks(w, BLOCK)[0]

    return Workload(
        {
            "cublas": functools.partial(plain_fp8_gemm, fast=False),
            "cublas_fast_accum": functools.partial(plain_fp8_gemm, fast=True),
        },
        make_inputs,
        lambda out, a, w: relative_error(out, a.double() @ w.double().t()),
        2 * case.m * case.n * case.k,
    )


WORKLOADS: dict[str, Callable[[Case], Workload]] = {
    "ceiling_launch": lambda _: Workload({"empty_kernel": empty_kernel}, tuple),
    "ceiling_copy": lambda c: Workload(
        {"kernel": copy_kernel, "memcpy": copy_memcpy}, lambda: (normal(c.m, c.k),)
    ),
    "ceiling_fp8": plain_gemm_workload,
    "gemm": gemm_workload,
    "gemm_sweep": gemm_workload,
    "gemm_bf16": bf16_workload,
    "linear": linear_workload,
    **dict.fromkeys(QUANT_OPS, quant_workload),
    "rmsnorm_quant_group": rmsnorm_workload,
    "silu_mul_quant_group": silu_mul_workload,
}
CEILING_SHAPES = {
    "ceiling_launch": (0, 0, 0),
    "ceiling_copy": (32768, 0, 16384),  # 1 GiB of bf16
    "ceiling_fp8": (8192, 8192, 8192),
}


def select_cases(args: argparse.Namespace) -> Iterator[Case]:
    for op, _, shape in (name.partition("/") for name in args.cases):
        yield Case(op, *map(int, shape.split("x")))
    for op in args.ops:
        if op in CEILING_SHAPES:
            yield Case(op, *CEILING_SHAPES[op])
        elif op.startswith("gemm") or op == "linear":
            tokens = args.m or (LINEAR_M if op == "linear" else GEMM_M)
            yield from (Case(op, m, n, k) for n, k in args.nk for m in tokens)
        else:
            yield from (Case(op, m, 0, args.hidden) for m in args.m or QUANT_M)


# Timing


def size_in_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return sum(map(size_in_bytes, value)) if isinstance(value, tuple) else 0


def measure(load: Workload, rotation: Rotation, inputs: tuple[Tensor, ...]) -> Record:
    times, out, sets = rotation.sustained(), rotation.outputs[0], len(rotation.calls)
    us = statistics.median(times)
    input_bytes = size_in_bytes(inputs)
    record: Record = {
        "us": round(us, 3),
        "us_min": round(min(times), 3),
        "us_max": round(max(times), 3),
    }
    if load.flops:
        record["tflop_s"] = round(load.flops / us / 1e6, 1)
    if input_bytes:
        record["gb_s"] = round((input_bytes + size_in_bytes(out)) / us / 1e3, 1)
    if load.error:
        record["rel_err"] = float(f"{load.error(out, *inputs):.3g}")
        if not record["rel_err"] <= MAX_RELATIVE_ERROR:
            return {"error": f"a relative error of {record['rel_err']}"}
    rotated_mb = round(sets * input_bytes / 1e6, 1)
    return record | {"sets": sets, "launches": rotation.launches, "rotated_mb": rotated_mb}


def peer_names(case: Case, wanted: Sequence[str] | None) -> list[str]:
    return [
        name
        for name in WORKLOADS[case.op](case).peers
        if (not wanted or set(name.split("+")) <= set(wanted))
        and case.m <= MOST_TOKENS.get(name, case.m)
    ]


def run_case(case: Case, names: Sequence[str]) -> Iterator[Record]:
    load = WORKLOADS[case.op](case)
    first = load.make_inputs()
    count = min(max(math.ceil(ROTATED_BYTES / max(size_in_bytes(first), 1)), MIN_SETS), MAX_SETS)
    sets = [first, *(load.make_inputs() for _ in range(count - 1))]
    header: Record = {key: value for key, value in vars(case).items() if value}
    rotations: dict[str, Rotation] = {}
    for name in names:
        try:
            calls = [load.peers[name](*inputs) for inputs in sets]
            calls[0]()
            rotations[name] = Rotation(calls)
        except Exception as failure:  # noqa: BLE001 (one failure must not end the run)
            yield header | {"peer": name, "error": f"{type(failure).__name__}: {failure}"[:400]}

    finalists: list[float] = []
    for name, rotation in sorted(rotations.items(), key=lambda item: item[1].trial_us):
        record = header | {"peer": name, "trial_us": round(rotation.trial_us, 3)}
        is_close = all(rotation.trial_us <= FINALIST_MARGIN * us for us in finalists)
        if is_close and len(finalists) < FINALISTS:
            record |= measure(load, rotation, first)
            finalists += [rotation.trial_us] if "us" in record else []
        yield record


def compile_case(case: Case, name: str) -> None:
    """Calls a peer once, which fills its compiler's cache on disk."""
    load = WORKLOADS[case.op](case)
    load.peers[name](*load.make_inputs())()
    torch.cuda.synchronize()


def first_case(plan: Sequence[tuple[Case, list[str]]], name: str) -> Case:
    return next(case for case, names in plan if name in names)


def precompile(plan: Sequence[tuple[Case, list[str]]], jobs: int) -> None:
    """Compiles in parallel ahead of the timing. Failures show up again, and are recorded, there."""
    # The slowest builds come first. One pair with torch.compile builds its quantiser for all.
    slow = (*MOST_TOKENS, "torch_compile", "torch_compile+deepgemm", "deepgemm", "vllm_triton")
    tasks = [(case, name) for name in slow for case, names in plan if name in names]
    # All shapes of a FlashInfer module wait for one build, so only its first goes early.
    tasks.sort(key=lambda task: task[1] in MOST_TOKENS and task[0] != first_case(plan, task[1]))
    if jobs < 2 or len(tasks) < 4:
        return
    with ProcessPoolExecutor(min(jobs, len(tasks)), multiprocessing.get_context("spawn")) as pool:
        for case, name in tasks:
            pool.submit(compile_case, case, name)


def write_json(path: Path, header: Record, records: Sequence[Record]) -> None:
    fields = "".join(f' "{key}": {json.dumps(value)},\n' for key, value in header.items())
    rows = ",\n".join(f"  {json.dumps(record)}" for record in records)
    path.write_text(f'{{\n{fields} "records": [\n{rows}\n ]\n}}\n')


def parse_nk(text: str) -> tuple[int, int]:
    n, k = text.split("x")
    return int(n), int(k)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--ops", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--cases", nargs="+", default=[], metavar="OP/MxNxK", help="more products")
    parser.add_argument("--peers", nargs="+", help="peer names as in the records (default: all)")
    parser.add_argument("--m", nargs="+", type=int, help="token counts")
    parser.add_argument("--nk", nargs="+", type=parse_nk, default=GEMM_NK, metavar="NxK")
    parser.add_argument("--hidden", type=int, default=HIDDEN, help="row length for the quantisers")
    parser.add_argument(
        "--jobs", type=int, default=min(os.cpu_count() or 1, 12), help="compile processes"
    )
    parser.add_argument("--compile-only", action="store_true", help="fill the caches and stop")
    parser.add_argument("--out", type=Path, default=Path("fp8_peers.json"))
    args = parser.parse_args()

    plan = [(case, names) for case in select_cases(args) if (names := peer_names(case, args.peers))]
    if not plan:
        parser.error("none of these peers implements any of these ops")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    precompile(plan, args.jobs)
    if args.compile_only:
        return

    header = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "vllm": "0.35.0",
    }
    records: list[Record] = []
    for case, names in plan:
        for record in run_case(case, names):
            records.append(record)
            write_json(args.out, header, records)  # A crash keeps what came before it.
            shape = f"{case.m}x{case.n}x{case.k}" if case.n else f"{case.m}x{case.k}"
            outcome = (
                record.get("error") or f"{record.get('us', '-')} us, {record['trial_us']} tried"
            )
            print(case.op, shape, record["peer"], outcome, flush=True)


if __name__ == "__main__":
    main()
