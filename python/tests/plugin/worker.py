"""vLLM's worker for CPUs, which drives the GPU's model runner, with no need of vLLM's CPU build."""

from contextlib import nullcontext
from unittest import mock

import torch
from vllm.v1.attention.backends import triton_attn
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

# The warm-up samples with top-p, and Triton cannot interpret vLLM 0.35's kernel for that.
topk_topp_sampler.HAS_TRITON = False


def attend(q, k, v, out, cu_seqlens_q, seqused_k, block_table, softmax_scale, **_):
    """Causal attention over the engine's pages. Interpreting vLLM's takes most of a test."""
    bounds = cu_seqlens_q.tolist()
    for start, end, length, blocks in zip(bounds, bounds[1:], seqused_k, block_table, strict=False):
        blocks = blocks[: -(-length // k.shape[1])]
        parts = q[start:end], *(pages[blocks].flatten(0, 1)[:length] for pages in (k, v))
        out[start:end] = torch.nn.functional.scaled_dot_product_attention(
            *(part.float().transpose(0, 1) for part in parts),
            torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start)),
            scale=softmax_scale,
        ).transpose(0, 1)


triton_attn.unified_attention = attend


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        with mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True):
            super().__init__(*args, **kwargs)

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
