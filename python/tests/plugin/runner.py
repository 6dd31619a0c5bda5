"""What vLLM's runner does around one mixer: pages, tables, acceptance and the rings' cursors."""

import functools
import inspect
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
from models import HIDDEN, StockMixer, make_config, make_mixer
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.v1.attention.backend import CommonAttentionMetadata

import ferromamba
from ferromamba._reference import error

# Of a token's largest output. Each of five stages rounds to bf16, by up to 2**-8.
TOLERANCE = 5 * 2**-8
SLOTS, TOKENS, TEXTS = 16, 80, 2
INPUTS = torch.randn(TEXTS, TOKENS, HIDDEN, generator=torch.Generator().manual_seed(9)).bfloat16()


@dataclass
class Request:
    text: int
    slots: list[int]
    seen: int = 0
    accepted: int = 1


@dataclass
class Row:
    request: Request
    tokens: int = 1
    # Drafts after those tokens, which are wrong.
    rejected: int = 0
    is_prompt: bool = False
    # Whether the engine leaves it out of speculation.
    is_plain: bool = False
    # An offset into the row, and a slot.
    checkpoint: tuple[int, int] = (0, 0)


class Runner:
    def __init__(self, config, layer):
        self.config, self.layer = config, layer
        self.drafts = config.num_speculative_tokens
        self.outputs = []
        self.is_delta = isinstance(layer, GatedDeltaNetAttention)
        self.extra = [None] * ("positions" in inspect.signature(layer.forward).parameters)
        with set_current_vllm_config(config):
            spec = layer.get_kv_cache_config(config).spec
            builder = layer.get_attn_backend().get_builder_cls()
            self.builder = builder(spec, [layer.prefix], config, torch.device("cpu"))
            # Pages are padded and not cleared, as in the engine.
            page_bytes = spec.page_size_bytes + 64 - spec.page_size_bytes % 16
            self.pages = torch.full((SLOTS, 1, 1, page_bytes), 63, dtype=torch.int8)
            layer.bind_kv_cache(self.pages)
        if not hasattr(type(layer), "_replayssm_ring_start"):
            # vLLM 0.35 keeps the cursors outside the pages.
            cursors = torch.full((2, SLOTS), 63, dtype=torch.int32)
            layer._replayssm_ring_start, layer._replayssm_prev_num_accepted = cursors
        self._free = iter(range(1, SLOTS))

    def admit(self, text, seen=0):
        count = 1 if self.layer.use_replayssm else 1 + self.drafts
        return Request(text, [next(self._free) for _ in range(count)], seen)

    def copy(self, request):
        """A new request with the same prefix. The engine copies only a page's first two parts."""
        new = self.admit(request.text, request.seen)
        for part in self.layer.kv_cache[:2]:
            part[new.slots[0]] = part[request.slots[0]]
        return new

    @torch.no_grad()
    def step(self, *rows, padding=0):
        """Decode rows come first. Padding is tokens beyond the rows, as up to a graph's size."""
        inputs = []
        for row in rows:
            kept = INPUTS[row.request.text, row.request.seen :][: row.tokens]
            inputs.append(torch.cat([kept, torch.randn(row.rejected, HIDDEN)]))
        lengths = [len(tokens) for tokens in inputs]
        hidden = torch.cat([*inputs, torch.randn(padding, HIDDEN)])
        with set_forward_context({self.layer.prefix: self._describe(rows, lengths)}, self.config):
            out = self.layer(hidden.to(self.config.model_config.dtype), *self.extra)
        for row, found in zip(rows, out[: sum(lengths)].split(lengths), strict=True):
            self.outputs.append((row.request.text, row.request.seen, found[: row.tokens]))
            self._accept(row)

    def _describe(self, rows, lengths):
        bounds = torch.tensor([0, *lengths]).cumsum(0).int()
        totals = (torch.tensor([row.request.seen for row in rows]) + bounds.diff()).int()
        common = CommonAttentionMetadata(
            query_start_loc=bounds,
            query_start_loc_cpu=bounds,
            seq_lens=totals,
            seq_lens_cpu_upper_bound=totals,
            is_prefilling=torch.tensor([row.is_prompt for row in rows]),
            num_reqs=len(rows),
            num_actual_tokens=sum(lengths),
            max_query_len=max(lengths),
            max_seq_len=int(totals.max()),
            block_table_tensor=torch.tensor([row.request.slots for row in rows]).int(),
            slot_mapping=torch.empty(0, dtype=torch.int64),
        )
        drafts = {}
        if self.drafts:
            drafts["num_accepted_tokens"] = torch.tensor([r.request.accepted for r in rows]).int()
        if self.drafts and self.is_delta:
            is_plain = torch.tensor([row.is_prompt or row.is_plain for row in rows])
            drafts["num_decode_draft_tokens_cpu"] = torch.where(is_plain, -1, bounds.diff() - 1)

        def checkpoints(_, prefills):
            offsets, slots = torch.tensor([rows[i].checkpoint for i in prefills]).int().T
            found = offsets.contiguous(), slots.contiguous(), offsets.tolist()
            return MambaPrefillCheckpointMetadata(*found) if offsets.any() else None

        with mock.patch.object(self.builder.checkpoint_builder, "build", checkpoints):
            return self.builder.build(0, common, **drafts)

    def _accept(self, row):
        request, layer = row.request, self.layer
        request.seen += row.tokens
        request.accepted = 1 if row.is_prompt else row.tokens
        if not getattr(layer, "use_replayssm_trackers", False):
            return
        starts, lives = layer._replayssm_ring_start, layer._replayssm_prev_num_accepted
        slot, window = request.slots[0], layer.replayssm_buffer_len
        if row.is_prompt:
            starts[slot] = lives[slot] = 0
            return
        if lives[slot] + row.tokens + row.rejected > window:
            starts[slot] = (starts[slot] + lives[slot]) % (window + 1 + self.drafts)
            lives[slot] = 0
        lives[slot] += row.tokens

    def error(self, expected):
        """The worst token's, against outputs for each whole text."""
        return max(
            error(found, expected[text][at : at + len(found)]) for text, at, found in self.outputs
        )


