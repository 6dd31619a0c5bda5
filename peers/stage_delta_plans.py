"""Notes the launches of FlashInfer's and FlashQLA's wrappers, for delta_plans.py to repeat.

    python3 stage_delta_plans.py DEST WHEEL_CACHE    # stage_delta.py runs it

Their compilers, CuTe DSL and TileLang, are too large to carry. So the wrappers run here on CPU
tensors that claim to be on an H100, and each kernel is compiled for that. Plans are kept in
WHEEL_CACHE, since they take long.
"""

from __future__ import annotations

import base64
import ctypes
import hashlib
import json
import os
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import delta_inputs
from delta_cases import Case, all_cases
from delta_inputs import Model, Result, Tensors, head_params
from staging import cache, dest, extract, fetch
from timing import describe

Job = tuple[str, Callable[[Model, Tensors], Result], Model, Callable[[], Tensors]]

SOURCES = cache / "delta-sources"
KEPT = cache / "delta-plans"
KERNELS = KEPT / "kernels"
SMS, KEPT_BYTES = 132, 1 << 16
ATTRIBUTES = {"CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 << 10}
GPU = torch.device("cuda", 0)


class ClaimCuda(TorchFunctionMode):
    """Puts tensors that are asked for on a GPU on the CPU, and has all say that they are on it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def local(x: Any) -> Any:
            return "cpu" if isinstance(x, (str, torch.device)) and str(x).startswith("cuda") else x

        claims = {"device": GPU, "is_cuda": True, "is_cpu": False}
        attribute = getattr(getattr(func, "__self__", None), "__name__", None)
        if attribute in claims:
            return claims[attribute]
        if func is Tensor.get_device:
            return 0
        return func(*map(local, args), **{k: local(v) for k, v in (kwargs or {}).items()})


class Recorder(TorchDispatchMode):
    """Notes one call's launches and torch ops, in the form that `delta_plans.Plan` reads."""

    active: Recorder | None = None

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.names = {x.untyped_storage()._cdata: name for name, x in inputs.items()}
        self.alive: list[Tensor] = []
        self.steps: list[dict[str, Any]] = []
        self.kept: dict[str, tuple[int, str]] = {}

    def name(self, x: Tensor, made: bool = False) -> str:
        """A buffer that the call neither got nor made is a cached table, or else a workspace."""
        storage = x.untyped_storage()
        if storage._cdata not in self.names:
            name = self.names[storage._cdata] = f"buffer{len(self.names)}"
            self.alive.append(x)
            if not made:
                size = storage.nbytes()
                data = ctypes.string_at(storage.data_ptr(), size if size <= KEPT_BYTES else 0)
                self.kept[name] = size, base64.b64encode(data).decode()
        return self.names[storage._cdata]

    def encode(self, x: Any) -> Any:
        x = getattr(x, "source", x)
        if isinstance(x, (list, tuple)):
            return [self.encode(item) for item in x]
        if isinstance(x, Tensor):
            layout = {"at": x.storage_offset(), "shape": list(x.shape), "stride": x.stride()}
            return {"in": self.name(x), "dtype": str(x.dtype).removeprefix("torch."), **layout}
        if isinstance(x, torch.device):
            return {"torch": "device"}
        if isinstance(x, (torch.dtype, torch.layout, torch.memory_format)):
            return {"torch": str(x).removeprefix("torch.")}
        if type(x).__name__ == "CUstream":
            return {"stream": True}
        return x if x is None or isinstance(x, (bool, int, float, str)) else x.value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not func.is_view:
            named = {key: self.encode(value) for key, value in (kwargs or {}).items()}
            step = {"kind": "torch", "name": func.__name__, "args": self.encode(args)}
            self.steps.append(step | {"named": named, "makes": self.name(result, made=True)})
        return result


def note_launch(kind: str, name: str, *args: Any) -> None:
    if recorder := Recorder.active:
        recorder.steps.append({"kind": kind, "name": name, "args": recorder.encode(args)})


def claim_h100() -> None:
    name, stream = "NVIDIA H100 80GB HBM3", SimpleNamespace(cuda_stream=0, device=GPU)
    card = SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=SMS)
    card.L2_cache_size, card.shared_memory_per_block_optin = 50 << 20, 227 << 10
    answers = {
        "is_available": True,
        "current_device": 0,
        "device_count": 1,
        "current_stream": stream,
        "get_device_name": name,
        "get_device_capability": (9, 0),
        "get_device_properties": card,
    }
    for function, answer in answers.items():
        setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    torch.cuda.device = nullcontext
    # So that a plan leaves out the checks that a wrapper skips inside a graph.
    torch.cuda.is_current_stream_capturing = lambda: Recorder.active is not None


