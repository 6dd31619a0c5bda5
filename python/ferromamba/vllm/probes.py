"""Asks the tuned kernels whether they would take a mixer's calls, on tensors like the engine's."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.platforms import current_platform

from .. import _native
from .tables import DecodeRows, PrefillRows, why_not

if TYPE_CHECKING:
    from .mixer import FerromambaMixer2


def why_no_prefill(layer: "FerromambaMixer2") -> str | None:
    rows = PrefillRows(2, _sample(1), _sample(2), _sample(1, torch.bool))
    return _why_not(layer, DecodeRows(row_tokens=layer.row_tokens), rows)


def why_no_decode(layer: "FerromambaMixer2") -> str | None:
    tokens = layer.row_tokens
    rows = DecodeRows(tokens, tokens, _sample(tokens).view(1, -1))
    if layer.num_spec:
        rows = rows._replace(bounds=_sample(2), accepted=_sample(1))
    if layer.has_linear_ring:
        rows = rows._replace(positions=_sample(1), flushes=_sample(1, torch.int8))
    return _why_not(layer, rows, PrefillRows())


def _why_not(layer: "FerromambaMixer2", decode: DecodeRows, prefill: PrefillRows) -> str | None:
    if layer.activation not in ("silu", "swish"):
        return f"its activation is {layer.activation}"
    parts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in parts]
    page_bytes = sum(size + -size % getattr(layer, "state_alignment", 1) for size in sizes)
    if not layer.ring_page and layer.model_config.is_hybrid:
        # A hybrid's pages are as long as attention's.
        page_bytes += -page_bytes % 16
    unbound = layer.kv_cache
    layer.bind_kv_cache(_sample(2 * page_bytes, torch.int8).view(2, 1, 1, -1))
    page, layer.kv_cache = layer.kv_cache.page, unbound
    if layer.use_replayssm_trackers:
        page = page._replace(ring_starts=_sample(2), ring_lives=_sample(2))

    tokens, inner = decode.tokens + prefill.tokens, layer.tped_intermediate_size
    width = layer.has_gate_columns * inner + layer.tped_conv_size + layer.tped_dt_size
    dtype = layer.model_config.dtype
    projected, out = (_sample(tokens * n, dtype).view(tokens, n) for n in (width, inner))
    # The layer may be built on the meta device, and filled in later.
    weights = (
        torch.empty_like(w, device=out.device) if isinstance(w, Tensor) else w
        for w in layer.weights()
    )
    arguments = (projected, out, layer.is_gated, *weights, *page, *decode, *prefill)
    return why_not(lambda: _native.mamba2_core(*arguments))


def _sample(length: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(length, dtype=dtype, device=current_platform.device_type)
