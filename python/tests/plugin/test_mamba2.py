"""Our mixer, in each of the engine's modes, against the stock one's f32 run of whole prompts."""

import gc
import logging
import weakref

import pytest
import torch
import vllm
from models import HIDDEN, StockMixer, make_config, make_mixer
from runner import TOLERANCE, Row, Runner, kernels_of, serve, whole_texts
from vllm.config.utils import hash_factors
from vllm.forward_context import set_forward_context

import ferromamba as fm

REPLAY = {"use_replayssm": True}
# Each mode's settings, and the kernel that its decode must use.
MODES = {
    "default": ({}, "replay_128_f32"),
    "bf16 states": ({"mamba_ssm_cache_dtype": "bfloat16"}, "replay_128_bf16"),
    "stochastic": ({"mamba_ssm_cache_dtype": "float16", "is_stochastic": True}, "replay_128_f16"),
    "int8 states": ({"state": "int8"}, "replay_128_i8"),
    "f16": ({"dtype": "float16", "state": "int8"}, "replay_128_i8_f16"),
    "stock pages": ({"state": "stock"}, "decode_128"),
    "speculation": ({"drafts": 2}, "decode_128"),
    "linear ring": (REPLAY, "replay_128_f32"),
    "circular ring": (REPLAY | {"drafts": 2}, "replay_128_f32"),
}


def start(settings, **shape):
    config = make_config(**settings)
    return Runner(config, make_mixer(config, **shape))


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_runs_on_tuned_kernels(mode):
    settings, decode = MODES[mode]
    runner = start(settings)
    kernels = kernels_of(lambda: serve(runner))
    assert runner.error(whole_texts()) < TOLERANCE
    assert {decode, "conv_prefill", "gated_norm"} <= kernels
    assert any(name.startswith("ssd_hopper_128") for name in kernels)
    assert not any("general" in name for name in kernels)


@pytest.mark.parametrize("mode", ["speculation", "linear ring", "circular ring"])
def test_the_runner_drives_the_stock_layer_as_the_engine_would(mode):
    settings = MODES[mode][0] | {"dtype": "float32", "replayssm_buffer_len": 4}
    runner = start(settings, kind=StockMixer, state=(2, 16, 16))
    assert not kernels_of(lambda: serve(runner, steps=5))
    assert runner.error(whole_texts(state=(2, 16, 16))) < 2**-10


@pytest.mark.parametrize("mode", ["default", "int8 states", "stock pages"])
def test_a_copied_page_takes_its_ring_along(mode):
    runner = start(MODES[mode][0])
    request = serve(runner, steps=3)
    runner.step(Row(runner.copy(request)), Row(runner.copy(request), 9, is_prompt=True))
    assert runner.error(whole_texts()) < TOLERANCE


def test_a_step_with_a_ring_seldom_writes_the_state():
    runner = start({})
    request, writes = runner.admit(0), 0
    runner.step(Row(request, 4, is_prompt=True))
    state = runner.layer.kv_cache.page.state
    for _ in range(33):
        before = state.clone()
        runner.step(Row(request))
        writes += not torch.equal(state, before)
    assert writes == 2


@pytest.mark.parametrize("mode", ["default", "int8 states", "speculation", "linear ring"])
def test_a_graphs_padding_rows_and_other_slots_are_left_alone(mode):
    runner = start(MODES[mode][0])
    request, padding = runner.admit(0), runner.admit(1, seen=1)
    padding.slots = [0] * len(padding.slots)
    runner.step(Row(request, 4, is_prompt=True))
    runner.step(Row(request), Row(padding))
    runner.outputs.pop()
    assert runner.error(whole_texts()) < TOLERANCE
    assert (runner.pages[1 + len(request.slots) :] == 63).all()


@pytest.mark.parametrize("shape", [{"groups": 1}, {"has_norm": False}], ids=str)
def test_other_forms_of_the_layer(shape):
    runner = start({}, **shape)
    assert "replay_128_f32" in kernels_of(lambda: serve(runner, steps=2))
    assert runner.error(whole_texts(**shape)) < TOLERANCE


@pytest.mark.parametrize("drafts", [0, 2])
def test_what_is_declined_shares_the_pages_with_what_is_not(drafts):
    # The prefill needs a headdim of whole sixteens.
    runner = start({"dtype": "float16", "drafts": drafts}, state=(4, 8, 128))
    kernels = kernels_of(lambda: serve(runner, steps=3))
    assert runner.error(whole_texts(state=(4, 8, 128))) < TOLERANCE / 8
    assert "decode_128" in kernels
    assert not any("ssd" in name or "general" in name for name in kernels)


@pytest.mark.skipif(vllm.__version__.startswith("0.35"), reason="8-bit states came with vLLM 0.36")
def test_vllms_own_8_bit_states():
    config = make_config(drafts=2, **REPLAY)
    # The config's own check wants FlashInfer.
    config.cache_config.mamba_ssm_cache_dtype = "int8"
    runner = Runner(config, make_mixer(config))
    assert "replay_128_i8" in kernels_of(lambda: serve(runner))
    assert runner.error(whole_texts()) < TOLERANCE


def test_the_profile_run_says_in_one_line_what_was_chosen(log):
    config = make_config(drafts=2)
    layer = make_mixer(config)
    for _ in range(2):
        with set_forward_context(None, config), torch.no_grad():
            assert layer(torch.randn(8, HIDDEN).bfloat16()).isfinite().all()
    assert log() == [
        f"ferromamba {fm.__version__}: replaced the Mamba2 prefill; replaced the Mamba2 decode; "
        "replaced the Mamba2 gated norm; added no ring (speculation keeps a state for each draft)."
    ]


def test_each_choice_has_its_own_compile_cache():
    def key(kind, **settings):
        config = make_config(**settings)
        before = hash_factors(config.compile_factors())
        make_mixer(config, **kind)
        return before, hash_factors(config.compile_factors())

    (before, stock), (same, ours) = key({"kind": StockMixer}), key({})
    assert before == same and stock != ours


def test_a_state_that_overflows_f16_is_logged_at_the_next_prefill(log):
    runner = start({"mamba_ssm_cache_dtype": "float16"})
    runner.layer.conv1d.bias.data.fill_(300)
    runner.step(Row(runner.admit(0), 9, is_prompt=True))
    runner.layer.conv1d.bias.data.zero_()
    assert not log(logging.ERROR)
    runner.step(Row(runner.admit(1), 9, is_prompt=True))
    (line,) = log(logging.ERROR)
    assert "too large for f16" in line


def test_teardown_frees_the_pages():
    runner = start({})
    layer, pages = runner.layer, weakref.ref(runner.pages.untyped_storage())
    del runner
    assert pages() is not None
    layer.kv_cache = []
    gc.collect()
    assert pages() is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"state": "int4"}, "`ferromamba.state` must be one of"),
        ({"state": "int8", "drafts": 2}, "cannot keep INT8 states.*speculation"),
    ],
)
def test_an_option_that_cannot_be_honoured_stops_the_engine(settings, message):
    with pytest.raises(ValueError, match=message):
        start(settings)
