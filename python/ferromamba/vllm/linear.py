"""vLLM's block-FP8 linear layers, with our GEMM for few tokens and vLLM's own for the rest."""

import functools
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import current_platform

from .. import _native
from .._runtime import define
from . import report
from .tables import why_not

# Beyond this, ours is over 5% slower than vLLM's on some real models' widths. Measured on an H100.
MOST_TOKENS = 16

# vLLM 0.36 renamed it.
_BlockKernel: Any = getattr(kernels, "Fp8BlockLinearKernel", None)
_BlockKernel = _BlockKernel or kernels.Fp8BlockScaledMMLinearKernel

# An op cannot take an object, so it takes a key of this.
_layers: dict[str, "_Sharing"] = {}
# The last of these to be loaded speaks for all.
_unloaded: WeakSet["_Sharing"] = WeakSet()


def _candidates() -> list[Any]:
    """In order of preference. Registering would put ours last, where it is never chosen."""
    found: list[Any] = kernels._POSSIBLE_FP8_BLOCK_KERNELS.get(current_platform._enum, [])
    return found


def _stock_kernel(config: Any) -> Any:
    def accepts(kernel: Any) -> bool:
        return bool(kernels.is_supported_and_can_implement_kernel(kernel, config, None)[0])

    return next(filter(accepts, (k for k in _candidates() if k is not FerromambaFp8Kernel)), None)


def _ours(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, config: Any) -> Tensor:
    out = a.new_empty(a.shape[0], b.shape[0], dtype=config.out_dtype)
    if a.dtype == torch.float8_e4m3fn:
        _native.scaled_mm(a, b, a_scales, b_scales, None, out)
    else:
        is_ue8m0 = getattr(config, "activation_scale_ue8m0", False)
        _native.fp8_linear(a, b, b_scales, None, is_ue8m0, out)
    return out


class _Sharing:
    """Goes before a kernel of vLLM's, which keeps its weights' layout and its quantiser."""

    config: Any
    apply_input_quant: bool

    def __init__(self, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self._engine = get_current_vllm_config()
        self._key: str | None = None
        _unloaded.add(self)

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        super().process_weights_after_loading(layer)  # type: ignore[misc]
        if why := self._why_not(layer):
            report.note(self._engine, f"declined a block-FP8 linear layer ({why})")
        else:
            report.note(self._engine, f"replaced block-FP8 linear layers to {MOST_TOKENS} tokens")
            self._key = f"{type(self).__name__} {self.config}"
            _layers[self._key] = self
        _unloaded.discard(self)
        if not _unloaded:
            report.say()

    def _why_not(self, layer: nn.Module) -> str | None:
        keys = (self.config.activation_quant_key, self.config.weight_quant_key)
        if envs.VLLM_BATCH_INVARIANT:
            return "batch invariance needs one kernel for any number of tokens"
        if [tuple(key.scale.group_shape) for key in keys] != [(1, 128), (128, 128)]:
            return "its blocks are not 128 x 128"
        loaded = isinstance(self, _BlockKernel) and self._get_layer_params(layer)
        if not loaded or tuple(loaded.weight.shape) != tuple(self.config.weight_shape):
            return "vLLM's kernel has its own layout of weights"
        weight, tokens = loaded.weight, MOST_TOKENS
        dtype = weight.dtype if self.apply_input_quant else self.config.input_dtype
        a = weight.new_empty(tokens, weight.shape[1], dtype=dtype)
        a_scales = weight.new_empty(tokens, -(-weight.shape[1] // 128), dtype=torch.float32)
        why = why_not(lambda: _ours(a, weight, a_scales, loaded.block_scale, self.config))
        if not why:
            _native.warm_up(weight)
        return why

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        if self._key is None:
            return self.stock(A, B, As, Bs)
        result: Tensor = torch.ops.ferromamba.vllm_block_mm.default(A, B, As, Bs, self._key)
        return result

    def stock(self, *operands: Tensor) -> Tensor:
        result: Tensor = super().apply_block_scaled_mm(*operands)  # type: ignore[misc]
        return result


def _block_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, key: str) -> Tensor:
    """The choice is inside an op because vLLM traces a model once, for any number of tokens."""
    layer = _layers[key]
    if a.shape[0] <= MOST_TOKENS:
        return _ours(a, b, a_scales, b_scales, layer.config)
    return layer.stock(a, b, a_scales, b_scales).to(layer.config.out_dtype)


def _fake_block_mm(a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, key: str) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[0], dtype=_layers[key].config.out_dtype)


@functools.cache
def _sharing_with(stock: type) -> type:
    return type(f"Ferromamba{stock.__name__}", (_Sharing, stock), {})


class FerromambaFp8Kernel(_BlockKernel):
    """What vLLM chooses. It makes a subclass of the kernel that vLLM would have chosen."""

    def __new__(cls, config: Any) -> Any:
        return _sharing_with(_stock_kernel(config))(config)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if report.can_note(get_current_vllm_config()) and _stock_kernel(config):
            return True, None
        return False, "has no kernel of vLLM's to share with"


def register() -> None:
    schema = "vllm_block_mm(Tensor A, Tensor B, Tensor As, Tensor Bs, str key) -> Tensor"
    define(schema, _block_mm, _fake_block_mm)
    _candidates().insert(0, FerromambaFp8Kernel)
