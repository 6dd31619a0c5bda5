"""Whole models, built by vLLM's loader."""

import pytest
from models import MODELS, building, make_config
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.platforms import current_platform


def build(architecture, state=None):
    config = make_config(architecture, state=state)
    with building(config):
        model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        mixers = [module for module in model.modules() if isinstance(module, MambaMixer2)]
        return model, mixers, mixers[0].get_kv_cache_config(config).spec


@pytest.mark.parametrize("architecture", MODELS)
def test_every_mixer_is_ours_and_has_a_ring_that_fits_its_page(architecture):
    model, mixers, spec = build(architecture)
    assert all(mixer.ring_page and mixer.is_gated for mixer in mixers)
    assert spec.page_size_bytes >= spec.shapes[1][0]
    norms = sum(
        name.endswith(("mixer.norm.weight", "mamba.norm.weight")) for name in model.state_dict()
    )
    assert norms == sum(mixer.use_rms_norm for mixer in mixers)


@pytest.mark.parametrize("architecture", ["Mamba2ForCausalLM", "NemotronHForCausalLM"])
def test_int8_states_take_less_memory_than_stock_ones(architecture):
    ring, stock, int8 = (build(architecture, s)[2].page_size_bytes for s in (None, "stock", "int8"))
    assert int8 < 0.8 * stock < ring < 1.3 * stock
