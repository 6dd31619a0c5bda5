"""Times a peer by the method that ssm_peers.py describes."""

from __future__ import annotations

import argparse
import itertools
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

GRAPH_BYTES = 2_000_000_000
GRAPH_LAUNCHES = 512
REPLAYS = 15
TRIAL_REPLAYS = 3

Launch = Callable[[], Tensor]  # runs the op once and returns its output
Record = dict[str, Any]


def time_graph(rotation: Sequence[Launch], min_bytes: int, replays: int) -> list[float]:
    """Microseconds per launch, for each replay."""
    wanted = min(GRAPH_LAUNCHES, GRAPH_BYTES / min_bytes)
    launches = list(rotation) * math.ceil(wanted / len(rotation))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Kept alive, so that ops which allocate their output rotate it too.
        outputs = [launch() for launch in launches]
    outputs[-1].fill_(math.nan)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    if not outputs[-1].isfinite().all():
        raise RuntimeError("the output is unwritten or not finite")
    return [1e3 * a.elapsed_time(b) / len(launches) for a, b in itertools.pairwise(events)]


@dataclass
class Timer:
    """Tries a peer's variants. With a `shard`, it only has them compiled."""

    min_bytes: int
    shard: tuple[int, int] | None = None
    trials: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    rotations: dict[str, Sequence[Launch]] = field(default_factory=dict)

    def __call__(self, variant: str, rotation: Sequence[Launch]) -> float:
        if variant not in self.trials and variant not in self.errors:
            try:
                rotation[0]()
                if self.shard is None:
                    samples = time_graph(rotation, self.min_bytes, TRIAL_REPLAYS)
                    self.trials[variant] = statistics.median(samples)
                    self.rotations[variant] = rotation
            except Exception as error:  # noqa: BLE001 (one failure must not end the run)
                self.errors[variant] = describe(error)
        return self.trials.get(variant, math.inf)

    def result(self) -> Record:
        if not self.trials:
            return {"error": next(iter(self.errors.values()))}
        best = min(self.trials, key=self.trials.__getitem__)
        samples = time_graph(self.rotations[best], self.min_bytes, REPLAYS)
        record = {
            "us": round(statistics.median(samples), 2),
            "us_min": round(min(samples), 2),
            "us_max": round(max(samples), 2),
            "variant": best,
        }
        if len(self.trials) > 1:
            record["trials_us"] = {name: round(us, 2) for name, us in self.trials.items()}
        if self.errors:
            record["failed_variants"] = self.errors
        return record


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:400]}"


def environment(peers: dict[str, str]) -> Record:
    """The card, the versions, and the bandwidth (read plus written) of a 1 GiB copy."""
    source = torch.randn(1 << 29, dtype=torch.bfloat16, device="cuda")
    # A kernel, as the ops are: copy_ would be captured as a memcpy node.
    copy = partial(torch.neg, source, out=torch.empty_like(source))
    us = statistics.median(time_graph([copy] * 4, 1 << 31, REPLAYS))
    return {
        "gpu": torch.cuda.get_device_name(),
        "copy_tb_per_s": round((1 << 31) / us / 1e6, 3),
        "versions": peers | {"torch": str(torch.__version__), "triton": triton.__version__},
    }


def processes(count: int) -> ProcessPoolExecutor:
    """One fresh process per task, so that a CUDA fault spoils no other task."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    return ProcessPoolExecutor(count, context, max_tasks_per_child=1)


def command_line(
    description: str | None, ops: list[str], peers: list[str], out: Path
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ops", nargs="+", choices=ops, default=ops)
    parser.add_argument("--peers", nargs="+", choices=peers, default=peers)
    parser.add_argument("--shapes", default="", help="regular expression to find in the shape")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--list", action="store_true", help="print the cases and stop")
    parser.add_argument("--compile-only", action="store_true", help="fill the caches and stop")
    parser.add_argument("--out", type=Path, default=out)
    return parser
