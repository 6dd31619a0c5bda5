"""Times the real engine with and without the plug-in, compiled and with CUDA graphs.

    python3 vllm_timing.py FOLDER [CASE ...] [--rounds N]

A case's two engines start together, since that is mostly compiling, and are then timed in turns. Times
are by the host's clock: a prefill's is for all its prompts, and a decode's for one step. A busy host
varies by more than the engines differ, so each ratio is printed with its standard error, which more
rounds of decode shrink.
"""

import argparse
import json
import math
import os
import random
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_engine import Engine, Setup, kernel_counts, leave
from vllm_models import (
    BLOCK_FP8,
    MAMBA2_2_7B,
    NEMOTRON_H_QUARTER,
    QWEN3_5_QUARTER,
    TRITON_GDN,
    Json,
)

PROMPT_TOKENS, STEP_TOKENS = 2048, 8192
# A turn of decode times a ring's whole window, once the engine has a step in flight again.
TIMED_STEPS, RESUMING_STEPS = 16, 2
# Without attention, a decode step takes the same time after any prompt.
SHORT_PROMPT_TOKENS = 64
# Steps to spare, beyond those in which a batch gets through its prefill.
LEAD_STEPS = 20
# While a batch decodes, a prompt arrives at every so many steps.
ARRIVAL_STEPS, ARRIVALS = 8, 24

USUAL = {
    "max_model_len": 2 * PROMPT_TOKENS,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_num_seqs": 256,
    # Only the graphs that are timed, since DeepGEMM compiles for each size.
    "compilation_config": {
        "decode_cudagraph_capture_request_sizes": [1, 64, 256],
        "prefill_cudagraph_capture_token_sizes": [256],
    },
}
# A cached prefix takes a second slot for each request, which one card has no room for with Mamba2.
# With Nemotron-H it has, but vLLM's scheduler then takes longer than the kernels.
UNCACHED = USUAL | {"enable_prefix_caching": False}
INT8 = {"additional_config": {"ferromamba": {"state": "int8"}}}


@dataclass(frozen=True)
class Case:
    """Its records are called `name/shape` and then `ending`."""

    name: str
    model: Json
    arguments: Json
    # What 256 requests need, in stock's pages and in ours.
    cache_gib: tuple[float, float]
    ending: str = ""

    def setups(self) -> dict[str, Setup]:
        sides = zip(("stock", "ours"), self.cache_gib, strict=True)
        return {side: Setup(self.model, gib, self.arguments) for side, gib in sides}


CASES = {
    "mamba2": Case("mamba2", MAMBA2_2_7B, UNCACHED, (21, 24.5)),
    "int8": Case("mamba2", MAMBA2_2_7B, UNCACHED | INT8, (21, 14.5), "/int8"),
    "nemotron-h": Case("nemotron-h", NEMOTRON_H_QUARTER, USUAL, (24, 26)),
    "uncached": Case("nemotron-h", NEMOTRON_H_QUARTER, UNCACHED, (14, 15), "/uncached"),
    "fp8": Case("nemotron-h", NEMOTRON_H_QUARTER | BLOCK_FP8, USUAL, (24, 26), "/fp8"),
    "qwen3.5": Case("qwen3.5", QWEN3_5_QUARTER, USUAL | TRITON_GDN, (14, 16)),
}


