"""vLLM's Mamba2 mixer, with one native call between its projections."""

import zlib
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.ops.ssu_dispatch import plan_replayssm_decode

from .. import _native
from . import probes
from .layer import Replacement
from .tables import DecodeRows, Mamba2Weights, Page, PrefillRows


class _AlreadyApplied(nn.Module):
    """Stands in for the norm, and keeps its weight under the name that checkpoints use."""

    def __init__(self, weight: nn.Parameter | None) -> None:
        super().__init__()
        self.register_parameter("weight", weight)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return x


class FerromambaMixer2(Replacement, MambaMixer2):
    recurrence = "Mamba2"
    norm: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.is_gated, self._epsilon = False, self.norm.variance_epsilon
        self.has_linear_ring = self.use_replayssm and not self.use_replayssm_trackers
        self.has_gate_columns = len(getattr(self, "in_proj_groups", [()])) == 1
        is_stochastic = self.mamba_config.enable_stochastic_rounding
        key = torch.tensor([zlib.crc32(self.prefix.encode()) << 30]) if is_stochastic else None
        self.register_buffer("_rounding_key", key, persistent=False)
        self.settle(get_current_vllm_config())
        if self.is_gated:
            self.norm = _AlreadyApplied(self.norm.weight)

    @property
    def groups(self) -> int:
        return int(self.n_groups // self.tp_size)

    def choose_norm(self) -> dict[str, str | None]:
        if not self.has_gate_columns:
            why: str | None = "its gate has a projection of its own"
        elif self.use_rms_norm and self.norm.n_groups % self.tp_size:
            why = "its mean is over every rank"
        elif not (self.takes_prefill and self.takes_decode):
            why = "it goes with both prefill and decode"
        else:
            self.is_gated = True
            why = probes.why_no_prefill(self) or probes.why_no_decode(self)
        self.is_gated = not why
        return {"gated norm": why}

    def run_samples(self, page: Page, decode: DecodeRows, prefill: PrefillRows) -> None:
        if self.use_replayssm_trackers:
            page = page._replace(ring_starts=probes.sample(2), ring_lives=probes.sample(2))
        tokens, inner = decode.tokens + prefill.tokens, self.tped_intermediate_size
        width = self.has_gate_columns * inner + self.tped_conv_size + self.tped_dt_size
        dtype, weights = self.model_config.dtype, probes.on_device(self.weights())
        projected, out = (probes.sample(tokens, n, dtype=dtype) for n in (width, inner))
        _native.mamba2_core(projected, out, self.is_gated, weights, page, decode, prefill)

    def make_page(self, conv: Tensor, state: Tensor, *rest: Tensor) -> Page:
        page = super().make_page(conv, state)
        if getattr(self, "ssm_state_quantized", False):
            page, rest = page._replace(scales=rest[0]), rest[1:]
        if self.use_replayssm:
            # Their order is not the same in every version.
            steps, b = sorted(rest[1:3], key=Tensor.dim)
            page = page._replace(ring_x=rest[0], ring_b=b, ring_steps=steps)
        return page._replace(rounding_key=self._rounding_key)

    def weights(self) -> Mamba2Weights:
        return Mamba2Weights(
            *(self.conv_weights, self.conv1d.bias, self.A, self.D, self.dt_bias),
            *(self.norm.weight, self._epsilon, self.groups, self.is_invariant),
        )

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        step = self.current_step()
        if step is None:
            return self._warm_up(projected_states, output)
        if not self.takes(step.num_prefills, step.num_decodes):
            super().conv_ssm_forward(projected_states, output)
            return None
        page = self.kv_cache.page
        if self.use_replayssm_trackers:
            starts, lives = self._replayssm_ring_start, self._replayssm_prev_num_accepted
            page = page._replace(ring_starts=starts, ring_lives=lives)
        _native.mamba2_core(
            *(projected_states, output, self.is_gated, self.weights(), page),
            *(self._decode_rows(step), self._prefill_rows(step)),
        )

    def _warm_up(self, projected: Tensor, output: Tensor) -> None:
        if self.takes_prefill or self.takes_decode:
            _native.warm_up(projected)
            projected.new_empty(len(projected), self.tped_conv_size + output.shape[1])
        if not (self.takes_prefill and self.takes_decode):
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
        slots = step.state_indices_tensor_p
        if self.has_linear_ring and self._plans_replayssm_decode:
            self._replayssm_ring_start.index_fill_(0, slots.long(), 0)
        rows = step.num_prefill_tokens, slots, step.query_start_loc_p, step.has_initial_states_p
        return self.with_checkpoints(PrefillRows(*rows), step.checkpoint_meta)


def register() -> None:
    PluggableLayer.register_oot(FerromambaMixer2, name="MambaMixer2")