def kernels_of(action):
    before = Counter(ferromamba.kernel_counts())
    action()
    return set(Counter(ferromamba.kernel_counts()) - before)


@functools.cache
def whole_texts(**shape):
    """The stock layer's outputs in f32, with each text as one prompt."""
    config = make_config(dtype="float32")
    runner = Runner(config, make_mixer(config, StockMixer, **shape))
    runner.step(*(Row(runner.admit(text), TOKENS, is_prompt=True) for text in range(TEXTS)))
    return [found for *_, found in runner.outputs]


def serve(runner, steps=18):
    """Chunked prompts, a checkpoint, mixed batches, a preemption, and more steps than a ring holds."""
    first, second, resumed = runner.admit(0), runner.admit(1), runner.admit(1, seen=8)

    def decode(request, turn):
        length = 1 + (turn + 1) % 2 * runner.drafts
        kept = 1 + turn // 2 % length
        return Row(request, kept, length - kept)

    runner.step(Row(first, 5, is_prompt=True), Row(second, 1, is_prompt=True), padding=2)
    checkpoint = 7, resumed.slots[0]
    runner.step(decode(first, 0), Row(second, 35, is_prompt=True, checkpoint=checkpoint), padding=3)
    runner.step(decode(second, 2), decode(first, 1), Row(resumed, 6, is_prompt=True))
    for turn in range(steps):
        runner.step(decode(first, turn), decode(resumed, turn + 1))
    # A preempted request starts again in a used slot.
    second.slots, second.seen = first.slots, 0
    runner.step(decode(resumed, 0), Row(second, 4, is_prompt=True))
    runner.step(decode(second, 0))
    return resumed
