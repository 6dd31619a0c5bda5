"""Checks the plug-in in the real engine, in each of its modes.

    python3 vllm_accuracy.py FOLDER [MODE ...]

A stock engine and one with the plug-in sample from the same random weights, and a stock f32 engine
then scores each one's tokens. Ours may be 1.5 times as far from those scores as stock is.
"""

import argparse
import dataclasses
import json
import math
import random
import statistics
import time
from pathlib import Path
from typing import Any

from vllm_engine import Engine, Setup, kernel_counts, leave
from vllm_models import BLOCK_FP8, MAMBA2_2_7B, NEMOTRON_H_8B, QWEN3_5_QUARTER, TRITON_GDN, Json

MOST_RATIO = 1.5
REQUESTS, NEW_TOKENS, CACHE_GIB = 12, 80, 0.75
# So few that a draft is often right. The engine's warm-up needs five.
VOCABULARY = 6

SMALL = {"hidden_size": 1024, "vocab_size": VOCABULARY, "tie_word_embeddings": False}
MODELS = {
    "mamba2": MAMBA2_2_7B | SMALL | {"num_hidden_layers": 4, "num_heads": 32},
    "nemotron_h": NEMOTRON_H_8B
    | SMALL
    | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-M*M", "intermediate_size": 2048}
    | {"mamba_num_heads": 32, "n_groups": 2, "num_attention_heads": 8},
    "qwen3.5": QWEN3_5_QUARTER
    | SMALL
    | {"num_hidden_layers": 4, "layer_types": QWEN3_5_QUARTER["layer_types"][:4]}
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "intermediate_size": 2048}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
}
# Prompts are longer than a step, so they come in chunks and share steps with decodes.
USUAL = TRITON_GDN | {
    "max_model_len": 2048,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 8,
    "enable_prefix_caching": True,
    "disable_log_stats": False,
}
EAGER = {"enforce_eager": True}
REPLAY = {"use_replayssm": True}
DRAFTS = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}
HITS, ACCEPTED = "vllm:prefix_cache_hits", "vllm:spec_decode_num_accepted_tokens"


@dataclasses.dataclass(frozen=True)
class Mode:
    model: str
    # One of ours must start with this, and the engine must count some of that.
    kernel: str = "replay_"
    metric: str = HITS
    arguments: Json = dataclasses.field(default_factory=dict)
    environment: dict[str, str] = dataclasses.field(default_factory=dict)
    config: Json = dataclasses.field(default_factory=dict)
    # An option that changes the numbers is reported, and not held to the ratio.
    is_exact: bool = True

    def setup(self) -> Setup:
        return Setup(
            MODELS[self.model] | self.config, CACHE_GIB, USUAL | self.arguments, self.environment
        )


def graphs(kind: str) -> Json:
    return {"compilation_config": {"cudagraph_mode": kind}}


def state(kind: str) -> Json:
    return {"additional_config": {"ferromamba": {"state": kind}}}


