"""Times vLLM's block-FP8 linear layer on real models' widths, with its own GEMM and with ours.

    python3 vllm_linear.py FOLDER

The plug-in's MOST_TOKENS is the most at which ours is within 5% on all of them, on an H100.
"""

import argparse
import json
import statistics
import traceback
from pathlib import Path
from typing import Any

from vllm_engine import Engine, Setup, leave
from vllm_models import BLOCK_FP8, Json

TOKENS = (1, 4, 8, 16, 32, 64, 128)
# As N and K.
WIDTHS = {
    "Mamba2-2.7B": [(10576, 2560), (2560, 5120)],
    "Nemotron-H-8B": [(18560, 4096), (4096, 8192), (21504, 4096), (4096, 21504)],
    "Qwen3-0.6B": [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)],
    "Qwen3-8B": [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],
    "Qwen3-32B": [(10240, 5120), (5120, 8192), (51200, 5120), (5120, 25600)],
    "DeepSeek-V3, one rank of 8": [
        (2112, 7168),
        (3072, 1536),
        (7168, 2048),
        (512, 7168),
        (7168, 256),
    ],
}
# The layers are made in an engine, which sets vLLM up. Any model serves for that.
HOST: Json = BLOCK_FP8 | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 64,
}
# The calls rotate through this many bytes of weights, to stay out of L2.
ROTATION_BYTES = 2**28


def make_layers(llm: Any, n: int, k: int) -> list[Any]:
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.linear import ReplicatedLinear
    from vllm.utils.torch_utils import set_default_torch_dtype

    config, layers = llm.llm_engine.vllm_config, []
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        torch.device("cuda"),
    ):
        for _ in range(max(2, ROTATION_BYTES // (n * k))):
            layer = ReplicatedLinear(k, n, bias=False, quant_config=config.quant_config)
            layer.weight.data.copy_(torch.randn(n, k))
            layer.weight_scale_inv.data.fill_(2**-6)
            layer.quant_method.process_weights_after_loading(layer)
            layers.append(layer)
    return layers


def time_call(layers: list[Any], tokens: int, replays: int) -> float:
    import torch

    x = torch.randn(tokens, layers[0].input_size, device="cuda").bfloat16()
    graph, times = torch.cuda.CUDAGraph(), []
    layers[0](x)
    with torch.cuda.graph(graph):
        for layer in layers:
            layer(x)
    for _ in range(replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(layers))
    return round(statistics.median(times), 2)


def measure(llm: Any, widths: list[tuple[int, int]], replays: int) -> list[Json]:
    import torch
    from ferromamba.vllm import linear

    records = []
    for n, k in widths:
        layers = make_layers(llm, n, k)
        for tokens in TOKENS:
            record: Json = {"shape": f"{tokens}x{n}x{k}"}
            for side, linear.MOST_TOKENS in (("peer_us", 0), ("us", max(TOKENS))):
                with torch.inference_mode():
                    record[side] = time_call(layers, tokens, replays)
            records.append(record)
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder, failures = parser.parse_args().folder, []
    setup = Setup(HOST, 0.1, {"enforce_eager": True, "max_model_len": 64})
    try:
        shares = [
            (Engine(str(index), setup, True, folder / "linear"), widths)
            for index, widths in enumerate(WIDTHS.values())
        ]
        # DeepGEMM compiles for each shape, so that pass runs in all the engines at once.
        compiles = [(engine, engine.submit(measure, widths, 1)) for engine, widths in shares]
        for engine, compiled in compiles:
            engine.started.result()
            compiled.result()
        records = [
            r for engine, widths in shares for r in engine.submit(measure, widths, 15).result()
        ]
        (folder / "vllm-linear.json").write_text(json.dumps(records, indent=1))
        for row, tokens in enumerate(TOKENS):
            ratios = [record["peer_us"] / record["us"] for record in records[row :: len(TOKENS)]]
            mean = statistics.geometric_mean(ratios)
            print(
                f"{tokens:4} tokens: {mean:.2f} times vLLM's speed, and {min(ratios):.2f} at worst"
            )
    except Exception:
        failures.append(traceback.format_exc())
    leave(failures)


if __name__ == "__main__":
    main()
