"""What our recurrent layers share: their pages, and the choice of what to take from vLLM."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from . import options, pages, probes, report
from .tables import DecodeRows, Page, PrefillRows


class _Bound(tuple[Tensor, ...]):
    """A layer's `kv_cache`. Our views of it go when it does, as at vLLM's teardown."""

    page: Page


class Replacement(MambaBase):
    """Goes before a stock class. A batch stays with that if ours would run any row of it slowly."""

    recurrence: pages.Recurrence
    ring_page: pages.RingPage | None = None
    takes_prefill = takes_decode = has_linear_ring = False

    @property
    @abstractmethod
    def groups(self) -> int:
        """This rank's groups, or key heads."""

    @abstractmethod
    def run_samples(self, page: Page, decode: DecodeRows, prefill: PrefillRows) -> None:
        """Makes the native call, on tensors like the engine's."""

    def why_not(self) -> str | None:
        """Why no kernel of ours can stand in for this layer's."""
        return (
            None if self.activation in ("silu", "swish") else f"its activation is {self.activation}"
        )

    def why_no_ring(self, config: VllmConfig) -> str | None:
        return pages.why_no_ring(config)

    def choose_norm(self) -> dict[str, str | None]:
        """Gives the name of any further part, and why that is declined."""
        return {}

    def settle(self, config: VllmConfig) -> None:
        """Ends a subclass's constructor."""
        self.row_tokens, self.is_invariant = 1 + self.num_spec, envs.VLLM_BATCH_INVARIANT
        layers = config.compilation_config.static_forward_context.values()
        self._is_first = self is next(own for own in layers if isinstance(own, Replacement))
        # A buffer, so that it outlives a sleeping engine's discarded weights.
        rows = torch.arange(config.scheduler_config.max_num_seqs + 1, dtype=torch.int32)
        self.register_buffer("_row_numbers", rows, persistent=False)
        if self.model_config and self.cache_config and report.can_note(config):
            report.note(config, *self._choose(config))
        if self.ring_page:
            pages.size_hybrid_pages(config)

    def _choose(self, config: VllmConfig) -> list[str]:
        """Settles on the most that tuned kernels can take, and describes that."""
        state = options.state_format(config)
        no_ring = 'the state option is "stock"' if state == "stock" else self.why_no_ring(config)
        if no_ring is None:
            self.ring_page = self._make_ring_page(state)
            no_ring = probes.why_no_prefill(self) or probes.why_no_decode(self)
        if no_ring and state == "int8":
            raise ValueError(f"ferromamba cannot keep INT8 states, which need a ring: {no_ring}")
        if no_ring:
            self.ring_page = None
        reasons = {"prefill": probes.why_no_prefill(self), "decode": probes.why_no_decode(self)}
        self.takes_prefill, self.takes_decode = (not why for why in reasons.values())
        parts = {
            f"the {self.recurrence} {n}": why for n, why in (reasons | self.choose_norm()).items()
        }
        ring = "a ring behind each INT8 state" if state == "int8" else "a ring behind each state"
        return [
            *(
                f"declined {part} ({why})" if why else f"replaced {part}"
                for part, why in parts.items()
            ),
            f"added no ring ({no_ring})" if no_ring else f"added {ring}",
        ]

    def _make_ring_page(self, state: str) -> pages.RingPage:
        (dtype, state_dtype), shapes = super().get_state_dtype(), super().get_state_shape()
        # A column longer than vLLM's: a ring's conv state has room for its step.
        rows, columns = shapes[0]
        return pages.RingPage(
            recurrence=self.recurrence,
            state_shape=shapes[1],
            groups=self.groups,
            conv_shape=(rows, columns + 1) if is_conv_state_dim_first() else (rows + 1, columns),
            dtype=dtype,
            state_dtype=torch.int8 if state == "int8" else state_dtype,
        )

    def get_state_shape(self) -> Any:
        return self.ring_page.shapes() if self.ring_page else super().get_state_shape()

    def get_state_dtype(self) -> Any:
        return self.ring_page.dtypes() if self.ring_page else super().get_state_dtype()

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> Any:
        # vLLM's names the heads of a state, for transfers, and our page has none to name.
        if self.ring_page:
            return MambaBase.get_kv_cache_spec(self, vllm_config)
        return super().get_kv_cache_spec(vllm_config)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.kv_cache: _Bound = _Bound(self.kv_cache)
        self.kv_cache.page = self.make_page(*self.kv_cache)

    def make_page(self, conv: Tensor, state: Tensor, *rest: Tensor) -> Page:
        conv = conv.mT if is_conv_state_dim_first() else conv
        return self.ring_page.cut(conv, state) if self.ring_page else Page(conv, state)

    def current_step(self) -> Any:
        """vLLM's tables. It has none in the run by which it measures a step's memory."""
        report.say()
        return (get_forward_context().attn_metadata or {}).get(self.prefix)

    def takes(self, prefills: int, decodes: int) -> bool:
        return (self.takes_prefill or not prefills) and (self.takes_decode or not decodes)

    def with_checkpoints(self, rows: PrefillRows, checkpoints: Any, first: int = 0) -> PrefillRows:
        """Completes a step's prefill rows, whose checkpoints start at `first`."""
        # Only here, since a step with a prefill is never captured. It costs a copy from the device.
        if self._is_first:
            report.say_faults()
        if checkpoints is None:
            return rows
        offsets, slots = checkpoints.checkpoint_offsets, checkpoints.state_indices
        bounds = self._row_numbers[first : len(offsets) + 1]
        return rows._replace(snapshot_bounds=bounds, snapshot_offsets=offsets, snapshot_slots=slots)
