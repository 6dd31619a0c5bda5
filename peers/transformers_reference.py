"""Saves models with random weights from `transformers`, and what it computes with them.

    python3 transformers_reference.py FOLDER [MODEL ...]

Each model becomes FOLDER/MODEL/, written by `save_pretrained`, and the case file
FOLDER/MODEL.safetensors, which `ferromamba check` runs. The reference is the saved model in
float32: a prompt, and then 32 tokens one at a time.
"""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn

DECODE_STEPS = 32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Recipe:
    config: Callable[[], Any]
    saved_as: torch.dtype
    prompt_tokens: int
    shard_size: str = "5GB"
    as_mamba_ssm: bool = False


SMALL = {"vocab_size": 96, "hidden_size": 32, "initializer_range": 0.1}
HYBRID = SMALL | {"intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
IBM = HYBRID | {"num_hidden_layers": 2, "mamba_n_heads": 8, "mamba_d_state": 16}
FALCON: dict[str, Any] = IBM | {
    "num_hidden_layers": 1,
    "mamba_d_ssm": 48,
    "ssm_in_multiplier": 1.25,
}
FALCON |= {"ssm_multipliers": [0.7, 1.5, 2.0, 1.2, 0.4], "ssm_out_multiplier": 0.3}
QWEN: dict[str, Any] = HYBRID | {"num_hidden_layers": 2, "head_dim": 8}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8, "full_attention_interval": 2}
KIMI: dict[str, Any] = {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 3}
KIMI |= {"kda_layers": [2], "full_attn_layers": [1]}
RECIPES = {
    # The tuned kernels' sizes, with two groups and a limit that the step sizes do meet.
    "mamba2": Recipe(
        partial(
            transformers.Mamba2Config,
            **SMALL,
            num_hidden_layers=2,
            expand=16,
            num_heads=8,
            n_groups=2,
            time_step_limit=(0.005, float("inf")),
            tie_word_embeddings=True,
        ),
        torch.bfloat16,
        prompt_tokens=70,
        shard_size="150KB",
    ),
    "nemotron_h": Recipe(
        partial(
            transformers.NemotronHConfig,
            **HYBRID,
            head_dim=8,
            hybrid_override_pattern="M-*M",
            mamba_num_heads=4,
            mamba_head_dim=10,
            ssm_state_size=16,
            n_groups=2,
            time_step_min=0.01,
            time_step_limit=(0.02, float("inf")),
        ),
        torch.float32,
        prompt_tokens=20,
    ),
    "granite": Recipe(
        partial(
            transformers.GraniteMoeHybridConfig,
            **IBM,
            layer_types=["attention", "mamba"],
            num_local_experts=0,
            shared_intermediate_size=8,
            mamba_proj_bias=True,
        ),
        torch.float16,
        prompt_tokens=20,
    ),
    "bamba": Recipe(
        partial(
            transformers.BambaConfig,
            **IBM,
            attn_layer_indices=[1],
            mamba_n_groups=2,
            mamba_d_conv=3,
            mamba_conv_bias=False,
        ),
        torch.bfloat16,
        prompt_tokens=20,
    ),
    "falcon_h1": Recipe(
        partial(transformers.FalconH1Config, **FALCON, mamba_proj_bias=True),
        torch.bfloat16,
        prompt_tokens=20,
    ),
    "falcon_h1_normed": Recipe(
        partial(
            transformers.FalconH1Config,
            **FALCON,
            mamba_n_groups=8,
            mamba_rms_norm=True,
            mamba_norm_before_gate=False,
            projectors_bias=True,
        ),
        torch.bfloat16,
        prompt_tokens=20,
    ),
    "zamba2": Recipe(
        partial(
            transformers.Zamba2Config,
            **HYBRID,
            num_hidden_layers=2,
            layers_block_type=["mamba", "hybrid"],
            mamba_d_state=16,
            mamba_ngroups=2,
            adapter_rank=1,
            time_step_min=0.02,
        ),
        torch.bfloat16,
        prompt_tokens=20,
    ),
    "mamba_ssm": Recipe(
        partial(
            transformers.Mamba2Config,
            **SMALL,
            num_hidden_layers=2,
            num_heads=4,
            head_dim=16,
            state_size=16,
            n_groups=1,
            tie_word_embeddings=True,
        ),
        torch.float16,
        prompt_tokens=20,
        as_mamba_ssm=True,
    ),
    "qwen3_next": Recipe(
        partial(transformers.Qwen3NextConfig, **QWEN, mlp_only_layers=[0, 1]),
        torch.bfloat16,
        prompt_tokens=20,
    ),
    "qwen3_5": Recipe(
        partial(transformers.Qwen3_5TextConfig, **QWEN), torch.bfloat16, prompt_tokens=20
    ),
    "kimi_linear": Recipe(
        partial(
            transformers.KimiLinearConfig,
            **HYBRID,
            num_hidden_layers=2,
            linear_attn_config=KIMI,
            first_k_dense_replace=2,
            kv_lora_rank=8,
            qk_nope_head_dim=8,
            qk_rope_head_dim=8,
            v_head_dim=8,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
        ),
        torch.bfloat16,
        prompt_tokens=20,
    ),
    "mamba2-130m": Recipe(
        partial(
            transformers.Mamba2Config,
            vocab_size=50288,
            hidden_size=768,
            num_hidden_layers=24,
            num_heads=24,
            n_groups=1,
            initializer_range=0.02,
            tie_word_embeddings=True,
        ),
        torch.bfloat16,
        prompt_tokens=300,
    ),
}


