"""Real vLLM engines, with or without the plug-in, each in a process of its own."""

import fcntl
import inspect
import json
import multiprocessing
import operator
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from vllm_models import Json, draw_weights

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    # Many engines start at once.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "OMP_NUM_THREADS": "2",
}

# This process's engine.
_llm: Any = None


@dataclass(frozen=True)
class Setup:
    model: Json
    cache_gib: float
    # How the engine's arguments differ from their defaults.
    arguments: Json = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)


class Engine:
    """Starts in the background, and logs to `work/name.log`."""

    def __init__(self, name: str, setup: Setup, has_plug_in: bool, work: Path) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self._process.submit(_start, name, setup, has_plug_in, work)

    def submit(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        """Calls `function(llm, *arguments)` there, once it has started."""
        return self._process.submit(_call, function, *arguments)

    def stop(self) -> None:
        # Tearing an engine down takes seconds.
        self._process.submit(os._exit, 0)
        self._process.shutdown()


def leave(failures: list[str]) -> NoReturn:
    """Ends the program, even if an engine hangs."""
    for child in multiprocessing.active_children():
        child.kill()
    print(*failures, sep="\n", file=sys.stderr, flush=True)
    sys.stdout.flush()
    os._exit(bool(failures))


def kernel_counts(_: Any) -> dict[str, int]:
    import ferromamba

    return ferromamba.kernel_counts()


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    import ferromamba

    result = function(_llm, *arguments)
    ferromamba.synchronize()
    return result


def _start(name: str, setup: Setup, has_plug_in: bool, work: Path) -> float:
    global _llm
    start, folder = time.monotonic(), work / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(setup.model))
    with (work / f"{name}.log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    os.environ.update(ENVIRONMENT | setup.environment)
    os.environ.update(FERROMAMBA_DISABLE=str(int(not has_plug_in)), VLLM_CACHE_ROOT=str(folder))
    adapt_older_torch()
    adapt_autotuner(work)
    from vllm import LLM

    if setup.arguments.get("dtype") == "float32" and "linear_key_head_dim" in setup.model:
        adapt_delta_rule()

    usual = {
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        # With a fixed cache, engines that share the card do not measure one another's memory.
        "kv_cache_memory_bytes": int(setup.cache_gib * 2**30),
        "gpu_memory_utilization": 0.02,
    }
    _llm = LLM(str(folder), **usual | setup.arguments)
    _llm.apply_model(draw_weights)
    return time.monotonic() - start


def adapt_older_torch() -> None:
    """vLLM splits its graph with `tuple_return`, an option that PyTorch 2.11 does not have."""
    import torch.fx.passes.split_module as module

    split = module.split_module
    if "tuple_return" in inspect.signature(split).parameters:
        return

    def split_into_tuples(*args: Any, tuple_return: bool = False, **kwargs: Any) -> Any:
        whole = split(*args, **kwargs)
        for call in list(whole.graph.nodes):
            if call.op != "call_module" or not tuple_return:
                continue
            part = getattr(whole, call.target)
            output = part.graph.output_node()
            if not isinstance(output.args[0], tuple):
                output.args = (output.args,)
                part.recompile()
                with whole.graph.inserting_after(call):
                    item = whole.graph.call_function(operator.getitem, (call, 0))
                call.replace_all_uses_with(item)
                item.args = (call, 0)
        whole.recompile()
        return whole

    module.split_module = split_into_tuples


def adapt_delta_rule() -> None:
    """vLLM's prefill and its Qwen3.5 for NVIDIA take no f32, so an f32 engine gets plainer ones."""
    import torch
    from vllm import ModelRegistry
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import ChunkGatedDeltaRule

    def run(_: Any, q: Any, k: Any, v: Any, g: Any, beta: Any, **rows: Any) -> tuple[Any, Any]:
        # The layer has normalised q and k, and activated g and beta.
        q, k = (x[0].repeat_interleave(v.shape[2] // x.shape[2], 1)[:, :, None] for x in (q, k))
        states, out = rows["initial_state"].clone(), torch.empty_like(v)
        for state, bounds in zip(states, pairwise(rows["cu_seqlens"].tolist()), strict=True):
            for t in range(*bounds):
                state *= g[0, t, :, None, None].exp()
                correction = beta[0, t, :, None] * (v[0, t] - (state * k[t]).sum(-1))
                state += correction[..., None] * k[t]
                out[0, t] = (state * q[t]).sum(-1)
        return out / q.shape[-1] ** 0.5, states

    ChunkGatedDeltaRule.forward_native = run
    name = "Qwen3_5ForCausalLM"
    ModelRegistry.register_model(name, f"vllm.model_executor.models.qwen3_5:{name}")


def adapt_autotuner(work: Path) -> None:
    """Has Triton compile its candidates in parallel, and time them in one engine at a time."""
    import triton
    from triton.runtime.autotuner import Autotuner

    prune, bench = Autotuner.prune_configs, Autotuner._bench

    def prune_and_compile(self: Any, kwargs: Json) -> list[Any]:
        configs = prune(self, kwargs)
        with ThreadPoolExecutor(8) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                self.fn.run(*self.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})
        return configs

    def bench_alone(self: Any, *args: Any, **kwargs: Any) -> Any:
        with (work / "autotuner.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return bench(self, *args, **kwargs)

    Autotuner.prune_configs, Autotuner._bench = prune_and_compile, bench_alone
