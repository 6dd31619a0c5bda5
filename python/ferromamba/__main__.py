"""Runs a checked prefill, decode and FP8 layer, and says what the vLLM plug-in would replace."""

import argparse
import importlib.metadata
import sys
from collections.abc import Callable

import torch
from torch import Tensor

import ferromamba as fm

from . import _reference, vllm

HEADS, HEADDIM, DSTATE, TOKENS = 4, 64, 128, 100

# An op, and then what it gave and what it should have given.
Check = tuple[Callable[[], object], Tensor, Tensor]


def _scan_inputs(tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    x, dt = torch.randn(tokens, HEADS, HEADDIM), torch.randn(tokens, HEADS) - 2
    B, C = torch.randn(2, tokens, 1, DSTATE).bfloat16()
    return x.bfloat16(), dt.bfloat16(), -torch.rand(HEADS), B, C


def _prefill() -> Check:
    inputs, state = _scan_inputs(TOKENS), torch.randn(2, HEADS, HEADDIM, DSTATE)
    rows = torch.tensor([0, TOKENS]).int(), state, torch.tensor([1]).int(), torch.tensor([True])
    expected, out = _reference.recurrence(state[1], *inputs)[0], torch.empty_like(inputs[0])
    return lambda: fm.ssd_prefill(*inputs, *rows, dt_softplus=True, out=out), out, expected


def _decode() -> Check:
    inputs, state = _scan_inputs(1), torch.randn(1, HEADS, HEADDIM, DSTATE)
    expected, out = _reference.recurrence(state[0], *inputs)[0], torch.empty_like(inputs[0])

    def run() -> None:
        fm.selective_state_update(state, *inputs, None, None, dt_softplus=True, out=out)

    return run, out, expected


def _fp8_layer() -> Check:
    x, scales = torch.randn(16, 512).bfloat16(), torch.rand(2, 4) + 0.5
    weight, out = torch.randn(256, 512).to(torch.float8_e4m3fn), torch.empty(16, 256)
    rounded = _reference.dequantize(*fm.per_token_group_quant_fp8(x, 128), (1, 128))
    expected = rounded @ _reference.dequantize(weight, scales, (128, 128)).T
    return lambda: out.copy_(fm.fp8_linear(x, weight, scales)), out, expected


def _describe_plug_in(declines: dict[str, str | None], is_emulated: bool) -> str:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return "The plug-in has nothing to replace, since vLLM is not installed."
    if why := vllm.why_off(version):
        return f"The plug-in replaces nothing, since {why}."
    card = "this emulated card" if is_emulated else "this card"
    taken = ", ".join(name for name, why in declines.items() if not why) or "nothing"
    return f"On {card}, and for shapes like these, the plug-in replaces in vLLM {version}: {taken}."


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m ferromamba", description=__doc__)
    parser.add_argument("--emulator", action="store_true", help="even if there is a GPU")
    parser.add_argument("--sm", type=int, help="emulate a card of this compute capability")
    arguments = parser.parse_args()
    is_emulated = bool(arguments.emulator or arguments.sm or not torch.cuda.is_available())
    if is_emulated:
        try:
            fm.emulate(arguments.sm or 90)
        except ValueError as error:
            parser.error(str(error))
    place = "the CPU emulator, with no GPU" if is_emulated else torch.cuda.get_device_name()
    print(f"ferromamba {fm.__version__} on {place}")

    torch.manual_seed(0)
    declines, has_failed = {}, False
    checks = {"Mamba2 prefill": _prefill, "Mamba2 decode": _decode, "block-FP8 layer": _fp8_layer}
    for name, check in checks.items():
        with torch.device("cpu" if is_emulated else "cuda"):
            run, found, expected = check()
        declines[name] = why = fm.declined(run)
        run()
        fm.synchronize()
        worst = _reference.error(found, expected)
        is_right = worst <= _reference.TOLERANCE
        has_failed |= not is_right
        kernel = f"a slow, general kernel: {why}" if why else "tuned"
        print(f"{name:16} {'right' if is_right else 'WRONG'}, error {worst:.1e}, {kernel}")
    print(_describe_plug_in(declines, is_emulated))
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
