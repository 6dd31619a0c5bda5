"""One call of each peer's delta-rule kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from delta_inputs import (
    DEVICE,
    HERE,
    Model,
    Result,
    Tensors,
    split,
)


def flashinfer(module: str) -> Any:
    return import_module(f"flashinfer.{module}")


def vllm_fla(module: str) -> Any:
    return import_module(f"vllm.third_party.flash_linear_attention.ops.{module}")


def vllm_kimi(module: str) -> Any:
    return import_module(f"vllm.models.kimi_k3.nvidia.ops.{module}")


@cache
def vllm_cuda(library: str) -> Any:
    torch.ops.load_library(HERE / f"{library}.so")
    return getattr(torch.ops, library)


def rows(t: Tensors, *names: str) -> list[Tensor]:
    """Those token tensors as [rows, tokens, ..]."""
    return [t[name].unflatten(0, (len(t["slots"]), -1)) for name in names]


def batched(t: Tensors, *names: str) -> list[Tensor]:
    return [t[name][None] for name in names]


def flashinfer_prefill(m: Model, t: Tensors, split_sequences: bool) -> Result:
    return flashinfer("gdn_prefill").chunk_gated_delta_rule(
        *(t[name] for name in ("q", "k", "v", "alpha", "weight")),
        initial_state=t["initial"],
        output_final_state=True,
        cu_seqlens=t["cu_seqlens"],
        output=t["out"],
        output_state=t["final"],
        use_cp=split_sequences,
        max_seqlen=max(b - a for a, b in itertools.pairwise(t["cu_seqlens"].tolist())),
        backend="flashinfer",
    )


def chunked_gdn(module: str, m: Model, t: Tensors, **options: Any) -> Result:
    """fla's interface, which FlashQLA and vLLM's Triton fallback share."""
    return import_module(module).chunk_gated_delta_rule(
        *batched(t, "q", "k", "v", "g", "weight"),
        initial_state=t["initial"],
        output_final_state=True,
        cu_seqlens=t["cu_seqlens"],
        **options,
    )


def flashkda_prefill(m: Model, t: Tensors) -> Result:
    ops = vllm_cuda("_flashkda_C")
    size = ops.get_workspace_size(len(t["out"]), m.heads, len(t["initial"]))
    ops.fwd(
        *batched(t, "q", "k", "v", "gate", "beta"),
        *(m.scale, t["out"][None], torch.empty(size, dtype=torch.uint8, device=DEVICE)),
        *(t["A_log"], t["dt_bias"], m.lower_bound, t["cu_seqlens"], t["initial"], t["final"]),
    )
    return t["out"], t["final"]


def triton_kda_prefill(m: Model, t: Tensors) -> Result:
    return vllm_kimi("third_party.kda").chunk_kda_with_fused_gate(
        *(*batched(t, "q", "k", "v", "gate", "beta"), t["A_log"], t["dt_bias"].flatten()),
        initial_state=t["initial"],
        output_final_state=True,
        lower_bound=m.lower_bound,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=t["cu_seqlens"],
        # Or else it writes over v.
        out=t["out"][None],
    )


def fla_kda_prefill(m: Model, t: Tensors) -> Result:
    return import_module("fla.ops.kda").chunk_kda(
        *batched(t, "q", "k", "v", "gate", "beta"),
        A_log=t["A_log"],
        dt_bias=t["dt_bias"].flatten(),
        initial_state=t["initial"],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
        cu_seqlens=t["cu_seqlens"],
    )


def through_slots(prefill: Callable[[Model, Tensors], Result], m: Model, t: Tensors) -> Result:
    """What vLLM's layers do around any prefill kernel."""
    ops, slots = "vllm.model_executor.layers.mamba.ops", t["slots"][:, 0]
    gather = import_module(f"{ops}.gather_initial_states").gather_initial_states
    out, final = prefill(m, t | {"initial": gather(t["state"], slots, t["has_initial"]).float()})
    import_module(f"{ops}.scatter_states").scatter_states(t["state"], final, slots)
    return out, t["state"]


def vllm_decode(m: Model, t: Tensors) -> Result:
    heads, slots = (t["A_log"], t["dt_bias"]), t["slots"][:, 0]
    if m.rule == "gdn":
        return vllm_fla("fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode(
            *(t["qkv"], t["gate"], t["beta"], *heads, m.scale),
            *(t["state"], t["out"][:, None], slots, True),
        )
    return vllm_kimi("third_party.kda").fused_recurrent_kda_packed_decode(
        *(t["qkv"], *batched(t, "gate", "beta"), *heads, m.lower_bound, t["state"], slots),
        out=t["out"][None],
    )


def vllm_verify(m: Model, t: Tensors) -> Result:
    common = {
        "A_log": t["A_log"],
        "dt_bias": t["dt_bias"].flatten(),
        "initial_state": t["state"],
        "cu_seqlens": t["cu_seqlens"],
        "ssm_state_indices": t["slots"],
        "num_accepted_tokens": t["accepted"],
    }
    if m.rule == "gdn":
        return vllm_fla("fused_sigmoid_gating").fused_sigmoid_gating_delta_rule_update(
            **dict(zip("qkv", batched(t, *"qkv")), a=t["gate"], b=t["beta"], **common),
            use_qk_l2norm_in_kernel=True,
            beta_scale=m.beta_scale,
        )
    return vllm_kimi("third_party.kda").fused_recurrent_kda(
        *(x[None] for x in (*split(m, t), t["gate"], t["beta"])),
        **common,
        lower_bound=m.lower_bound,
        out=t["out"][None],
    )


