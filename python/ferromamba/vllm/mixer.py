"""vLLM's Mamba2 mixer, with one native call between its projections."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode

from .. import _native
from . import options, pages, probes, report
from .tables import DecodeRows, Page, PrefillRows, Weights


class _AlreadyApplied(nn.Module):
    """Stands in for the norm, and keeps its weight under the name that checkpoints use."""

    def __init__(self, weight: nn.Parameter | None) -> None:
        super().__init__()
        self.register_parameter("weight", weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return x


class _Bound(tuple[Tensor, ...]):
    """A layer's `kv_cache`. Our views of it go when it does, as at vLLM's teardown."""

    page: Page


class FerromambaMixer2(MambaMixer2):
    """A batch goes to vLLM's own kernels if it has a kind of row that ours would run slowly."""

    norm: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = get_current_vllm_config()
        self.ring_page: pages.RingPage | None = None
        self.is_gated = self._takes_prefill = self._takes_decode = False
        self.row_tokens = 1 + self.num_spec
        self.has_linear_ring = self.use_replayssm and not self.use_replayssm_trackers
        self.has_gate_columns = len(getattr(self, "in_proj_groups", [()])) == 1
        layers = config.compilation_config.static_forward_context.values()
        self._is_first = self is next(own for own in layers if isinstance(own, FerromambaMixer2))
        self._epsilon, self._is_invariant = self.norm.variance_epsilon, envs.VLLM_BATCH_INVARIANT
        # Buffers, so that they outlive a sleeping engine's discarded weights.
        rows = torch.arange(config.scheduler_config.max_num_seqs + 1, dtype=torch.int32)
        self.register_buffer("_row_numbers", rows, persistent=False)
        is_stochastic = self.mamba_config.enable_stochastic_rounding
        key = torch.tensor([zlib.crc32(self.prefix.encode()) << 30]) if is_stochastic else None
        self.register_buffer("_rounding_key", key, persistent=False)

        if self.model_config and self.cache_config and report.can_note(config):
            report.note(config, *self._choose(config))
        if self.ring_page:
            pages.size_hybrid_pages(config)
        if self.is_gated:
            self.norm = _AlreadyApplied(self.norm.weight)

    def _choose(self, config: VllmConfig) -> list[str]:
        """Settles on the most that tuned kernels can take, and describes that."""
        state = options.state_format(config)
        no_ring = 'the state option is "stock"' if state == "stock" else pages.why_no_ring(config)
        if no_ring is None:
            self.ring_page = self._make_ring_page(state)
            no_ring = probes.why_no_prefill(self) or probes.why_no_decode(self)
        if no_ring and state == "int8":
            raise ValueError(f"ferromamba cannot keep INT8 states, which need a ring: {no_ring}")
        if no_ring:
            self.ring_page = None
        no_prefill, no_decode = probes.why_no_prefill(self), probes.why_no_decode(self)
        self._takes_prefill, self._takes_decode = not no_prefill, not no_decode

        if not self.has_gate_columns:
            no_norm: str | None = "its gate has a projection of its own"
        elif self.use_rms_norm and self.norm.n_groups % self.tp_size:
            no_norm = "its mean is over every rank"
        elif no_prefill or no_decode:
            no_norm = "it goes with both prefill and decode"
        else:
            self.is_gated = True
            no_norm = probes.why_no_prefill(self) or probes.why_no_decode(self)
        self.is_gated = not no_norm

        ring = "a ring behind each INT8 state" if state == "int8" else "a ring behind each state"
        reasons = {"prefill": no_prefill, "decode": no_decode, "gated norm": no_norm}
        return [
            *(
                f"declined the Mamba2 {part} ({why})" if why else f"replaced the Mamba2 {part}"
                for part, why in reasons.items()
            ),
            f"added no ring ({no_ring})" if no_ring else f"added {ring}",
        ]

    def _make_ring_page(self, state: str) -> pages.RingPage:
        dtype, state_dtype = super().get_state_dtype()[:2]
        # A column longer than vLLM's: a ring's conv state has room for its step.
        conv_shape = (self.conv_kernel_size, self.tped_conv_size)
        return pages.RingPage(
            state_shape=super().get_state_shape()[1],
            groups=self.n_groups // self.tp_size,
            conv_shape=conv_shape[::-1] if is_conv_state_dim_first() else conv_shape,
            dtype=dtype,
            state_dtype=torch.int8 if state == "int8" else state_dtype,
        )

    def get_state_shape(self) -> Any:
        return self.ring_page.shapes() if self.ring_page else super().get_state_shape()

    def get_state_dtype(self) -> Any:
        return self.ring_page.dtypes() if self.ring_page else super().get_state_dtype()

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> Any:
        # vLLM's names the heads of a state, for transfers, and our page has none to name.
        owner = MambaBase if self.ring_page else MambaMixer2
        return owner.get_kv_cache_spec(self, vllm_config)

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        conv, state, *rest = self.kv_cache
        conv = conv.mT if is_conv_state_dim_first() else conv
        page = self.ring_page.cut(conv, state) if self.ring_page else Page(conv, state)
        if getattr(self, "ssm_state_quantized", False):
            page = page._replace(scales=rest.pop(0))
        if self.use_replayssm:
            # Their order is not the same in every version.
            steps, b = sorted(rest[1:3], key=Tensor.dim)
            page = page._replace(ring_x=rest[0], ring_b=b, ring_steps=steps)
        self.kv_cache: _Bound = _Bound(self.kv_cache)
        self.kv_cache.page = page._replace(rounding_key=self._rounding_key)

    def weights(self) -> Weights:
        return Weights(
            *(self.conv_weights, self.conv1d.bias, self.A, self.D, self.dt_bias),
            *(self.norm.weight, self._epsilon, self.n_groups // self.tp_size),
            self._is_invariant,
        )

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        report.say()
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:
            return self._warm_up(projected_states, output)
        has_others = (step.num_prefills and not self._takes_prefill) or (
            step.num_decodes and not self._takes_decode
        )
        if has_others:
            super().conv_ssm_forward(projected_states, output)
            return None
        page = self.kv_cache.page
        if self.use_replayssm_trackers:
            starts, lives = self._replayssm_ring_start, self._replayssm_prev_num_accepted
            page = page._replace(ring_starts=starts, ring_lives=lives)
        _native.mamba2_core(
            *(projected_states, output, self.is_gated, *self.weights(), *page),
            *(*self._decode_rows(step), *self._prefill_rows(step)),
        )

    def _warm_up(self, projected: Tensor, output: Tensor) -> None:
        """The engine's run with no cache, by which it measures the memory that a step needs."""
        if self._takes_prefill or self._takes_decode:
            _native.warm_up(projected)
            projected.new_empty(len(projected), self.tped_conv_size + output.shape[1])
        if not (self._takes_prefill and self._takes_decode):
            super().conv_ssm_forward(projected, output)
        output.zero_()

    def _decode_rows(self, step: Any) -> DecodeRows:
        if not step.num_decodes:
            return DecodeRows(row_tokens=self.row_tokens)
        slots = step.state_indices_tensor_d
        if self.has_linear_ring and self._plans_replayssm_decode:
            plan_replayssm_decode(
                *(self._replayssm_ring_start, slots, step.write_pos_d, step.is_flush_d),
                buffer_len=self.replayssm_buffer_len,
                seq_lens=step.replayssm_seq_lens_d,
                align_block_size=step.replayssm_align_block_size,
            )
        row_tokens = self.row_tokens if self.use_replayssm else slots.shape[1]
        return DecodeRows(
            *(step.num_decode_tokens, row_tokens, slots, step.query_start_loc_d),
            *(step.num_accepted_tokens, step.write_pos_d, step.is_flush_d),
        )

    def _prefill_rows(self, step: Any) -> PrefillRows:
        if not step.num_prefills:
            return PrefillRows()
        # Only here, since a step with a prefill is never captured. It costs a copy from the device.
        if self._is_first:
            report.say_faults()
        slots, checkpoints = step.state_indices_tensor_p, step.checkpoint_meta
        if self.has_linear_ring and self._plans_replayssm_decode:
            self._replayssm_ring_start.index_fill_(0, slots.long(), 0)
        rows = step.num_prefill_tokens, slots, step.query_start_loc_p, step.has_initial_states_p
        if checkpoints is None:
            return PrefillRows(*rows)
        bounds = self._row_numbers[: step.num_prefills + 1]
        return PrefillRows(*rows, bounds, checkpoints.checkpoint_offsets, checkpoints.state_indices)


def register() -> None:
    PluggableLayer.register_oot(FerromambaMixer2, name="MambaMixer2")
