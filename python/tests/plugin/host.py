"""Lets vLLM's GPU layers run on a CPU, with Triton interpreted. Import it before vLLM."""

import os
from unittest import mock

# vLLM keeps Triton without a driver only if the list of devices is empty.
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DISABLE_COMPILE_CACHE="1")

import torch
import triton.language as tl
import vllm.platforms
from triton.runtime import autotuner, interpreter
from vllm.platforms.interface import Platform, PlatformEnum

import ferromamba

ALIASED = {"exp": tl.exp, "log": tl.log}


class Host(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_device_name(cls, device_id=0):
        return "host"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return False

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def num_compute_units(cls, device_id=0):
        return 2

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def manual_seed_all(cls, seed):
        pass

    @classmethod
    def get_attn_backend_cls(cls, *args, **kwargs):
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"


class Launch(interpreter.GridExecutor):
    """vLLM's conv writes to the dict that its grid is given, which on a GPU is a copy."""

    def __call__(self, *args, **kwargs):
        if callable(grid := self.grid):
            self.grid = lambda arguments: grid(dict(arguments))
        # The interpreter swaps `tl`'s functions, and misses a module's own names for them.
        for name, function in ALIASED.items():
            if self.fn.__globals__.get(name) is function:
                self.fn.__globals__[name] = lambda x, name=name: getattr(tl, name)(x)
        with mock.patch.object(interpreter, "_patch_lang", once_a_module(interpreter._patch_lang)):
            return super().__call__(*args, **kwargs)


def once_a_module(swap):
    """The interpreter would swap them again at every call within a kernel, which is slow."""
    scopes = {}

    def swap_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = swap(function)
        return scopes[function.__module__]

    return swap_once


class FirstConfig(autotuner.Autotuner):
    """Timing the others would need a GPU."""

    def __init__(self, function, names, configs, *args, **kwargs):
        super().__init__(function, names, configs[:1], *args, **kwargs)


class Builder(interpreter.InterpreterBuilder):
    """It would multiply a bf16's bits as an integer."""

    def create_dot(self, a, b, *rest):
        a, b = (self.cast_impl(v, tl.float32) if v.dtype == tl.bfloat16 else v for v in (a, b))
        return super().create_dot(a, b, *rest)


interpreter.interpreter_builder.__class__ = Builder
# Outside its debug mode, Triton computes each overflow check and then drops it.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
torch.cuda.get_device_capability = lambda device=None: (9, 0)
interpreter.GridExecutor, autotuner.Autotuner = Launch, FirstConfig
vllm.platforms.current_platform = Host()
ferromamba.emulate()
