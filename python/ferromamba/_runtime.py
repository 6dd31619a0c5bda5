"""Registers the native ops with PyTorch, and holds what their wrappers share."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from . import _native

# vLLM's indices for padding rows.
NULL_BLOCK_ID = 0
PAD_SLOT_ID = -1

LIBRARY = torch.library.Library("ferromamba", "FRAGMENT")  # type: ignore[no-untyped-call]


def define(schema: str, run: Callable[..., object], fake: Callable[..., object]) -> None:
    """Registers an op whose tensors must keep their strides, since those decide its kernel."""
    name = LIBRARY.define(schema, tags=[torch.Tag.needs_exact_strides])  # type: ignore[no-untyped-call]
    LIBRARY.impl(name, run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"ferromamba::{name}", fake, lib=LIBRARY)


def _register(schema: str) -> Callable[..., None]:
    name = schema.partition("(")[0]
    native = getattr(_native, name)
    # The wrappers allocate every result, so a fake has nothing to do.
    define(schema, native, lambda *_: None)
    op = getattr(torch.ops.ferromamba, name).default

    def run(first: Tensor, *rest: object) -> None:
        # The dispatcher doubles a call's cost, and is needed only when PyTorch is watching.
        is_watched = is_compiling() or is_in_torch_dispatch_mode() or type(first) is not Tensor
        (op if is_watched or first.is_meta else native)(first, *rest)

    return run


ops = SimpleNamespace(**{schema.partition("(")[0]: _register(schema) for schema in _native.SCHEMAS})


def require(holds: bool, argument: str, rule: str, value: object) -> None:
    if not holds:
        raise ValueError(f"`{argument}` must {rule}, but got {value}")


def renamed(error: ValueError, **names: str) -> ValueError:
    """An inner call's error, in the words of the function that made it."""
    message = str(error)
    for inner, outer in names.items():
        message = message.replace(f"`{inner}`", f"`{outer}`")
    return ValueError(message)


def dense_like(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def rows(like: Tensor, count: int) -> Tensor:
    """The indices of a call in which each row has the slot of its own number."""
    return torch.arange(count, dtype=torch.int32, device=like.device)


def synchronize() -> None:
    """Waits for the GPUs, and raises `SkippedRowError` if kernels found bad rows since last time."""
    for device in _native.devices():
        torch.cuda.synchronize(device)
    _native.check_rows()


def warm_up(device: torch.device | str = "cuda") -> None:
    """Has the driver compile every kernel now. Otherwise each one's first launch does."""
    _native.warm_up(torch.empty(0, device=device))
