"""The whole engine, with vLLM's scheduler, runner and loader, against transformers in f32."""

import gc
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from models import DELTA_MODELS, HIDDEN, MODELS
from vllm import LLM, SamplingParams

import ferromamba as fm

# So few that a draft is often right. The engine's warm-up needs five.
VOCABULARY = 6
# Of a log-probability. Logits are a few units, and are rounded to bf16 after two layers of it.
TOLERANCE = 0.1
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}
REPLAY = {"use_replayssm": True}
# Traced and split as on a GPU. vLLM's passes for Inductor need its CUDA ops.
COMPILED = {
    "enforce_eager": False,
    "optimization_level": 0,
    "compilation_config": {
        "mode": 3,
        "cudagraph_mode": "NONE",
        "backend": "eager",
        "compile_sizes": [],
    },
}
HITS, ACCEPTED = "prefix_cache_hits", "spec_decode_num_accepted_tokens"


@dataclass
class Mode:
    architecture: str
    kernel: str
    # What the engine must have counted, to show that the mode was reached.
    counts: tuple[str, ...] = (HITS,)
    arguments: dict = field(default_factory=dict)


MAMBA2, HYBRID, QWEN = "Mamba2ForCausalLM", "NemotronHForCausalLM", "Qwen3_5ForCausalLM"
MODES = {
    "default": Mode(MAMBA2, "replay_128_bf16"),
    "preemption": Mode(
        MAMBA2, "replay_128_bf16", ("num_preemptions",), {"num_gpu_blocks_override": 4}
    ),
    "speculation": Mode(MAMBA2, "decode_128", (HITS, ACCEPTED), DRAFTS),
    "compiled": Mode(MAMBA2, "replay_128_bf16", (), COMPILED),
    "hybrid": Mode(HYBRID, "replay_128_f32"),
    "int8": Mode(
        HYBRID, "replay_128_i8", arguments={"additional_config": {"ferromamba": {"state": "int8"}}}
    ),
    "linear ring": Mode(HYBRID, "replay_128_f32", arguments=REPLAY),
    "circular ring": Mode(HYBRID, "replay_128_f32", (HITS, ACCEPTED), REPLAY | DRAFTS),
    "granite": Mode("GraniteMoeHybridForCausalLM", "replay_128_bf16", ()),
    "falcon-h1": Mode("FalconH1ForCausalLM", "replay_128_bf16", ()),
    "zamba2": Mode("Zamba2ForCausalLM", "replay_128_bf16", ()),
    "qwen3.5": Mode(QWEN, "gdn_replay_f32", arguments={"mamba_ssm_cache_dtype": "float32"}),
    "qwen3.5 speculation": Mode(QWEN, "gdn_decode", (HITS, ACCEPTED), DRAFTS),
}


def save_model(architecture, folder):
    """Its states last, and outweigh the skip past them, so that a wrong one shows."""
    sizes = {"hidden_size": HIDDEN, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    # vLLM's Zamba2 always ties its embeddings.
    others = {
        "tie_word_embeddings": "Zamba2" in architecture,
        "initializer_range": 0.08,
        "eos_token_id": None,
    }
    # Wide heads of attention make its blocks short.
    attention = {"head_dim": 256} if architecture == HYBRID else {}
    torch.manual_seed(0)
    fields = (MODELS | DELTA_MODELS)[architecture] | sizes | others | attention
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        for ending, mean in (("A_log", -3), ("dt_bias", -1), (".D", 0), ("conv1d.weight", 0)):
            if name.endswith(ending):
                weight.normal_(mean, 0.5)
    model.bfloat16().save_pretrained(folder)
    return model.float().eval()


def worst_error(model, prompt, out):
    ids = torch.tensor([[*prompt, *out.token_ids]])
    expected = model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return max(
        abs(found[token].logprob - float(scores[token]))
        for token, found, scores in zip(out.token_ids, out.logprobs, expected, strict=True)
    )


@pytest.mark.parametrize("name", MODES)
def test_each_mode_gives_the_models_log_probabilities(name, tmp_path, request, monkeypatch):
    # The engine collects often to free a GPU's memory, and each time takes most of a second.
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)
    mode, before = MODES[name], Counter(fm.kernel_counts())
    model = save_model(mode.architecture, tmp_path)
    llm = LLM(
        str(tmp_path),
        worker_cls="worker.Worker",
        skip_tokenizer_init=True,
        kv_cache_memory_bytes=2**26,
        max_model_len=256,
        max_num_batched_tokens=112,
        max_num_seqs=4,
        enable_prefix_caching=True,
        disable_log_stats=False,
        **{"enforce_eager": True} | mode.arguments,
    )
    # Or else it would leave the ranks whenever it was collected, during another test.
    request.addfinalizer(llm.llm_engine.engine_core.shutdown)
    # One text passes a block's end in its prompt, and one as it decodes. Each resumes from there.
    block, draw = llm.llm_engine.vllm_config.cache_config.mamba_block_size, random.Random(0)
    lengths = (block + 3, block - 7, 3) if mode.counts else (9,)
    if name == "preemption":
        # Both need the one spare block in the same step.
        lengths = (block - 9, block - 9)
    prompts = [draw.choices(range(VOCABULARY), k=length) for length in lengths]
    for tokens in (20, 4):
        settings = SamplingParams(max_tokens=tokens, logprobs=0, ignore_eos=True, seed=0)
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
        for prompt, result in zip(prompts, results, strict=True):
            assert worst_error(model, prompt, result.outputs[0]) < TOLERANCE
            prompt += result.outputs[0].token_ids

    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert all(counts[f"vllm:{count}"] for count in mode.counts)
    kernels = set(Counter(fm.kernel_counts()) - before)
    prefill = "gdn_prefill_hopper" if mode.architecture == QWEN else "ssd_hopper_128"
    assert {prefill, mode.kernel} <= kernels
    assert not any("general" in kernel for kernel in kernels)
