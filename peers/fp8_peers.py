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
3. Replay once, then time one more replay, t, and let R = ceil(0.25 s / t). Queue R untimed and
   max(R, 11) timed replays back to back, with an event between timed replays and a single
   synchronisation at the end.
4. `us` is the median replay time divided by L; `us_min` and `us_max` are the extremes.

These are sustained rates. A large GEMM can run over 10% faster in a short burst, so a shorter
warm-up gives better but less repeatable numbers. Even so, GEMMs with M >= 512 move by up to 6%
between runs, and torch.compile does not always pick the same tiles at small M: to compare closely,
run the peer and the candidate on the same card, one after the other.

`gb_s` counts each input and output byte once, scales included; `tflop_s` counts 2 M N K.
`rel_err` is |out - ref| / |ref| in the 2-norm on set 0, with ref computed in float64: from the
dequantised operands for a GEMM, and without any quantisation for a quantiser (so about 0.026).
A peer that fails gets a record with `error` and no time.
"""

import argparse
import functools
import importlib
import itertools
import json
import math
import multiprocessing
import os
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

DEVICE = "cuda"
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128
RMS_EPSILON = 1e-6

ROTATED_BYTES = 200_000_000
MIN_SETS, MAX_SETS = 2, 256
MIN_LAUNCHES = 64
PHASE_US = 250_000
MIN_TIMED_REPLAYS = 11

GEMM_M = (1, 16, 64, 128, 512, 4096)
GEMM_NK = ((4096, 7168), (7168, 2048), (24576, 1536), (7168, 16384), (2112, 7168))
QUANT_M = (1, 64, 4096, 16384)
HIDDEN = 7168

Call = Callable[[], Any]
"""Runs a peer once on one input set and returns its freshly allocated output."""
Peer = Callable[..., Call]
"""Takes one input set, does any untimed preparation and returns the call."""
Record = dict[str, Any]


# Loading the peers


def vllm_python() -> Any:
    return importlib.import_module("vllm_fp8")


@functools.cache
def vllm_cuda() -> Any:
    torch.ops.load_library(str(Path(__file__).with_name("vllm_ops.so")))
    return vllm_python()


@functools.cache
def deep_gemm() -> Any:
    if nvcc := shutil.which("nvcc"):
        os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))
    return importlib.import_module("deep_gemm")


# Data


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def quantise_blocks(x: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Quantises a matrix with one scale per `rows` x 128 block; edge blocks may be partial."""
    m, k = x.shape
    padded = F.pad(x.float(), (0, -k % BLOCK, 0, -m % rows))
    blocks = padded.view(-1, rows, padded.shape[1] // BLOCK, BLOCK)
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True).clamp(min=1e-4) / FP8_MAX
    q = (blocks / scale).clamp(-FP8_MAX, FP8_MAX).view_as(padded)[:m, :k]
    return q.contiguous().to(FP8), scale[:, 0, :, 0].contiguous()


def dequantise_blocks(q: Tensor, scale: Tensor, rows: int, columns: int = BLOCK) -> Tensor:
    full = scale.double().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return q.double() * full[: q.shape[0], : q.shape[1]]


def column_major(scale: Tensor, align: int = 1) -> Tensor:
    """Copies scales to a column-major buffer whose column stride is a multiple of `align`."""
    m, groups = scale.shape
    return scale.new_ones(groups, m + -m % align).t()[:m].copy_(scale)


def relative_error(out: Tensor, ref: Tensor) -> float:
    return float((out.double() - ref).norm() / ref.norm())


# GEMM peers: (a [M, K], a_scale [M, K/128], w [N, K], w_scale [N/128, K/128]) -> [M, N]


def gemm_deepgemm(a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, pdl: bool = True) -> Call:
    """vLLM turns programmatic dependent launch on, so consecutive launches may overlap."""
    library, a_scale = deep_gemm(), column_major(a_scale, align=4)
    library.set_pdl(pdl)

    def call() -> Tensor:
        out = a.new_empty((len(a), len(w)), dtype=torch.bfloat16)
        library.fp8_gemm_nt((a, a_scale), (w, w_scale), out, disable_ue8m0_cast=True)
        return out

    return call


