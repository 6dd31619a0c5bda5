"""The delta rule's models, their random inputs, and the f64 recurrence that checks each peer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

Tensors = dict[str, Tensor]
Result = tuple[Tensor, Tensor]  # the outputs, and the last states or their pool

HERE = Path(__file__).parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WINDOW, DRAFT, RING_ROWS, CONV_WIDTH = 16, 4, 32, 4
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DECODE_BATCHES = (1, 16, 64, 256)
PREFILL_BATCHES = {
    "1x2048": (2048,),
    "1x8192": (8192,),
    "1x32768": (32768,),
    "8x2048": (2048,) * 8,
    "ragged64": tuple(17 + 389 * i % 997 for i in range(64)),
}


@dataclass(frozen=True)
class Model:
    rule: str
    key_heads: int
    heads: int
    lower_bound: float | None = None
    key_dim: int = 128
    value_dim: int = 128
    beta_scale: float = 1.0

    def __str__(self) -> str:
        return f"k{self.key_heads}v{self.heads}" if self.rule == "gdn" else f"h{self.heads}"

    @property
    def widths(self) -> list[int]:
        return [self.key_heads * self.key_dim] * 2 + [self.heads * self.value_dim]

    @property
    def gate_shape(self) -> tuple[int, ...]:
        return (self.heads,) if self.rule == "gdn" else (self.heads, self.key_dim)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.value_dim, self.key_dim

    @property
    def scale(self) -> float:
        return self.key_dim**-0.5


MODELS = (
    Model("gdn", 16, 32),  # Qwen3-Next 80B, Qwen3.5 35B
    Model("gdn", 16, 48),  # Qwen3.5 27B
    Model("gdn", 2, 8),  # Qwen3.5 397B on one of 8 GPUs
    Model("kda", 32, 32),  # Kimi Linear 48B
    Model("kda", 64, 64, -5.0),  # GLM-5 Next
    Model("kda", 12, 12, -5.0),  # Kimi K3 on one of 8 GPUs
)
# Those whose steps are timed too.
STEPPED = (MODELS[0], MODELS[-1])


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ints(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(lengths: Sequence[int]) -> Tensor:
    return ints([0, *itertools.accumulate(lengths)])


def head_params(m: Model, seed: int = 0) -> Tensors:
    """Drawn on the CPU, so that a plan sees the same values as its replay."""
    uniform = partial(torch.rand, generator=torch.Generator().manual_seed(seed))
    low, high = (1, 16) if m.lower_bound is None else (0.5, 2)
    dt = 1e-3 * 100 ** uniform(m.gate_shape)
    params = {"A_log": (low + (high - low) * uniform(m.heads)).log(), "dt_bias": dt.expm1().log()}
    return {name: value.bfloat16().float().to(DEVICE) for name, value in params.items()}


def token_inputs(m: Model, tokens: int) -> Tensors:
    raw = randn(tokens, sum(m.widths))
    return {
        "raw": raw,
        "qkv": F.silu(raw),
        "gate": 0.5 * randn(tokens, *m.gate_shape),
        "beta": randn(tokens, m.heads),
        "out": randn(tokens, m.heads, m.value_dim),
    }


def state_pool(m: Model, slots: int, dtype: torch.dtype) -> Tensor:
    return randn(slots, *m.state_shape, dtype=dtype).mul_(0.1)


def split(m: Model, t: Tensors) -> list[Tensor]:
    """q, k and v as views of the packed columns."""
    dims = (m.key_dim, m.key_dim, m.value_dim)
    return [x.unflatten(1, (-1, d)) for x, d in zip(t["qkv"].split(m.widths, 1), dims)]


def unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def log_decay(m: Model, t: Tensors, dtype: torch.dtype) -> Tensor:
    x, rate = t["gate"].to(dtype) + t["dt_bias"].to(dtype), t["A_log"].to(dtype).exp()
    rate = rate if m.rule == "gdn" else rate[:, None]
    return -rate * F.softplus(x) if m.lower_bound is None else m.lower_bound * (rate * x).sigmoid()


def dense(m: Model, t: Tensors) -> Tensors:
    return {
        name: x.clone(memory_format=torch.contiguous_format) for name, x in zip("qkv", split(m, t))
    }


def prefill_extras(m: Model, t: Tensors) -> Tensors:
    t = t | dense(m, t)
    initial = t["state"][t["slots"][:, 0].long()].float()
    extras = {"initial": initial, "final": torch.empty_like(initial), "v": t["v"]}
    extras["has_initial"] = torch.ones(len(initial), dtype=torch.bool, device=DEVICE)
    if m.rule == "kda":
        return extras | {"q": t["q"], "k": t["k"]}
    g = log_decay(m, t, torch.float32)
    extras |= {"g": g, "alpha": g.exp(), "weight": m.beta_scale * t["beta"].float().sigmoid()}
    return extras | {name: unit(t[name].float()).bfloat16() for name in "qk"}


def fused_extras(m: Model, t: Tensors) -> Tensors:
    """A convolution that is only its SiLU, and a norm with weights of 1."""
    taps = torch.zeros(3, CONV_WIDTH, m.heads * m.key_dim, device=DEVICE)
    taps[:, -1] = 1
    extras = {"z": randn(*t["out"].shape), "norm": torch.ones(m.value_dim, device=DEVICE)}
    history = randn(len(t["state"]), CONV_WIDTH - 1, sum(m.widths))
    return extras | ({"taps": taps, "conv": history} if m.rule == "kda" else {})


def rings(m: Model, slots: int, rows: int, dtype: torch.dtype) -> Tensors:
    zeros = partial(torch.zeros, device=DEVICE)
    return {
        "u_ring": zeros(slots, m.heads, rows, m.value_dim, dtype=dtype),
        "k_ring": zeros(slots, m.key_heads, rows, m.key_dim, dtype=dtype),
        "g_ring": zeros(slots, m.heads, rows, *m.gate_shape[1:]),
    }


def records(m: Model, t: Tensors) -> Tensors:
    shape = (len(t["slots"]), m.heads, DRAFT)
    return {
        "correction": randn(*shape, m.value_dim, dtype=torch.float32),
        "key_gate": randn(*shape, 2 * m.key_dim),
        "conv": randn(len(t["state"]), CONV_WIDTH + DRAFT - 2, sum(m.widths)),
    }


@triton.jit
def scan_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decay: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    vs, ks = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, K)
    where = state + ((row * H + head) * V + vs[:, None]) * K + ks[None, :]
    s = tl.load(where)
    for token in range(tl.load(bounds + row), tl.load(bounds + row + 1)):
        at = token * H + head
        key = tl.load(k + at * K + ks)[None, :]
        s *= tl.load(decay + at * K + ks)[None, :]
        s += (tl.load(beta + at) * (tl.load(v + at * V + vs) - tl.sum(s * key, 1)))[:, None] * key
        tl.store(out + at * V + vs, tl.sum(s * tl.load(q + at * K + ks)[None, :], 1))
    tl.store(where, s)


def reference(m: Model, t: Tensors, state: Tensor) -> Result:
    """The recurrence in float64, token by token, from one dense state for each row."""
    q, k, v = (x.double().contiguous() for x in split(m, t))
    q, k = (unit(x).repeat_interleave(m.heads // m.key_heads, 1) for x in (q, k))
    decay = log_decay(m, t, torch.float64).exp().view(len(k), m.heads, -1).expand_as(k).contiguous()
    beta = m.beta_scale * t["beta"].double().sigmoid()
    state, out, rows = state.to(torch.float64, copy=True), torch.empty_like(v), 8
    scan_kernel[len(state), m.heads, m.value_dim // rows](
        *(q * m.scale, k, v, decay, beta, state, out, t["cu_seqlens"]),
        *(m.heads, m.key_dim, m.value_dim, rows),
        num_warps=1,
    )
    return out, state


def rel_err(value: Tensor, exact: Tensor) -> float:
    return float(f"{(value.double().reshape(exact.shape) - exact).norm() / exact.norm():.3e}")
