"""Which peers run which delta-rule ops and shapes, and each case's tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch

from delta_inputs import (
    CONV_WIDTH,
    DECODE_BATCHES,
    DRAFT,
    DTYPES,
    MODELS,
    PREFILL_BATCHES,
    RING_ROWS,
    STEPPED,
    WINDOW,
    Model,
    Result,
    Tensors,
    dense,
    fused_extras,
    head_params,
    ints,
    offsets,
    prefill_extras,
    records,
    rings,
    state_pool,
    token_inputs,
)
from delta_ops import (
    chunked_gdn,
    fla_kda_prefill,
    flashinfer_frozen,
    flashinfer_prefill,
    flashinfer_replay,
    flashinfer_step,
    flashkda_prefill,
    recover_verify,
    through_slots,
    triton_kda_prefill,
    vllm_decode,
    vllm_fused,
    vllm_replay,
    vllm_verify,
)
from delta_plans import Plan
from timing import Record


@dataclass(frozen=True)
class Variant:
    name: str
    call: Callable[[Model, Tensors], Result]
    plan: str | None = None  # if set, `call` is run only by stage_delta.py
    slotted: bool = False

    def bound(self) -> Callable[[Model, Tensors], Result]:
        call = Plan(self.plan) if self.plan else self.call
        return partial(through_slots, call) if self.slotted else call


@dataclass(frozen=True)
class Case:
    form: str
    m: Model
    batch: str
    lengths: tuple[int, ...]
    state: str
    peer: str
    variants: tuple[Variant, ...]

    @property
    def op(self) -> str:
        return f"{self.m.rule}_{self.form}"

    @property
    def shape(self) -> str:
        return f"{self.m}/{self.batch}" + ("" if self.form == "prefill" else f"/{self.state}")

    @property
    def histories(self) -> list[int]:
        """The live tokens before each step. A first step of 4 tokens only fills the ring."""
        cycles = {"replay_decode": range(WINDOW), "replay_verify": range(0, WINDOW + 1, DRAFT)}
        return list(cycles.get(self.form, [0]))

    @property
    def min_bytes(self) -> int:
        m, batch, step = self.m, len(self.lengths), self.lengths[0]
        state = math.prod(m.state_shape) * DTYPES[self.state].itemsize
        token = 2 * (sum(m.widths) + m.widths[2] + math.prod(m.gate_shape) + m.heads)
        entry = 2 * sum(m.widths[1:]) + 4 * math.prod(m.gate_shape)
        record = 4 * sum(m.widths[1:])
        per_row = {
            "verify": (1 + step) * state,
            "replay_decode": (1 + 1 / WINDOW) * state + (7.5 + 15 / WINDOW) * entry,
            "replay_verify": (1 + step / WINDOW) * state + (10 + step) * entry,
            "recover_verify": state + step * record,
            "recover": 3 * state + 2 * step * record + 4 * (CONV_WIDTH - 1) * sum(m.widths),
        }
        return int(sum(self.lengths) * token + batch * per_row.get(self.form, 2 * state))

    def header(self) -> Record:
        return {"op": self.op, "shape": self.shape, "peer": self.peer, "min_bytes": self.min_bytes}

    def inputs(self) -> list[Tensors]:
        """One set of buffers: the tensors of each step of its cycle."""
        m, batch = self.m, len(self.lengths)
        count = batch * (DRAFT if self.form == "verify" else 1)
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0)) + 1
        slots = ints(order.view(batch, -1).tolist())
        common = head_params(m) | {
            "slots": slots,
            "first_slots": ints(order[:: count // batch].tolist()),
        }
        common |= {"cu_seqlens": offsets(self.lengths), "accepted": ints([1] * batch)}
        common["state"] = state_pool(m, count + 1, DTYPES[self.state])
        if self.form == "replay_decode":
            common |= rings(m, count + 1, WINDOW, torch.float16)
        elif self.form == "replay_verify":
            common |= rings(m, count + 1, RING_ROWS, torch.bfloat16)
        steps = []
        for history in self.histories:
            t = common | token_inputs(m, sum(self.lengths))
            if self.form == "prefill":
                t |= prefill_extras(m, t)
            elif self.form.startswith("recover") and self.peer == "vllm":
                t |= records(m, t)
            elif self.peer == "vllm_cuda":
                t |= fused_extras(m, t)
            elif self.peer == "flashinfer" or self.form == "verify":
                t |= dense(m, t)
            if self.form.startswith("replay"):
                t |= {"history": ints([history] * batch), "ring_start": ints([0] * batch)}
                t["is_flush"] = (t["history"] == WINDOW - 1).to(torch.int8)
            steps.append(t)
        return steps


def prefill_cases(m: Model, batch: str, lengths: tuple[int, ...]) -> Iterator[Case]:
    def case(peer: str, *variants: Variant) -> Case:
        return Case("prefill", m, batch, lengths, "fp32", peer, variants)

    def planned(name: str, call: Callable[[Model, Tensors], Result]) -> Variant:
        return Variant(name, call, f"prefill_{m}_{batch}_{name}")

    if m.rule == "gdn":
        one = planned("one_kernel", partial(flashinfer_prefill, split_sequences=False))
        parts = planned("split", partial(flashinfer_prefill, split_sequences=True))
        picked = parts if 2 * len(lengths) * m.heads < 132 else one
        qla = partial(chunked_gdn, "flash_qla", state_v_first=True)
        yield case("flashinfer", *dict.fromkeys((one, picked)))
        yield case("vllm", Variant(f"flashinfer_{picked.name}", picked.call, picked.plan, True))
        yield case("flashqla", planned("tilelang", qla))
        if m == MODELS[0]:
            fla = partial(chunked_gdn, "fla.ops.gated_delta_rule", state_v_first=True)
            yield case("fla", Variant("triton", fla))
            fallback = partial(chunked_gdn, "vllm.third_party.flash_linear_attention.ops.chunk")
            yield case("vllm_triton", Variant("triton", fallback))
    elif m.lower_bound is None:
        yield case("vllm_triton", Variant("triton", triton_kda_prefill, slotted=True))
        yield case("fla", Variant("triton", fla_kda_prefill))
    else:
        yield case("flashkda", Variant("cuda", flashkda_prefill))
        yield case("vllm", Variant("flashkda", flashkda_prefill, slotted=True))


def step_cases(m: Model, batch: int, state: str) -> Iterator[Case]:
    gdn = m.rule == "gdn"
    ring = state == "bf16" and (gdn or m.lower_bound is not None)
    table = (
        ("decode", "vllm", vllm_decode, True),
        ("decode", "vllm_cuda", vllm_fused, gdn or (m.heads == 12 and state == "fp32")),
        ("decode", "flashinfer", flashinfer_step, True),
        ("verify", "vllm", vllm_verify, True),
        ("verify", "vllm_cuda", vllm_fused, gdn),
        ("verify", "flashinfer", flashinfer_step, True),
        ("replay_decode", "vllm", vllm_replay, gdn),
        ("replay_verify", "flashinfer", flashinfer_replay, ring),
        ("recover_verify", "vllm", recover_verify, not gdn),
        ("recover_verify", "flashinfer", flashinfer_frozen, gdn),
        ("recover", "vllm", recover_verify, not gdn),
    )
    kinds = {"vllm": "triton", "vllm_cuda": "cuda", "flashinfer": "cute"}
    for form, peer, call, supported in table:
        if supported:
            plan = f"{form}_{m}_b{batch}_{state}" if peer == "flashinfer" else None
            lengths = (1 if form.endswith("decode") else DRAFT,) * batch
            yield Case(
                form, m, f"b{batch}", lengths, state, peer, (Variant(kinds[peer], call, plan),)
            )


def all_cases() -> list[Case]:
    cases: list[Case] = []
    for m, (batch, lengths) in itertools.product(MODELS, PREFILL_BATCHES.items()):
        if m.rule == "gdn" or m.lower_bound or batch == "1x2048":
            cases += prefill_cases(m, batch, lengths)
    for m, state, size in itertools.product(STEPPED, DTYPES, DECODE_BATCHES):
        cases += step_cases(m, size, state)
    return cases
