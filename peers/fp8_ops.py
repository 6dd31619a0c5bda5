"""Each peer's form of each FP8 op, and the data that they take."""

import functools
import importlib
import os
import shutil
from collections.abc import Callable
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
# vLLM gives FlashInfer the batches below 32, whose specialised kernel takes those up to 24.
MOST_TOKENS = {"flashinfer": 31, "flashinfer_specialized": 24}

Call = Callable[[], Any]
"""Runs a peer once on one input set and returns its freshly allocated output."""
Peer = Callable[..., Call]
"""Takes one input set, does any untimed preparation and returns the call."""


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


@functools.cache
def flashinfer(name: str) -> Any:
    """Builds one of the modules behind `flashinfer.gemm.fp8_blockscale_gemm_sm90`."""
    specs = importlib.import_module("flashinfer.jit.gemm.fp8_blockscale")
    return getattr(specs, f"gen_{name}_sm90_module")().build_and_load()


@functools.cache
def flashinfer_runner() -> Any:
    module = flashinfer("fp8_blockscale_gemm")
    headers = Path(__file__).parent / "flashinfer/data/csrc/nv_internal/tensorrt_llm"
    module.set_deepgemm_jit_include_dirs([str(headers)])
    return module.init()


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
    """The scales in columns whose stride is a multiple of `align`, copied only if need be."""
    m, groups = scale.shape
    if scale.stride(1) == m + -m % align and (m == 1 or scale.stride(0) == 1):
        return scale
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
    """cuBLAS wants M to be a multiple of 4; in `gemm` the padding is not timed."""
    m, pad = len(a), (0, 0, 0, -len(a) % 4)
    if any(pad):
        a, a_scale = F.pad(a.view(torch.uint8), pad).view(FP8), F.pad(a_scale, pad)
    a_scale = column_major(a_scale)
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


def gemm_flashinfer(a: Tensor, a_scale: Tensor | None, w: Tensor, w_scale: Tensor) -> Call:
    """The route that vLLM takes. Without scales, `a` is bf16 and it quantises that first."""
    runner = flashinfer_runner()
    a_scale = None if a_scale is None else column_major(a_scale, align=4)

    def call() -> Tensor:
        out = a.new_empty((len(a), len(w)), dtype=torch.bfloat16)
        size = runner.get_workspace_size(len(a), *w.shape)
        workspace = a.new_empty(max(size, 1), dtype=torch.uint8)
        runner.configure_workspace(workspace)
        runner.run_gemm(a, w, out, a_scale, w_scale)
        return out

    return call


GEMM_PEERS: dict[str, Peer] = {
    "deepgemm": gemm_deepgemm,
    "deepgemm_no_pdl": functools.partial(gemm_deepgemm, pdl=False),
    "cublas": gemm_cublas,
    "vllm_cutlass": gemm_cutlass,
    "vllm_triton": gemm_triton,
    "flashinfer": gemm_flashinfer,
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


QUANT_PEERS: dict[str, Peer] = {
    "vllm_cuda": quant_cuda,
    "torch_compile": quant_compiled,
    "vllm_triton": quant_triton,
}


def rmsnorm_quant_cuda(x: Tensor, weight: Tensor) -> Call:
    fused = vllm_cuda().rms_norm_per_block_quant
    return lambda: fused(x, weight, RMS_EPSILON, FP8, [1, BLOCK], is_scale_transposed=True)


def silu_mul_quant_cuda(x: Tensor) -> Call:
    fused = vllm_cuda().silu_and_mul_per_block_quant
    return lambda: fused(x, BLOCK, FP8, is_scale_transposed=True)


# Whole linear layers: (x [M, K], w [N, K], w_scale [N/128, K/128]) -> [M, N]


def linear_pair(quant: str, gemm: str, x: Tensor, w: Tensor, w_scale: Tensor) -> Call:
    # A single row of scales is already a column-major matrix without padding.
    wants_rows = gemm == "vllm_triton" or (gemm == "vllm_cutlass" and len(x) == 1)
    quantise = QUANT_PEERS[quant]("quant_group" if wants_rows else "quant_group_colmajor", x)
    return lambda: GEMM_PEERS[gemm](*quantise(), w, w_scale)()


def linear_specialized(x: Tensor, w: Tensor, w_scale: Tensor) -> Call:
    """FlashInfer's one-kernel layer, also at the shapes for which it would not choose that."""
    module = flashinfer("fp8bs_gemm_decodem")

    def call() -> Tensor:
        out = x.new_empty((len(x), len(w)))
        if not module.try_run(x, w, w_scale, 0.0, out):
            raise RuntimeError("its clusters do not fit")
        return out

    return call


LINEAR_PEERS: dict[str, Peer] = {
    **{
        f"{quant}+{gemm}": functools.partial(linear_pair, quant, gemm)
        for quant in QUANT_PEERS
        for gemm in ("deepgemm", "deepgemm_no_pdl", "cublas", "vllm_cutlass", "vllm_triton")
    },
    "flashinfer": lambda x, w, w_scale: gemm_flashinfer(x, None, w, w_scale),
    "flashinfer_specialized": linear_specialized,
}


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