def vllm_fused(m: Model, t: Tensors) -> Result:
    heads, norm = (t["A_log"], t["dt_bias"].flatten()), (t["z"], t["norm"])
    if m.rule == "gdn":
        vllm_cuda("_C").fused_gdn_decode_post_conv_mtp(
            *(t["qkv"], t["gate"], t["beta"], *heads, t["slots"], t["cu_seqlens"], t["accepted"]),
            *(t["state"], *norm, t["out"], m.scale, 1e-5, "sigmoid"),
        )
    else:
        vllm_cuda("_C").fused_kda_decode(
            *(t["raw"], t["taps"], None, t["conv"].mT, *batched(t, "gate", "beta"), *heads),
            *(t["slots"].flatten(), t["state"], t["out"][None], m.lower_bound, *norm, 1e-5),
        )
    return t["out"], t["state"]


def flashinfer_arguments(t: Tensors, gate: str = "a") -> dict[str, Any]:
    """What its steps over rows of tokens all take."""
    tokens = rows(t, "q", "k", "v", "gate", "beta", "out")
    heads = {"A_log": t["A_log"], "dt_bias": t["dt_bias"]}
    named = zip(("q", "k", "v", gate, "b", "output"), tokens)
    return dict(named, **heads, initial_state_indices=t["first_slots"])


def flashinfer_step(m: Model, t: Tensors) -> Result:
    tokens = t["slots"].shape[1]
    if m.rule == "kda":
        draft = {"num_spec_tokens": tokens - 1, "num_accepted_tokens": t["accepted"]}
        out, _ = flashinfer("kda_kernels.recurrent_kda").run_recurrent_kda(
            *(*batched(t, "q", "k", "v", "gate", "beta"), t["A_log"], t["dt_bias"].flatten()),
            initial_state=t["state"],
            use_gate_in_kernel=True,
            beta_is_logit=True,
            lower_bound=m.lower_bound,
            cu_seqlens=t["cu_seqlens"],
            ssm_state_indices=t["first_slots" if tokens == 1 else "slots"],
            output=t["out"][None],
            **(draft if tokens > 1 else {}),
        )
        return out, t["state"]
    args = flashinfer_arguments(t)
    if tokens == 1:
        step = flashinfer("gdn_decode").gated_delta_rule_decode_pretranspose
        return step(**args, state=None, initial_state=t["state"], backend="flashinfer")
    args |= {"ssm_state_indices": t["slots"], "disable_state_update": False}
    if t["state"].dtype == torch.float32:
        return flashinfer("gdn_decode").gated_delta_rule_mtp(**args, initial_state=t["state"])
    step = flashinfer("gdn_kernels.gdn_decode_bf16_state").gated_delta_rule_mtp
    return step(**args, initial_state_source=t["state"]), t["state"]


def flashinfer_frozen(m: Model, t: Tensors) -> Result:
    args = flashinfer_arguments(t) | {"disable_state_update": True}
    if t["state"].dtype == torch.float32:
        return flashinfer("gdn_decode").gated_delta_rule_mtp(**args, initial_state=t["state"])
    step = flashinfer("gdn_kernels.gdn_decode_bf16_wy_output_only").gated_delta_rule_mtp
    return step(**args | {"output": None}, initial_state_source=t["state"]), t["state"]


def vllm_replay(m: Model, t: Tensors) -> Result:
    return vllm_fla("fused_recurrent_replayssm").fused_recurrent_gated_delta_rule_replayssm(
        *(t["qkv"], t["gate"], t["beta"], t["A_log"], t["dt_bias"], m.scale, t["state"]),
        *(t["u_ring"], t["k_ring"], t["g_ring"], t["out"][:, None], t["slots"][:, 0]),
        *(t["history"], t["is_flush"], True),
    )


def flashinfer_replay(m: Model, t: Tensors) -> Result:
    args = flashinfer_arguments(t, "a" if m.rule == "gdn" else "g")
    args |= {f"{name}_cache": t[f"{name}_ring"] for name in "kug"}
    if m.rule == "gdn":
        module = flashinfer("gdn_kernels.gdn_decode_bf16_wy_ucache_flush")
        step = module.gated_delta_rule_mtp_ucache_flush
    else:
        step = flashinfer("kda_decode").kda_delta_rule_mtp_ucache_flush
        args["lower_bound"] = m.lower_bound
    out = step(
        **args,
        initial_state_source=t["state"],
        hist_len=t["history"],
        cache_base=t["ring_start"],
        restart_hist_on_flush=False,
    )
    return out, t["state"]


def recover_verify(m: Model, t: Tensors) -> Result:
    ops = vllm_kimi("recoverssm")
    out = ops.kda_recoverssm_verify(
        *(x[None] for x in (*split(m, t), t["gate"], t["beta"])),
        *(t["A_log"], t["dt_bias"], m.lower_bound, t["state"]),
        ops.KDARecoverSSMRecords(t["correction"], t["key_gate"]),
        *(t["cu_seqlens"], t["slots"][:, 0], t["correction"].shape[2], t["out"][None]),
    )
    return out, t["state"]


def commit_context(m: Model, layers: Sequence[Tensors]) -> Any:
    ops, (batch, _, tokens, _) = vllm_kimi("recoverssm"), layers[0]["correction"].shape
    described = [
        SimpleNamespace(
            kv_cache=(t["conv"], t["state"]),
            recoverssm_records=ops.KDARecoverSSMRecords(t["correction"], t["key_gate"]),
            A_log=t["A_log"],
            dt_bias=t["dt_bias"],
            local_num_heads=m.heads,
            head_dim=m.key_dim,
            gate_lower_bound=m.lower_bound,
        )
        for t in layers
    ]
    return ops.KDARecoverSSMCommitContext.create(
        described, spec_query_len=tokens, max_num_reqs=batch
    )