def gemm_cublas(
    a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Call:
    """cuBLAS wants M to be a multiple of 4; the padding is done beforehand and is not timed."""
    m, pad = len(a), (0, 0, 0, -len(a) % 4)
    a, a_scale = F.pad(a.view(torch.uint8), pad).view(FP8), column_major(F.pad(a_scale, pad))
    return lambda: torch._scaled_mm(a, w.t(), a_scale, w_scale.t(), out_dtype=dtype)[:m]


def gemm_cutlass(
    a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Call:
    vllm, a_scale = vllm_cuda(), column_major(a_scale)
    return lambda: vllm.cutlass_scaled_mm(a, w.t(), a_scale, w_scale.t(), dtype)


def gemm_triton(
    a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Call:
    """Uses vLLM's tuned tile sizes, which exist for the five default shapes on H100 SXM."""
    vllm = vllm_python()
    return lambda: vllm.w8a8_triton_block_scaled_mm(a, w, a_scale, w_scale, [BLOCK, BLOCK], dtype)


def gemm_bf16(a: Tensor, a_scale: Tensor, w: Tensor, w_scale: Tensor) -> Call:
    """Not FP8: the same product on operands dequantised to bf16 beforehand."""
    a = dequantise_blocks(a, a_scale, 1).bfloat16()
    w = dequantise_blocks(w, w_scale, BLOCK).bfloat16()
    return lambda: torch.matmul(a, w.t())


GEMM_PEERS: dict[str, Peer] = {
    "deepgemm": gemm_deepgemm,
    "deepgemm_no_pdl": functools.partial(gemm_deepgemm, pdl=False),
    "cublas": gemm_cublas,
    "vllm_cutlass": gemm_cutlass,
    "vllm_triton": gemm_triton,
    "bf16_matmul": gemm_bf16,
}


# Quantiser peers: x [M, K] -> (q, scale)

QUANT_OPS = {  # (group shape with -1 for a whole axis, column-major scales)
    "quant_tensor": ((-1, -1), False),
    "quant_token": ((1, -1), False),
    "quant_group": ((1, BLOCK), False),
    "quant_group_colmajor": ((1, BLOCK), True),
}


def quantiser(op: str) -> Any:
    vllm, (group, by_column) = vllm_python(), QUANT_OPS[op]
    return vllm.QuantFP8(
        static=False,
        group_shape=vllm.GroupShape(*group),
        column_major_scales=by_column,
        tma_aligned_scales=by_column,
        use_ue8m0=False,
    )


@functools.cache
def compiled_quantiser(op: str) -> Callable[[Tensor], Any]:
    importlib.import_module("torch._dynamo.config").recompile_limit = 1024  # type: ignore[attr-defined]
    # Tile sizes picked while several warm-up processes shared the GPU must not be reused.
    options = {"autotune_local_cache": False}
    return torch.compile(
        quantiser(op).forward_native, dynamic=False, fullgraph=True, options=options
    )


def quant_cuda(op: str, x: Tensor) -> Call:
    vllm_cuda().current_platform.use_cuda_ops = True
    return functools.partial(quantiser(op).forward_cuda, x)


def quant_triton(op: str, x: Tensor) -> Call:
    vllm_python().current_platform.use_cuda_ops = False
    return functools.partial(quantiser(op).forward_cuda, x)


def quant_compiled(op: str, x: Tensor) -> Call:
    return functools.partial(compiled_quantiser(op), x)


def rmsnorm_quant_cuda(x: Tensor, weight: Tensor) -> Call:
    fused = vllm_cuda().rms_norm_per_block_quant
    return lambda: fused(x, weight, RMS_EPSILON, FP8, [1, BLOCK], is_scale_transposed=True)


def silu_mul_quant_cuda(x: Tensor) -> Call:
    fused = vllm_cuda().silu_and_mul_per_block_quant
    return lambda: fused(x, BLOCK, FP8, is_scale_transposed=True)


# Ceilings


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, tile: tl.constexpr) -> None:
    offsets = tl.program_id(0) * tile + tl.arange(0, tile)
    tl.store(target + offsets, tl.load(source + offsets))


def copy_kernel(x: Tensor, tile: int = 2048) -> Call:
    def call() -> Tensor:
        out = torch.empty_like(x)
        _copy[(x.numel() // tile,)](x, out, tile)
        return out

    return call


def copy_memcpy(x: Tensor) -> Call:
    """Becomes a memcpy node of the graph, which is not the fastest way to copy."""
    return x.clone


def plain_fp8_gemm(a: Tensor, w: Tensor, fast: bool) -> Call:
    one = torch.ones((), device=DEVICE)
    return lambda: torch._scaled_mm(
        a, w.t(), one, one, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


@triton.jit
def _nothing() -> None:
    pass


def empty_kernel() -> Call:
    return lambda: _nothing[(1,)](num_warps=1)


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


def quant_error(out: tuple[Tensor, Tensor], ref: Tensor) -> float:
    q, scale = out[0], torch.atleast_2d(out[1])
    rows, columns = q.shape[0] // scale.shape[0], q.shape[1] // scale.shape[1]
    return relative_error(dequantise_blocks(q, scale, rows, columns), ref.double())


def quant_workload(case: Case) -> Workload:
    peers = {"vllm_cuda": quant_cuda, "torch_compile": quant_compiled}
    if case.op.startswith("quant_group"):
        peers["vllm_triton"] = quant_triton
    bound: dict[str, Peer] = {name: functools.partial(f, case.op) for name, f in peers.items()}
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
    for op in args.ops:
        if op in CEILING_SHAPES:
            yield Case(op, *CEILING_SHAPES[op])
        elif op == "gemm":
            yield from (Case(op, m, n, k) for n, k in args.nk for m in args.m or GEMM_M)
        else:
            yield from (Case(op, m, 0, args.hidden) for m in args.m or QUANT_M)


# Timing


def size_in_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    return sum(map(size_in_bytes, value)) if isinstance(value, tuple) else 0


def time_replays(graph: torch.cuda.CUDAGraph, untimed: int, timed: int) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(timed + 1)]
    for _ in range(untimed):
        graph.replay()
    events[0].record()
    for event in events[1:]:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def time_calls(calls: Sequence[Call], launches: int) -> list[float]:
    """Returns microseconds per call for each timed replay."""
    outputs: list[Any] = [None] * len(calls)  # Held so that outputs rotate as well.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for i in range(launches):
            outputs[i % len(calls)] = None
            outputs[i % len(calls)] = calls[i % len(calls)]()
    replays = math.ceil(PHASE_US / time_replays(graph, untimed=1, timed=1)[0])
    times = time_replays(graph, untimed=replays, timed=max(replays, MIN_TIMED_REPLAYS))
    return [us / launches for us in times]


def measure(load: Workload, name: str, sets: Sequence[tuple[Tensor, ...]]) -> Record:
    calls = [load.peers[name](*inputs) for inputs in sets]
    out = calls[0]()
    launches = math.ceil(MIN_LAUNCHES / len(sets)) * len(sets)
    times = time_calls(calls, launches)
    us = statistics.median(times)
    input_bytes = size_in_bytes(sets[0])
    if name == "bf16_matmul":
        input_bytes = 2 * (sets[0][0].numel() + sets[0][2].numel())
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
        record["rel_err"] = float(f"{load.error(out, *sets[0]):.3g}")
    rotated_mb = round(len(sets) * input_bytes / 1e6, 1)
    return record | {"sets": len(sets), "launches": launches, "rotated_mb": rotated_mb}


def peer_names(case: Case, wanted: Sequence[str] | None) -> list[str]:
    return [name for name in WORKLOADS[case.op](case).peers if not wanted or name in wanted]


def run_case(case: Case, names: Sequence[str]) -> Iterator[Record]:
    load = WORKLOADS[case.op](case)
    first = load.make_inputs()
    count = min(max(math.ceil(ROTATED_BYTES / max(size_in_bytes(first), 1)), MIN_SETS), MAX_SETS)
    sets = [first, *(load.make_inputs() for _ in range(count - 1))]
    for name in names:
        record: Record = {key: value for key, value in vars(case).items() if value} | {"peer": name}
        try:
            record |= measure(load, name, sets)
        except Exception as failure:  # noqa: BLE001 (one failure must not end the run)
            record["error"] = f"{type(failure).__name__}: {failure}"[:400]
        yield record


def compile_case(case: Case, name: str) -> None:
    """Calls a peer once, which fills its compiler's cache on disk."""
    load = WORKLOADS[case.op](case)
    load.peers[name](*load.make_inputs())()
    torch.cuda.synchronize()


def precompile(plan: Sequence[tuple[Case, list[str]]], jobs: int) -> None:
    """Compiles in parallel ahead of the timing. Failures show up again, and are recorded, there."""
    slow = ("torch_compile", "deepgemm", "vllm_triton")
    tasks = [(case, name) for name in slow for case, names in plan if name in names]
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
    parser.add_argument("--ops", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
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
        "device": torch.cuda.get_device_name(),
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
            print(
                case.op,
                shape,
                record["peer"],
                record.get("error") or f"{record['us']} us",
                flush=True,
            )


if __name__ == "__main__":
    main()
