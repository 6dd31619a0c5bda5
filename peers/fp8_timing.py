"""Times a peer by the method that fp8_peers.py describes."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from fp8_ops import Call

MIN_LAUNCHES = 64
PHASE_US = 250_000
MIN_TIMED_REPLAYS = 11
TRIAL_REPLAYS = 3


class Rotation:
    """A graph that makes each call in turn. Its times are microseconds a call."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self.launches = math.ceil(MIN_LAUNCHES / len(calls)) * len(calls)
        self.outputs: list[Any] = [None] * len(calls)  # Held so that outputs rotate as well.
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for i in range(self.launches):
                self.outputs[i % len(calls)] = None
                self.outputs[i % len(calls)] = calls[i % len(calls)]()
        self.trial_us = statistics.median(self.replay(untimed=1, timed=TRIAL_REPLAYS))

    def replay(self, untimed: int, timed: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(timed + 1)]
        for _ in range(untimed):
            self.graph.replay()
        events[0].record()
        for event in events[1:]:
            self.graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [1e3 * a.elapsed_time(b) / self.launches for a, b in itertools.pairwise(events)]

    def sustained(self) -> list[float]:
        replays = math.ceil(PHASE_US / (self.trial_us * self.launches))
        return self.replay(untimed=replays, timed=max(replays, MIN_TIMED_REPLAYS))
