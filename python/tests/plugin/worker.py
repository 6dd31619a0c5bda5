"""vLLM's worker for CPUs, which drives the GPU's model runner, with no need of vLLM's CPU build."""

from contextlib import nullcontext
from unittest import mock

import torch
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.cpu_worker import CPUWorker

# The warm-up samples with top-p, and Triton cannot interpret vLLM 0.35's kernel for that.
topk_topp_sampler.HAS_TRITON = False


class Worker(CPUWorker):
    def __init__(self, *args, **kwargs):
        with mock.patch.object(torch.ops._C, "init_cpu_memory_env", create=True):
            super().__init__(*args, **kwargs)

    def _maybe_get_memory_pool_context(self, tag):
        return nullcontext()
