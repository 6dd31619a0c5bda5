"""Repeats the launches that stage_delta_plans.py noted, with no need of the peers' compilers."""

from __future__ import annotations

import base64
import ctypes
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from delta_inputs import (
    DEVICE,
    HERE,
    Model,
    Result,
    Tensors,
)


def tilelang_library(name: str) -> Path:
    library = HERE / "kernels" / f"{name}.so"
    if not library.exists():
        command = json.loads((HERE / "kernels/nvcc.json").read_text())
        scratch = library.with_suffix(f".{os.getpid()}")
        subprocess.run([*command, library.with_suffix(".cu"), "-o", scratch], check=True, cwd=HERE)
        scratch.rename(library)
    return library


@cache
def load_kernel(kind: str, name: str) -> Callable[..., Any]:
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    if kind == "cute":
        sys.path.append(str(HERE / "site"))
        ffi = import_module("tvm_ffi")
        ctypes.CDLL(str(HERE / "error_hook.so"), ctypes.RTLD_GLOBAL)
        return ffi.load_module(str(HERE / "kernels" / f"{name}.so"))[name]
    library = ctypes.CDLL(str(tilelang_library(name)))
    library.get_last_error.restype = ctypes.c_char_p

    def checked(function: Any, *args: Any) -> None:
        if function(*(ctypes.c_void_p(x.data_ptr()) if isinstance(x, Tensor) else x for x in args)):
            raise RuntimeError(library.get_last_error().decode())

    checked(library.init)
    return partial(checked, library.call)


class Plan:
    """Repeats a wrapper's launches and torch ops on other tensors of the same shapes."""

    def __init__(self, name: str) -> None:
        self.plan = json.loads((HERE / "plans" / f"{name}.json").read_text())
        if "error" in self.plan:
            raise RuntimeError(f"not staged: {self.plan['error']}")
        self.kept = {}
        for key, (size, text) in self.plan["kept"].items():
            data = torch.tensor(list(base64.b64decode(text)), dtype=torch.uint8, device=DEVICE)
            self.kept[key] = F.pad(data, (0, size - len(data)))

    def __call__(self, m: Model, t: Tensors) -> Result:
        owners = self.kept | t

        def decode(x: Any) -> Any:
            if isinstance(x, list):
                return [decode(item) for item in x]
            if not isinstance(x, dict):
                return x
            if "stream" in x:
                return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
            if "torch" in x:
                return (
                    torch.device(DEVICE) if x["torch"] == "device" else getattr(torch, x["torch"])
                )
            view = torch.empty(0, dtype=getattr(torch, x["dtype"]), device=DEVICE)
            return view.set_(owners[x["in"]].untyped_storage(), x["at"], x["shape"], x["stride"])

        for step in self.plan["steps"]:
            args = decode(step["args"])
            if step["kind"] == "torch":
                packet, overload = step["name"].split(".")
                op = getattr(getattr(torch.ops.aten, packet), overload)
                owners[step["makes"]] = op(
                    *args, **{k: decode(v) for k, v in step["named"].items()}
                )
            else:
                load_kernel(step["kind"], step["name"])(*args)
        out, state = decode(self.plan["result"])
        return out, state
