"""Our delta-rule layers, against the stock ones' f32 decode of whole texts."""

import functools
import zlib
from unittest import mock

import pytest
import torch
from models import DELTA_MODELS, HIDDEN, building, make_config
from runner import TEXTS, TOKENS, TOLERANCE, Row, Runner, kernels_of, serve
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

import ferromamba as fm

QWEN, NEXT, KIMI, K3 = DELTA_MODELS
LAYERS = {
    QWEN: (QwenGatedDeltaNetAttention, {}),
    NEXT: (QwenGatedDeltaNetAttention, {"gqa_interleaved_layout": True}),
    KIMI: (KimiGatedDeltaNetAttention, {}),
    K3: (KimiK3DeltaAttention, {}),
}
# Each weight's mean and deviation, if it is no projection. The decay is slow, so a state lasts.
DRAWS = {"A_log": (-1, 0.5), "dt_bias": (-4, 0.5), "conv1d": (0, 0.5), "norm": (1, 0.3)}


def start(model, is_stock=False, **settings):
    config, (kind, options) = make_config(model, **settings), LAYERS[model]
    # A plug-in does not replace a subclass.
    kind = type("Stock", (kind,), {}) if is_stock else kind
    with building(config):
        layer = kind(config.model_config.hf_text_config, config, "layers.0.mixer", **options)
    for name, weight in layer.named_parameters():
        draws = (draw for part, draw in DRAWS.items() if part in name)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = next(draws, (0, weight.shape[-1] ** -0.5))
        weight.data.copy_(torch.normal(*values, weight.shape, generator=generator).bfloat16())
    return Runner(config, layer)


@functools.cache
def whole_texts(model):
    """The stock prefills take no f32, so it starts from zeroed pages."""
    runner = start(model, is_stock=True, dtype="float32")
    runner.pages.zero_()
    requests = [runner.admit(text) for text in range(TEXTS)]
    for _ in range(TOKENS // 2):
        assert not kernels_of(lambda: runner.step(*map(Row, requests)))
    return [torch.cat([out for *_, out in runner.outputs[text::TEXTS]]) for text in range(TEXTS)]


@pytest.mark.parametrize(
    ("model", "settings", "decode"),
    [
        (QWEN, {"mamba_ssm_cache_dtype": "float32"}, "gdn_replay_f32"),
        (QWEN, {"state": "int8"}, "gdn_replay_i8"),
        (QWEN, {"dtype": "float16"}, "gdn_replay_f16_f16"),
        (QWEN, {"state": "stock"}, "gdn_decode"),
        (QWEN, {"drafts": 2}, "gdn_decode"),
        (NEXT, {}, "gdn_replay_bf16"),
        (KIMI, {}, "delta_replay_f32"),
        (KIMI, {"drafts": 2}, "kda_decode"),
        (K3, {}, "kda_decode"),
        (K3, {"drafts": 2}, "kda_decode"),
    ],
    ids=str,
)
def test_each_mode_runs_on_tuned_kernels(model, settings, decode):
    runner = start(model, **settings)
    kernels = kernels_of(lambda: serve(runner, steps=4 if runner.drafts else 18))
    assert runner.error(whole_texts(model)) < TOLERANCE
    assert decode in kernels
    assert any(name.startswith(("gdn_prefill", "kda_prefill")) for name in kernels)
    assert not any("general" in name for name in kernels)


@pytest.mark.parametrize("model", [QWEN, KIMI, K3])
def test_rows_with_drafts_and_rows_without_come_in_any_order(model):
    runner = start(model, drafts=2)
    if model == QWEN:
        # As on a GPU, which has vLLM's kernel for this.
        runner.layer.enable_fused_gdn_spec_decode = True
    first, second, third = runner.admit(0), runner.admit(1), runner.admit(1)
    runner.step(*(Row(request, 3, is_prompt=True) for request in (first, second, third)))
    runner.step(Row(first, is_plain=True), Row(second, is_plain=True))
    runner.step(Row(first, 2, 1), Row(second, is_plain=True), Row(third, 3), padding=2)
    runner.step(Row(first, 1, 2), Row(second, 5, is_prompt=True), Row(third, 2))
    assert "norm_then_gate" in kernels_of(lambda: runner.step(Row(first), Row(second)))
    assert runner.error(whole_texts(model)) < TOLERANCE


@pytest.mark.parametrize("model", [QWEN, KIMI])
def test_a_copied_page_takes_its_ring_along(model):
    runner = start(model, state="int8")
    request = serve(runner, steps=3)
    runner.step(Row(runner.copy(request)), Row(runner.copy(request), 9, is_prompt=True))
    assert runner.error(whole_texts(model)) < TOLERANCE


@pytest.mark.parametrize("takes_decode", [True, False])
def test_a_batch_with_a_declined_row_goes_to_vllm(takes_decode):
    with mock.patch("ferromamba.vllm.probes.why_no_prefill", return_value="a test"):
        runner = start(QWEN, use_replayssm=not takes_decode)
    runner.pages.zero_()
    first, second = runner.admit(0), runner.admit(1)
    # Triton cannot interpret its prefill.
    with mock.patch.object(QwenGatedDeltaNetAttention, "_forward_core") as stock:
        assert bool(kernels_of(lambda: runner.step(Row(first)))) == takes_decode
        assert not kernels_of(lambda: runner.step(Row(first), Row(second, 5, is_prompt=True)))
    assert stock.call_count == 2 - takes_decode


def test_the_profile_run_says_in_one_line_what_was_chosen(log):
    runner = start(KIMI)
    with set_forward_context(None, runner.config), torch.no_grad():
        runner.layer(torch.randn(8, HIDDEN).bfloat16(), None)
    assert log() == [
        f"ferromamba {fm.__version__}: replaced the KDA prefill; replaced the KDA decode; "
        "added a ring behind each state."
    ]
