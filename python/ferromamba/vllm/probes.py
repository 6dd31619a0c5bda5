"""Asks the tuned kernels whether they would take a layer's calls, on tensors like the engine's."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.platforms import current_platform

from .tables import DecodeRows, PrefillRows, why_not

if TYPE_CHECKING:
    from .layer import Replacement


def why_no_prefill(layer: "Replacement") -> str | None:
    rows = PrefillRows(2, sample(1), sample(2), sample(1, dtype=torch.bool))
    return _why_not(layer, DecodeRows(row_tokens=layer.row_tokens), rows)


def why_no_decode(layer: "Replacement") -> str | None:
    tokens = layer.row_tokens
    rows = DecodeRows(tokens, tokens, sample(1, tokens))
    if layer.num_spec:
        rows = rows._replace(bounds=sample(2), accepted=sample(1))
    if layer.has_linear_ring:
        rows = rows._replace(positions=sample(1), flushes=sample(1, dtype=torch.int8))
    return _why_not(layer, rows, PrefillRows())


def _why_not(layer: "Replacement", decode: DecodeRows, prefill: PrefillRows) -> str | None:
    if why := layer.why_not():
        return why
    parts = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in parts]
    page_bytes = sum(size + -size % getattr(layer, "state_alignment", 1) for size in sizes)
    if not layer.ring_page and layer.model_config.is_hybrid:
        # A hybrid's pages are as long as attention's.
        page_bytes += -page_bytes % 16
    unbound: Any = getattr(layer, "kv_cache", ())
    layer.bind_kv_cache(sample(2, 1, 1, page_bytes, dtype=torch.int8))
    page, layer.kv_cache = layer.kv_cache.page, unbound
    return why_not(lambda: layer.run_samples(page, decode, prefill))


def sample(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=current_platform.device_type)


def on_device(weights: tuple[object, ...]) -> tuple[object, ...]:
    """A layer may be built on the meta device, and filled in later."""
    device = current_platform.device_type
    return tuple(
        torch.empty_like(w, device=device) if isinstance(w, Tensor) else w for w in weights
    )
