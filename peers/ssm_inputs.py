"""The shapes and random inputs of the Mamba2 peers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

DEVICE = "cuda"
IO = torch.bfloat16
ROTATION_BYTES = 256_000_000
WINDOW = 16
CONV_WIDTH = 4
DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
    "fp8": torch.float8_e4m3fn,
}
QUANT_MAX = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}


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
OTHER_MODELS = (
    Model(128, 80, 128, 8),
    Model(112, 64, 64, 2),
    Model(256, 64, 256, 8),
    Model(24, 128, 256, 1),
)
SHARD = Model(16, 64, 128, 1)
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