def save_random(recipe: Recipe, folder: Path) -> None:
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(recipe.config())
    # These start as constants, which would hide a value that was left out or misplaced.
    for name, values in model.named_parameters():
        if name.endswith((".D", ".bias", "norm.weight", "norm_f.weight")):
            values.add_(0.2 * torch.randn_like(values))
        # Qwen's would leave a state next to no memory.
        if name.endswith("linear_attn.dt_bias"):
            values.uniform_(-6.0, -3.0)
    model.to(recipe.saved_as).save_pretrained(folder, max_shard_size=recipe.shard_size)
    (folder / "generation_config.json").unlink(missing_ok=True)


def resave_as_mamba_ssm(folder: Path) -> None:
    """Replaces a Mamba2 model's files with those that the `mamba_ssm` package would have."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = model.config
    weights = {k.replace("embeddings", "embedding"): v for k, v in model.state_dict().items()}
    keys = {
        "d_model": config.hidden_size,
        "d_intermediate": 0,
        "n_layer": config.num_hidden_layers,
        "vocab_size": config.vocab_size - 5,
        "pad_vocab_size_multiple": 16,
        "ssm_cfg": {"layer": "Mamba2", "headdim": config.head_dim, "d_state": config.state_size},
        "attn_layer_idx": [],
        "rms_norm": True,
        "residual_in_fp32": True,
        "tie_embeddings": True,
    }
    torch.save(weights, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "config.json").write_text(json.dumps(keys, indent=2) + "\n")


def run(folder: Path, dtype: torch.dtype, tokens: Tensor, prompt_tokens: int) -> dict[str, Tensor]:
    """The logits, and each mixer's input and output, for every token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE)
    parts: dict[str, list[Tensor]] = {}

    def record(layer: str, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        hidden = args[0] if args else kwargs["hidden_states"]
        parts.setdefault(f"layers.{layer}.input", []).append(hidden[0])
        parts.setdefault(f"layers.{layer}.output", []).append(output[0])

    for name, module in model.named_modules():
        if hasattr(module, "conv1d"):
            module.register_forward_hook(partial(record, name.split(".")[2]), with_kwargs=True)

    cache_name = "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
    cache = None
    for step in tokens.split([prompt_tokens] + [1] * DECODE_STEPS):
        result = model(step[None], use_cache=True, **{cache_name: cache})
        cache = getattr(result, cache_name)
        parts.setdefault("logits", []).append(result.logits[0])
    return {name: torch.cat(steps).float() for name, steps in parts.items()}


def write_case(name: str, root: Path) -> None:
    recipe, folder = RECIPES[name], root / name
    torch.manual_seed(0)
    save_random(recipe, folder)
    config = recipe.config()
    tokens = torch.randint(config.vocab_size, (recipe.prompt_tokens + DECODE_STEPS,), device=DEVICE)
    tensors = run(folder, torch.float32, tokens, recipe.prompt_tokens)
    params: dict[str, Any] = {"folder": name, "prompt_tokens": recipe.prompt_tokens}

    if hasattr(config, "linear_conv_kernel_dim"):
        params["is_delta"] = True

    logits = tensors.pop("logits")
    if config.model_type == "mamba2":
        narrow = run(folder, torch.bfloat16, tokens, recipe.prompt_tokens)["logits"]
        params["bf16_logits_error"] = float((narrow - logits).norm() / logits.norm())
        tensors |= {"tokens": tokens.int(), "logits": logits}
    if recipe.as_mamba_ssm:
        resave_as_mamba_ssm(folder)
    metadata = {
        "op": "checkpoint",
        "peer": f"transformers {transformers.__version__}",
        "params": json.dumps(params),
    }
    save_file({k: v.cpu() for k, v in tensors.items()}, root / f"{name}.safetensors", metadata)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help=f"of {', '.join(RECIPES)}; all small by default")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    for name in args.models or [name for name in RECIPES if name != "mamba2-130m"]:
        write_case(name, args.folder)


if __name__ == "__main__":
    main()