MODES = {
    "default": Mode("mamba2"),
    "hybrid": Mode("nemotron_h"),
    "eager": Mode("mamba2", arguments=EAGER),
    "piecewise": Mode("mamba2", arguments=graphs("PIECEWISE")),
    "breakable": Mode("mamba2", environment={"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}),
    "preemption": Mode(
        "nemotron_h", metric="vllm:num_preemptions", arguments={"num_gpu_blocks_override": 36}
    ),
    "speculation": Mode("nemotron_h", "decode_", ACCEPTED, DRAFTS),
    "replayssm": Mode("nemotron_h", arguments=REPLAY),
    "replayssm-speculation": Mode("nemotron_h", metric=ACCEPTED, arguments=REPLAY | DRAFTS),
    "stock-pages": Mode("mamba2", "decode_", arguments=state("stock")),
    "int8": Mode("nemotron_h", "replay_128_i8", arguments=state("int8"), is_exact=False),
    "fp8": Mode("nemotron_h", "gemm_narrow", config=BLOCK_FP8),
    "qwen3.5": Mode("qwen3.5", "gdn_replay"),
    "qwen3.5-speculation": Mode("qwen3.5", "gdn_decode", ACCEPTED, DRAFTS),
}

# A prompt, the tokens that were sampled after it, and their log-probabilities.
Sample = tuple[list[int], list[int], list[float]]


def sample(llm: Any) -> list[Sample]:
    """The second wave continues the first one's texts, so it starts from cached states."""
    from vllm import SamplingParams

    draw, samples = random.Random(0), list[Sample]()
    prompts = [draw.choices(range(VOCABULARY), k=draw.randrange(1, 1200)) for _ in range(REQUESTS)]
    for _ in range(2):
        settings = [
            SamplingParams(max_tokens=NEW_TOKENS + row, logprobs=0, seed=row, ignore_eos=True)
            for row in range(REQUESTS)
        ]
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
        for prompt, (out,) in zip(prompts, (result.outputs for result in results), strict=True):
            scores = [of[token].logprob for token, of in zip(out.token_ids, out.logprobs)]
            samples.append((prompt, list(out.token_ids), scores))
        prompts = [prompt + tokens for prompt, tokens, _ in samples]
    return samples


def rms_error(llm: Any, samples: list[Sample]) -> float:
    from vllm import SamplingParams

    texts = [{"prompt_token_ids": prompt + tokens} for prompt, tokens, _ in samples]
    results = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    errors = [
        (of[token].logprob - score) ** 2
        for (prompt, tokens, scores), result in zip(samples, results, strict=True)
        for token, score, of in zip(tokens, scores, result.prompt_logprobs[len(prompt) :])
    ]
    return math.sqrt(statistics.mean(errors))


def count(llm: Any, name: str) -> int:
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


def faults(mode: Mode, stock: Json, ours: Json) -> list[str]:
    if "failure" in stock or "failure" in ours:
        return [side["failure"] for side in (stock, ours) if "failure" in side]
    kernels = ours["kernels"]
    prefill = "gdn_prefill_hopper" if mode.model == "qwen3.5" else "ssd_hopper_128"
    checks = {
        "ours is too far from f32": not mode.is_exact
        or ours["rms_error"] <= MOST_RATIO * stock["rms_error"],
        "our prefill did not run": prefill in kernels,
        f"our {mode.kernel} did not run": any(name.startswith(mode.kernel) for name in kernels),
        "a general kernel ran": not any("general" in name for name in kernels),
        "stock ran our kernels": not stock["kernels"],
        f"the engine counted no {mode.metric}": ours[mode.metric] > 0,
    }
    return [fault for fault, holds in checks.items() if not holds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("modes", nargs="*", metavar="MODE", help=", ".join(MODES))
    parser.add_argument("--wait", type=float, default=550, help="seconds for all of it")
    arguments = parser.parse_args()
    if unknown := set(arguments.modes) - MODES.keys():
        parser.error(f"there is no mode called {unknown.pop()}")
    modes = {name: MODES[name] for name in arguments.modes or MODES}
    work, deadline = arguments.folder / "accuracy", time.monotonic() + arguments.wait

    exact = USUAL | EAGER | {"dtype": "float32", "enable_prefix_caching": False}
    # Triton's products would otherwise be in TF32.
    judges = {
        model: Engine(
            model,
            Setup(MODELS[model], CACHE_GIB, exact, {"TRITON_F32_DEFAULT": "ieee"}),
            False,
            work,
        )
        for model in {mode.model for mode in modes.values()}
    }
    engines = {
        (name, side): Engine(f"{name}-{side}", mode.setup(), side == "ours", work)
        for name, mode in modes.items()
        for side in ("stock", "ours")
    }
    samples = {key: engine.submit(sample) for key, engine in engines.items()}

    def wait(future: Any) -> Any:
        return future.result(max(deadline - time.monotonic(), 2))

    def measure(name: str, side: str) -> Json:
        engine, mode, result = engines[name, side], modes[name], dict[str, Any]()
        try:
            result["start_s"] = round(wait(engine.started))
            sampled = wait(samples[name, side])
            result["kernels"] = wait(engine.submit(kernel_counts))
            result[mode.metric] = wait(engine.submit(count, mode.metric))
            wait(judges[mode.model].started)
            result["rms_error"] = wait(judges[mode.model].submit(rms_error, sampled))
        except Exception as error:  # Whatever stopped one engine, the others still count.
            result["failure"] = f"{side} failed: {error!r}\n{error.__cause__ or ''}"
        return result

    results, failures = {}, []
    for name, mode in modes.items():
        results[name] = sides = {side: measure(name, side) for side in ("stock", "ours")}
        failures += [f"{name}: {fault}" for fault in faults(mode, **sides)]
        print(name, {side: found.get("rms_error") for side, found in sides.items()}, flush=True)
        (arguments.folder / "vllm-accuracy.json").write_text(json.dumps(results, indent=1))
    leave(failures)


if __name__ == "__main__":
    main()
