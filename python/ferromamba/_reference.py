"""The ops' definitions in plain PyTorch, in f64, for checking the kernels."""

import torch
from torch import Tensor
from torch.nn.functional import softplus

# Of a row's largest value: two roundings to bf16, of a product's operands and of its result.
TOLERANCE = 2**-6


def error(found: Tensor, expected: Tensor) -> float:
    """The worst error as a share of its own row's largest value, so that no row can hide."""
    found, expected = (t.detach().double().reshape(len(t), -1) for t in (found, expected))
    errors = (found - expected).abs().amax(1) / expected.abs().amax(1).clamp(min=1e-30)
    return float(errors.nan_to_num(torch.inf).max())


def recurrence(
    state: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> tuple[Tensor, Tensor]:
    """One sequence's outputs, and its state after each token. `dt` goes through softplus."""
    state, x, steps = state.double(), x.double(), softplus(dt.double())
    B, C = (v.double().repeat_interleave(x.shape[1] // v.shape[1], 1)[:, :, None] for v in (B, C))
    states = []
    for step, row, b in zip(steps, x, B, strict=True):
        state = (step * A).exp()[:, None, None] * state + (step[:, None] * row)[..., None] * b
        states.append(state)
    return (torch.stack(states) * C).sum(-1), torch.stack(states)


def delta_rule(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """As `recurrence`. `g` is the decay's logarithm, and `beta` goes through the sigmoid."""
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    q, k = ((x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[:, :, None] for x in (q, k))
    decays, rates = g.double().exp().view(*v.shape[:2], 1, -1), beta.double().sigmoid()
    state, states = state.double(), []
    for decay, key, value, rate in zip(decays, k, v, rates, strict=True):
        state = state * decay
        state = state + (rate[:, None] * (value - (state * key).sum(-1)))[..., None] * key
        states.append(state)
    return (torch.stack(states) * q).sum(-1) * q.shape[-1] ** -0.5, torch.stack(states)


def dequantize(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    scales = scales.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return codes.double() * scales[: codes.shape[0], : codes.shape[1]]