def submit(llm: Any, batch: int, prompt_tokens: int, new_tokens: int) -> None:
    """Adds requests that share no prefix with any other."""
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    settings = SamplingParams(
        temperature=0,
        max_tokens=new_tokens,
        ignore_eos=True,
        detokenize=False,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
    tokens = range(llm.model_config.get_vocab_size())
    for _ in range(batch):
        prompt = {"prompt_token_ids": random.choices(tokens, k=prompt_tokens)}
        llm.llm_engine.add_request(str(random.random()), prompt, settings)


def finish(llm: Any) -> None:
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()


@contextmanager
def decoding(llm: Any, batch: int, steps: int) -> Iterator[None]:
    """Within it, `batch` requests are decoding, with at least `steps` to go."""
    context = PROMPT_TOKENS if llm.model_config.is_hybrid else SHORT_PROMPT_TOKENS
    submit(llm, batch, context, batch * context // (STEP_TOKENS - batch) * 2 + LEAD_STEPS + steps)
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler

    def count() -> int:
        return sum(request.num_output_tokens > 2 for request in scheduler.running)

    while count() < batch:
        if llm.llm_engine.step():
            raise RuntimeError(f"the cache is too small for {batch} requests")
    yield
    if count() < batch:
        raise RuntimeError(f"the cache did not keep {batch} requests")
    llm.llm_engine.abort_request(list(scheduler.requests), internal=True)
    finish(llm)


def time_step(llm: Any) -> float:
    start = time.perf_counter()
    llm.llm_engine.step()
    return time.perf_counter() - start


def prefill(llm: Any, batch: int, turns: int) -> Iterator[float]:
    for _ in range(turns):
        submit(llm, batch, PROMPT_TOKENS, 1)
        start = time.perf_counter()
        finish(llm)
        yield time.perf_counter() - start


def decode(llm: Any, batch: int, turns: int) -> Iterator[float]:
    """One batch serves every turn, since its prefill takes far longer than they do."""
    steps = RESUMING_STEPS + TIMED_STEPS
    with decoding(llm, batch, turns * steps):
        for _ in range(turns):
            yield statistics.mean([time_step(llm) for _ in range(steps)][RESUMING_STEPS:])


def slow_gap(llm: Any, batch: int, turns: int, arrivals: int = ARRIVALS) -> Iterator[float]:
    """The 99th percentile of the time between a request's tokens, while prompts arrive."""
    for _ in range(turns):
        gaps = []
        with decoding(llm, batch, arrivals * ARRIVAL_STEPS):
            for _ in range(arrivals):
                submit(llm, 1, PROMPT_TOKENS, 1)
                gaps += [time_step(llm) for _ in range(ARRIVAL_STEPS)]
        yield statistics.quantiles(gaps, n=100, method="inclusive")[-1]


def warm_up(llm: Any) -> None:
    """Triton and DeepGEMM compile some kernels only at their first call."""
    for work in (prefill(llm, 1, 1), prefill(llm, 8, 1), slow_gap(llm, 64, 1, arrivals=2)):
        list(work)
    # Most steps wait for the host, so both engines take their turns on one core.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


Measure = Callable[[Any, int, int], Iterator[float]]
# Each record's op and shape, how it is measured, its batch, and the turns whose median it is.
WORK: list[tuple[str, str, Measure, int, int]] = [
    ("vllm_prefill", f"1x{PROMPT_TOKENS}", prefill, 1, 9),
    ("vllm_prefill", f"16x{PROMPT_TOKENS}", prefill, 16, 3),
    ("vllm_decode", "b1", decode, 1, 39),
    ("vllm_decode", "b64", decode, 64, 20),
    ("vllm_decode", "b256", decode, 256, 13),
    ("vllm_token_gap_p99", "b64", slow_gap, 64, 1),
]
# The turns that this process's engine has left.
_turns: Iterator[float] = iter(())


def begin(llm: Any, measure: Measure, batch: int, turns: int) -> None:
    global _turns
    _turns = measure(llm, batch, turns)


def take_turn(_: Any) -> float | None:
    """Gives nothing once the work has checked itself and ended."""
    return next(_turns, None)


def alternate(engines: tuple[Engine, ...], *work: object) -> Iterator[list[float]]:
    """The host's speed drifts by more than the engines differ, so turns are short."""
    for engine in engines:
        engine.submit(begin, *work).result()
    while all(times := [engine.submit(take_turn).result() for engine in engines]):
        yield times


def standard_error(turns: list[list[float]]) -> float:
    """Of the ratio of the two sides' medians, as a share of it. One turn has none."""
    logs = [math.log(peer / own) for peer, own in turns]
    return statistics.stdev(logs) * math.sqrt(math.pi / 2 / len(logs)) if logs[1:] else math.nan


def compare(name: str, case: Case, work: Path, rounds: int) -> Iterator[Json]:
    stock, ours = (Engine(f"{name}-{n}", s, n == "ours", work) for n, s in case.setups().items())
    for step in [stock.started, ours.started, *(e.submit(warm_up) for e in (stock, ours))]:
        step.result()
    for op, shape, measure, batch, count in WORK:
        repeats = range(rounds if measure is decode else 1)
        turns = [turn for _ in repeats for turn in alternate((stock, ours), measure, batch, count)]
        peer_us, us = (round(statistics.median(side) * 1e6, 1) for side in zip(*turns))
        shape = f"{case.name}/{shape}{case.ending}"
        print(f"{op} {shape} {peer_us / us:.3f} ± {standard_error(turns):.1%}", flush=True)
        yield {"op": op, "shape": shape, "us": us, "peer": "vllm", "peer_us": peer_us}
    if stock.submit(kernel_counts).result() or not ours.submit(kernel_counts).result():
        raise RuntimeError("our kernels must run with the plug-in, and only with it")
    stock.stop()
    ours.stop()


def main() -> None:
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, choices=range(1, 33), default=1, metavar="N")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case called {unknown.pop()}")
    failures = []
    try:
        for name in arguments.cases or CASES:
            work = arguments.folder / "timing"
            records = list(compare(name, CASES[name], work, arguments.rounds))
            report = {"gpu": torch.cuda.get_device_name(), "records": records}
            (arguments.folder / f"engine-{name}.json").write_text(json.dumps(report, indent=1))
    except Exception:
        failures.append(traceback.format_exc())
    leave(failures)


if __name__ == "__main__":
    main()
