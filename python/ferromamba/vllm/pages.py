"""Our own page: a state with a ring behind it, so that a decode step seldom writes the state.

vLLM copies only a page's conv state and its state, so all the rest passes as part of the state.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from vllm import ModelRegistry
from vllm.config import VllmConfig

from .tables import Page

WINDOW = 16
# Parts start on cache lines, so that counting a cursor's readers slows no other access.
_ALIGN_BYTES = 128

Shape = tuple[int, ...]
Recurrence = Literal["Mamba2", "GDN", "KDA"]


@dataclass(frozen=True)
class RingPage:
    recurrence: Recurrence
    state_shape: Shape
    groups: int
    conv_shape: Shape
    dtype: torch.dtype
    state_dtype: torch.dtype

    def _parts(self) -> dict[str, tuple[Shape, torch.dtype]]:
        (heads, headdim, dstate), rows = self.state_shape, WINDOW + 1
        scales = {"scales": ((heads, headdim), torch.float32)}
        x_dtype = self.dtype if self.recurrence == "Mamba2" else torch.float32
        steps = (heads, rows, dstate) if self.recurrence == "KDA" else (heads, rows)
        return {
            "state": (self.state_shape, self.state_dtype),
            "ring_x": ((heads, rows, headdim), x_dtype),
            "ring_b": ((self.groups, rows, dstate), self.dtype),
            "ring_steps": (steps, torch.float32),
            "header": ((4,), torch.int64),
            **(scales if self.state_dtype == torch.int8 else {}),
        }

    def _room(self) -> list[int]:
        sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in self._parts().values())
        return [size + -size % _ALIGN_BYTES for size in sizes]

    def shapes(self) -> tuple[Shape, Shape]:
        return self.conv_shape, (sum(self._room()),)

    def dtypes(self) -> tuple[torch.dtype, torch.dtype]:
        return self.dtype, torch.uint8

    def cut(self, conv_state: Tensor, rest: Tensor) -> Page:
        pieces = zip(self._parts().items(), rest.split_with_sizes(self._room(), 1), strict=True)
        parts = {
            name: piece.view(dtype)[:, : math.prod(shape)].view(-1, *shape)
            for (name, (shape, dtype)), piece in pieces
        }
        return Page(conv_state, **parts)


def why_no_ring(config: VllmConfig) -> str | None:
    if config.cache_config.use_replayssm:
        return "--use-replayssm has its own"
    if config.num_speculative_tokens:
        return "speculation keeps a state for each draft"
    if config.kv_transfer_config is not None:
        return "a KV connector's peer expects vLLM's pages"
    if config.model_config.is_hybrid and config.parallel_config.pipeline_parallel_size > 1:
        return "a pipeline stage with no such layer would size its pages differently"
    if hasattr(_model_class(config)[0], "get_mamba_specs_from_config"):
        return "the model sizes its pages by itself"
    return None


def _model_class(config: VllmConfig) -> Any:
    model = config.model_config
    return ModelRegistry.resolve_model_cls(model.architecture, model_config=model)


def _ring_page(config: VllmConfig) -> RingPage | None:
    layers = config.compilation_config.static_forward_context.values()
    return next(filter(None, (getattr(layer, "ring_page", None) for layer in layers)), None)


def size_hybrid_pages(config: VllmConfig) -> None:
    """Has the model's class answer for our pages: vLLM asks it, once the layers are built."""
    stock, name = _model_class(config)
    if not config.model_config.is_hybrid or hasattr(stock, "has_ring_pages"):
        return

    class Model(stock):  # type: ignore[misc, valid-type]
        has_ring_pages = True

        @classmethod
        def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Any:
            page = _ring_page(vllm_config)
            return page.shapes() if page else super().get_mamba_state_shape_from_config(vllm_config)

        @classmethod
        def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> Any:
            page = _ring_page(vllm_config)
            return page.dtypes() if page else super().get_mamba_state_dtype_from_config(vllm_config)

    Model.__name__ = stock.__name__
    ModelRegistry.register_model(name, Model)
