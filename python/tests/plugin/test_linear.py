"""vLLM's block-FP8 layer, with its Triton kernel as the one that ours shares with."""

from unittest import mock

import pytest
import torch
from models import building, make_config
from runner import kernels_of
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.platforms import PlatformEnum, current_platform

import ferromamba as fm
from ferromamba._reference import TOLERANCE, dequantize, error
from ferromamba.vllm import linear

CANDIDATES = kernels._POSSIBLE_FP8_BLOCK_KERNELS
(TRITON,) = (kernel for kernel in CANDIDATES[PlatformEnum.CUDA] if "Triton" in kernel.__name__)


class Quantized(TRITON):
    """Multiplies in PyTorch, and counts its calls."""

    calls = 0

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        Quantized.calls += 1
        block = tuple(self.weight_group_shape)
        return dequantize(A, As, (1, block[1])) @ dequantize(B, Bs, block).T


class Unquantized(Quantized):
    """As the kernel that vLLM prefers on Hopper, which quantises its own input."""

    apply_input_quant = False

    def apply_block_scaled_mm(self, A, B, As, Bs):
        codes, scales = self.quant_fp8.forward_native(A)
        return super().apply_block_scaled_mm(codes, B, scales, Bs)


def make_layers(*shapes, stock=Quantized, block=128):
    config = make_config()
    quantization = Fp8Config(True, "dynamic", weight_block_size=[block, block])
    with building(config), mock.patch.dict(CANDIDATES, {current_platform._enum: [stock]}):
        with mock.patch.object(linear, "define"):
            linear.register()
        layers = [ReplicatedLinear(k, n, quant_config=quantization) for n, k in shapes]
        for layer in layers:
            for parameter in layer.parameters():
                parameter.data.copy_(torch.randn(parameter.shape))
            layer.weight_scale_inv.data.abs_()
            layer.quant_method.process_weights_after_loading(layer)
    return layers


def run(layer, tokens, call=None, block=128):
    """Checks a call, and gives the kernels of ours that it used."""
    x, found = torch.randn(tokens, layer.input_size).bfloat16(), []
    before = Quantized.calls
    with torch.no_grad():
        used = kernels_of(lambda: found.append((layer if call is None else call)(x)[0]))
        rounded = dequantize(*fm.per_token_group_quant_fp8(x, block), (1, block))
        weight = dequantize(layer.weight, layer.weight_scale_inv, (block, block))
        assert error(found[0], rounded @ weight.T + layer.bias) < TOLERANCE
    assert (Quantized.calls > before) == (not used)
    assert not any("general" in name for name in used)
    return used


@pytest.mark.parametrize("stock", [Quantized, Unquantized])
def test_ours_takes_few_tokens_and_vllms_the_rest(stock):
    (layer,) = make_layers((336, 256), stock=stock)
    assert run(layer, 1) and run(layer, linear.MOST_TOKENS)
    assert not run(layer, linear.MOST_TOKENS + 1)


def test_the_choice_survives_a_trace_for_any_number_of_tokens():
    (layer,) = make_layers((256, 256))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert not run(layer, 100, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert run(layer, 3, compiled)


def test_one_line_names_what_was_replaced_and_what_was_declined(log):
    taken, declined = make_layers((256, 256), (256, 200))
    assert run(taken, 2) and not run(declined, 2)
    (line,) = log()
    assert (
        "replaced block-FP8 linear layers" in line and "declined a block-FP8 linear layer (" in line
    )


def test_other_blocks_are_declined(log):
    (layer,) = make_layers((256, 256), block=64)
    assert not run(layer, 2, block=64)
    assert "its blocks are not 128 x 128" in log()[0]


def test_batch_invariance_is_declined(monkeypatch, log):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert not run(make_layers((256, 256))[0], 2)
    assert "batch invariance" in log()[0]


def test_an_older_card_shares_in_the_same_way():
    fm.emulate(89)
    try:
        (layer,) = make_layers((256, 256))
        assert "gemm_streaming_8" in run(layer, 2)
        assert not run(layer, linear.MOST_TOKENS + 1)
    finally:
        fm.emulate()
