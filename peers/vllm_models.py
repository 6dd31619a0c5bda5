"""The models that the engines run, and their random weights."""

import math
import zlib
from typing import Any

Json = dict[str, Any]

MAMBA2_2_7B: Json = {
    "architectures": ["Mamba2ForCausalLM"],
    "model_type": "mamba2",
    "num_hidden_layers": 64,
    "hidden_size": 2560,
    "num_heads": 80,
    "head_dim": 64,
    "state_size": 128,
    "n_groups": 1,
    "chunk_size": 256,
    "vocab_size": 50288,
    "tie_word_embeddings": True,
}
NEMOTRON_H_8B: Json = {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "num_hidden_layers": 52,
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "chunk_size": 128,
    "vocab_size": 131072,
    "max_position_embeddings": 8192,
}
NEMOTRON_H_QUARTER: Json = NEMOTRON_H_8B | {
    "num_hidden_layers": 13,
    "hybrid_override_pattern": "M-M-M-M*-M-M-",
    "vocab_size": 32768,
}
# A quarter of Qwen3.5-9B's layers and vocabulary.
QWEN3_5_QUARTER: Json = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 8,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 2,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",
    "vocab_size": 62080,
}
# Stock's default prefill is FlashInfer's, whose compiler is too large to stage.
TRITON_GDN: Json = {"gdn_prefill_backend": "triton"}
BLOCK_FP8: Json = {
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}


def draw_weights(model: Any) -> None:
    """Gives each name the same values in any engine: they are exact in f32, bf16 and block FP8.

    vLLM's dummy weights are so near to zero that every kernel would agree on them.
    """
    import torch

    for name, parameter in model.named_parameters():
        if not parameter.dim():
            continue
        weight, own = parameter.data, name.removesuffix("_scale_inv")
        generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(weight.shape, generator=generator, device=weight.device)
        if own.endswith(("proj.weight", "proj_qkvz.weight", "proj_ba.weight", "lm_head.weight")):
            scale = 2.0 ** round(-0.5 * math.log2(model.get_parameter(own).shape[1]))
            codes = values.to(torch.float8_e4m3fn).float()
            if own != name:
                values.fill_(scale)
            else:
                values = codes if weight.dtype == torch.float8_e4m3fn else codes * scale
        elif name.endswith(".A"):
            values = -values.exp()
        elif name.endswith("dt_bias"):
            values -= 4
        elif "norm" in name or name.endswith(".D"):
            values = 1 + values / 8
        elif "conv1d" in name:
            values /= 2
        elif model.config.tie_word_embeddings:
            values /= math.sqrt(weight.shape[1])
        weight.copy_(values.bfloat16())
