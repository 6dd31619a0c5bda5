"""The groups of arguments of the one native call that a layer makes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .. import _native


class Mamba2Weights(NamedTuple):
    conv_weight: Tensor
    conv_bias: Tensor | None
    a: Tensor
    d: Tensor
    dt_bias: Tensor
    norm_weight: Tensor | None
    epsilon: float
    groups: int
    batch_invariant: bool


class DeltaWeights(NamedTuple):
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None
    beta_scale: float
    norm_weight: Tensor
    has_sigmoid: bool
    epsilon: float
    groups: int
    batch_invariant: bool


class Page(NamedTuple):
    """Each part, for all slots. A ring's cursors are in the header, or by slot, or by row."""

    conv_state: Tensor
    state: Tensor
    scales: Tensor | None = None
    header: Tensor | None = None
    ring_x: Tensor | None = None
    ring_b: Tensor | None = None
    ring_steps: Tensor | None = None
    ring_starts: Tensor | None = None
    ring_lives: Tensor | None = None
    rounding_key: Tensor | None = None


class DecodeRows(NamedTuple):
    tokens: int = 0
    row_tokens: int = 1
    slots: Tensor | None = None
    bounds: Tensor | None = None
    accepted: Tensor | None = None
    positions: Tensor | None = None
    flushes: Tensor | None = None


class PrefillRows(NamedTuple):
    tokens: int = 0
    slots: Tensor | None = None
    bounds: Tensor | None = None
    has_initial_states: Tensor | None = None
    snapshot_bounds: Tensor | None = None
    snapshot_offsets: Tensor | None = None
    snapshot_slots: Tensor | None = None


def why_not(action: Callable[[], object]) -> str | None:
    """Why some ops would fail here, or run on a slow kernel. It launches nothing."""
    try:
        return _native.declined(action)
    except (ValueError, RuntimeError) as error:
        return str(error)
