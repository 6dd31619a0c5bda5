"""vLLM's layers of the gated delta rule, with one native call between their projections."""

from abc import abstractmethod
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.platforms import current_platform

from .. import _native
from . import probes
from .layer import Replacement
from .tables import DecodeRows, DeltaWeights, Page, PrefillRows

# q, k and v before the conv; the gate; beta; and z, if the norm is ours.
Projected = tuple[Tensor, Tensor, Tensor, Tensor | None]


class _Delta(Replacement):
    has_norm: bool

    @abstractmethod
    def weights(self) -> DeltaWeights: ...

    def why_not(self) -> str | None:
        return (
            "--use-replayssm has its own" if self.cache_config.use_replayssm else super().why_not()
        )

    def run_samples(self, page: Page, decode: DecodeRows, prefill: PrefillRows) -> None:
        weights, tokens = self.weights(), decode.tokens + prefill.tokens
        heads, value_dim = page.state.shape[1:3]
        shapes = weights.conv_weight.shape[:1], weights.dt_bias.shape, [heads], [heads * value_dim]
        qkv, gate, beta, z, out = (
            probes.sample(tokens, *shape, dtype=self.model_config.dtype)
            for shape in (*shapes, shapes[-1])
        )
        gated = z if self.has_norm else None
        _native.delta_core(
            qkv, gate, beta, gated, out, probes.on_device(weights), page, decode, prefill
        )

    def ran(self, projected: Projected, out: Tensor) -> bool:
        """Runs the engine's step, unless that is for vLLM's kernels."""
        step = self.current_step()
        if step is None:
            if self.takes_prefill or self.takes_decode:
                _native.warm_up(out)
                out.new_empty(len(out), projected[0].shape[1] + out.shape[1])
            return self.takes_prefill and self.takes_decode
        if not self.takes(step.num_prefills, step.num_decodes + step.num_spec_decodes):
            return False
        common = self.weights(), self.kv_cache.page
        if not step.num_spec_decodes:
            _native.delta_core(*projected, out, *common, *self._plain_rows(step))
        elif not step.num_prefills and not step.num_decodes:
            _native.delta_core(
                *projected, out, *common, *self._drafts(step, step.num_actual_tokens)
            )
        else:
            # The two kinds of row come in any order.
            drafts = step.spec_token_indx, self._drafts(step, len(step.spec_token_indx))
            for tokens, rows in (drafts, (step.non_spec_token_indx, self._plain_rows(step))):
                own = (part if part is None else part.index_select(0, tokens) for part in projected)
                result = out.new_empty(len(tokens), out.shape[1])
                _native.delta_core(*own, result, *common, *rows)
                out.index_copy_(0, tokens, result)
        return True

    def _drafts(self, step: Any, tokens: int) -> tuple[DecodeRows, PrefillRows]:
        slots, count = step.spec_state_indices_tensor, step.num_spec_decodes
        tables = slots, step.spec_query_start_loc[: count + 1], step.num_accepted_tokens[:count]
        return DecodeRows(tokens, slots.shape[1], *tables), PrefillRows()

    def _plain_rows(self, step: Any) -> tuple[DecodeRows, PrefillRows]:
        slots, count = step.non_spec_state_indices_tensor, step.num_decodes
        decode = DecodeRows(step.num_decode_tokens, 1, slots) if count else DecodeRows()
        if not step.num_prefills:
            return decode, PrefillRows()
        # Kimi K3's tables leave these out, so the step's first layer makes them for the others.
        if step.prefill_query_start_loc is None:
            step.prefill_query_start_loc = step.non_spec_query_start_loc[count:] - decode.tokens
            step.prefill_state_indices = slots[count:]
            step.prefill_has_initial_state = step.has_initial_state[count:]
        rows = PrefillRows(
            *(step.num_prefill_tokens, step.prefill_state_indices),
            *(step.prefill_query_start_loc, step.prefill_has_initial_state),
        )
        return decode, self.with_checkpoints(rows, step.checkpoint, count)


class FerromambaGdn(_Delta, QwenGatedDeltaNetAttention):
    recurrence = "GDN"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Otherwise the norm is outside the core, where vLLM fuses it with what follows.
        self.has_norm = self.enable_fused_gdn_spec_decode
        self.settle(get_current_vllm_config())

    @property
    def groups(self) -> int:
        return int(self.num_k_heads // self.tp_size)

    def weights(self) -> DeltaWeights:
        return DeltaWeights(
            *(self.conv1d.weight.squeeze(1), self.A_log, self.dt_bias, None, self.beta_scale),
            *(self.norm.weight, self.norm.activation == "sigmoid", self.norm.eps),
            *(self.groups, self.is_invariant),
        )

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self.ran((mixed_qkv, a, b, None), core_attn_out.flatten(1)):
            super()._forward_core(mixed_qkv, b, a, core_attn_out)

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        (b, a), out = self.split_ba(ba), core_attn_out.flatten(1)
        qkv, z = mixed_qkvz.tensor_split([-out.shape[1]], 1)
        if not self.ran((qkv, a, b, z), out):
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)


class _Kda(_Delta):
    recurrence = "KDA"
    has_norm = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.settle(get_current_vllm_config())

    @property
    def groups(self) -> int:
        return int(self.local_num_heads)

    def weights(self) -> DeltaWeights:
        return DeltaWeights(
            *(self.conv1d.weight.squeeze(1), self.A_log, self.dt_bias.view(self.groups, -1)),
            lower_bound=self.gate_lower_bound,
            beta_scale=1.0,
            norm_weight=self.o_norm.weight,
            has_sigmoid=True,
            epsilon=self.o_norm.eps,
            groups=self.groups,
            batch_invariant=self.is_invariant,
        )

    @eager_break_during_capture  # type: ignore[misc]
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        if not self.ran((mixed_qkv, g1[0], beta[0], g2.flatten(1)), core_attn_out[0].flatten(1)):
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)


class FerromambaKda(_Kda, KimiGatedDeltaNetAttention):
    pass


def register() -> None:
    # There Kimi K3's layer is another class of the same name.
    if current_platform.is_rocm():
        return
    PluggableLayer.register_oot(FerromambaGdn, name="QwenGatedDeltaNetAttention")
    PluggableLayer.register_oot(FerromambaKda, name="KimiGatedDeltaNetAttention")
    try:
        from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention
    except ImportError:
        # This imports the whole model, which the engine then cannot serve either.
        return

    class FerromambaK3(_Kda, KimiK3DeltaAttention):
        def why_no_ring(self, config: VllmConfig) -> str | None:
            return "Kimi K3 has decode kernels that read vLLM's pages"

    PluggableLayer.register_oot(FerromambaK3, name="KimiK3DeltaAttention")