def cuda_capsule(x: Tensor) -> Any:
    """A DLPack capsule of `x` whose device type says CUDA."""
    with torch._C.DisableTorchFunction():
        capsule = torch.utils.dlpack.to_dlpack(x)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = 2
    return capsule


class CuteCompiler:
    """Stands in for `cute.compile`: links each kernel into a library, and notes its launches."""

    def __init__(self, compiler: Any, options: tuple[Any, ...] = ()) -> None:
        self.compiler, self.options = compiler, options

    def __getitem__(self, options: Any) -> CuteCompiler:
        return CuteCompiler(self.compiler, options if isinstance(options, tuple) else (options,))

    def __call__(self, *args: Any, **kwargs: Any) -> Callable[..., None]:
        site = Path(import_module("cutlass").__path__[0]).parents[1]
        cudart = Path(torch.__path__[0]).parent / "nvidia/cu13/lib/libcudart.so.13"
        with _disable_current_modes():
            # With no GPU to ask, a kernel that names no card would be built for Blackwell.
            cute = import_module("cutlass.cute")
            options = cute.GPUArch("sm_90a"), *self.options, cute.EnableTVMFFI
            kernel = self.compiler[options](*args, **kwargs)
        name = "cute_" + hashlib.sha256(str(kernel.ir_module).encode()).hexdigest()[:12]
        code = SOURCES / f"{name}.o"
        kernel.export_to_c(str(code), function_name=name)
        runtime = site / "cu13/lib/libcuda_dialect_runtime_static.a"
        subprocess.check_call(
            ["g++", "-shared", "-s", code, runtime, cudart, "-o", KERNELS / f"{name}.so"]
        )
        return partial(note_launch, "cute", name)


def hook_flashinfer() -> None:
    extract(fetch("flashinfer-python", "0.7.8"), "flashinfer/[!d]*.py", into=SOURCES)
    (SOURCES / "flashinfer/__init__.py").write_text("")
    cute, tvm_ffi = import_module("cutlass.cute"), import_module("tvm_ffi")
    from_dlpack = cute.runtime.from_dlpack

    def described(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        tensor = from_dlpack(tvm_ffi.from_dlpack(cuda_capsule(x)), *args, **kwargs)
        tensor.source = x
        return tensor

    vars(cute)["compile"], cute.runtime.from_dlpack = CuteCompiler(cute.compile), described
    # The compiler's one question to the driver: an SM's shared memory, for the carve-out.
    driver = import_module("cutlass.base_dsl.runtime.cuda")
    vars(driver)["get_device_attribute"] = lambda attribute, *_: ATTRIBUTES[attribute.name]
    helpers = import_module("flashinfer.gdn_kernels.delta_rule_dsl.helpers")
    helpers._nsmid_by_device[0] = 256  # sizes a workspace; above any Hopper's


def symbols(func: Any) -> dict[str, tuple[int, int, int]]:
    """Each symbolic size of a kernel, as (argument, axis, what that axis adds to it)."""
    tirx, found = import_module("tilelang").tvm.tirx, {}
    for index, param in enumerate(func.params):
        for axis, dim in enumerate(
            func.buffer_map[param].shape if param in func.buffer_map else ()
        ):
            symbol, added = (dim.a, int(dim.b)) if isinstance(dim, tirx.Add) else (dim, 0)
            if isinstance(symbol, tirx.Var) and symbol.name not in found:
                found[symbol.name] = index, axis, added
    return found


def tilelang_source(func: Any, pass_configs: Any, **_: Any) -> Callable[..., None]:
    """Stands in for TileLang's compiler: writes a kernel's CUDA source, and notes its launches."""
    tilelang = import_module("tilelang")
    tvm, name = tilelang.tvm, "tile_" + hashlib.sha256(func.script().encode()).hexdigest()[:12]
    if not (KERNELS / f"{name}.cu").exists():
        target = tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
        with tvm.transform.PassContext(opt_level=3, config=pass_configs or {}), target:
            lowered = tilelang.lower(func, target=target)
        wrapper = import_module("tilelang.jit.adapter.wrapper").TLWrapper(target)
        wrapper.assign_optimized_module(tvm.IRModule({func.attrs["global_symbol"]: func}))
        wrapper.assign_pass_configs(pass_configs)
        wrapper.assign_host_module(lowered.host_mod)
        wrapper.assign_device_module(lowered.device_mod)
        (KERNELS / f"{name}.cu").write_text(wrapper.wrap(lowered.kernel_source))

    def launch(*args: Any) -> None:
        sizes = [args[index].shape[axis] - added for index, axis, added in symbols(func).values()]
        stream = import_module("cuda.bindings.driver").CUstream(0)
        note_launch("tilelang", name, *args, *sizes, stream)

    return launch


def hook_flashqla() -> None:
    extract(fetch("flash-qla", "0.1.3"), "flash_qla/*", into=SOURCES)
    root = Path(import_module("tilelang").__path__[0])
    vars(import_module("tilelang.contrib.nvcc"))["get_target_compute_version"] = lambda *_: "9.0"
    vars(import_module("tilelang.jit"))["cached"] = tilelang_source
    # TileLang's own list misses a size that appears only as `n + 1`.
    wrapper = import_module("tilelang.jit.adapter.wrapper").TLCUDASourceWrapper
    wrapper.get_dynamic_symbolic_set = lambda _, func: [(name, "int32") for name in symbols(func)]
    for headers in (
        "src/tl_templates",
        "3rdparty/cutlass/include/cute",
        "3rdparty/cutlass/include/cutlass",
    ):
        shutil.copytree(
            root / headers, KERNELS / "include" / Path(headers).name, dirs_exist_ok=True
        )
    command = "nvcc -std=c++20 -w --shared -Xcompiler -fPIC --use_fast_math -Ikernels/include"
    command += " -gencode arch=compute_90a,code=sm_90a"
    (KERNELS / "nvcc.json").write_text(json.dumps(command.split()))


def record(jobs: Iterable[Job]) -> None:
    """Writes each job's plan from a second call, when the wrapper's own caches are warm."""
    os.environ |= {"CUTE_DSL_ARCH": "sm_90a", "CUTE_DSL_ENABLE_TVM_FFI": "1"}
    os.environ |= {"FLASHINFER_CUDA_ARCH_LIST": "9.0a", "FLASHINFER_CUTE_DSL_DISABLE_CACHE": "1"}
    os.environ["FLASHINFER_WORKSPACE_BASE"] = str(SOURCES)
    for folder in (SOURCES, KERNELS, KEPT / "plans"):
        folder.mkdir(parents=True, exist_ok=True)
    sys.path.insert(0, str(SOURCES))
    torch.set_grad_enabled(False)
    claim_h100()
    hooked = set()
    for name, call, m, make_inputs in jobs:
        path = KEPT / "plans" / f"{name}.json"
        if path.exists() and "error" not in json.loads(path.read_text()):
            continue
        hook = hook_flashqla if name.endswith("tilelang") else hook_flashinfer
        if hook not in hooked:
            hook()
            hooked.add(hook)
        t = make_inputs()
        try:
            with ClaimCuda():
                call(m, t)
                with Recorder(t) as recorder:
                    Recorder.active = recorder
                    result = recorder.encode(call(m, t))
            plan: dict[str, Any] = {
                "steps": recorder.steps,
                "kept": recorder.kept,
                "result": result,
            }
            print(name, *(step["name"] for step in recorder.steps), flush=True)
        except Exception as error:  # noqa: BLE001 (one failure must not end the run)
            plan = {"error": describe(error)}
            print(name, traceback.format_exc(limit=-12)[-3000:], flush=True)
        Recorder.active = None
        path.write_text(json.dumps(plan))


def shapes_of(case: Case) -> Tensors:
    """The case's tensors. Only the indices and parameters, which a wrapper may read, have values."""
    with patch.object(delta_inputs, "DEVICE", "meta"):
        t = {name: torch.empty_like(x, device="cpu") for name, x in case.inputs()[0].items()}
    tiny = replace(case, m=replace(case.m, key_dim=1, value_dim=1)).inputs()[0]
    indices = {name: x for name, x in tiny.items() if not x.is_floating_point()}
    return t | indices | head_params(case.m)


record(
    (variant.plan, variant.call, case.m, partial(shapes_of, case))
    for case in all_cases()
    for variant in case.variants
    if variant.plan
)
shutil.copytree(KEPT, dest, dirs_exist_ok=True)
