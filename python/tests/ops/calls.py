"""A call of each function, and what it must give. Every way of running them shares these."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

import ferromamba as fm
from ferromamba._reference import dequantize, recurrence

HEADS, HEADDIM, DSTATE, GROUPS, SLOTS, CHANNELS = 4, 64, 64, 2, 6, 128
E4M3 = torch.float8_e4m3fn
# Half a step between codes, as a share of the largest value, and a rounding to bf16 before it.
E4M3_ERROR = 1 / 28 + 2**-8
INT8_ERROR = 1 / 254 + 2**-20


@dataclass
class Call:
    function: Callable
    args: tuple
    # From the function's result to pairs of what was found and what was expected.
    pairs: Callable[..., list[tuple[Tensor, Tensor]]]
    kwargs: dict = field(default_factory=dict)
    tolerance: float = fm._reference.TOLERANCE

    def run(self, function=None):
        return (function or self.function)(*self.args, **self.kwargs)

    def check(self, result):
        for found, expected in self.pairs(result):
            assert found.shape == expected.shape
            assert fm._reference.error(found, expected) <= self.tolerance


CALLS: dict[str, Callable[[], Call]] = {}


def call(make):
    CALLS[make.__name__] = make
    return make


def build(name, device) -> Call:
    torch.manual_seed(0)
    with torch.device(device):
        return CALLS[name]()


def normal(*shape):
    return torch.randn(shape).bfloat16()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def states():
    return torch.randn(SLOTS, HEADS, HEADDIM, DSTATE)


class Scan:
    """Inputs whose x, B and C are columns of one tensor, as a conv leaves them."""

    def __init__(self, tokens):
        widths = [HEADS * HEADDIM, GROUPS * DSTATE, GROUPS * DSTATE]
        x, B, C = normal(tokens, sum(widths)).split(widths, 1)
        self.x = x.view(tokens, HEADS, HEADDIM)
        self.B, self.C = (v.view(tokens, GROUPS, DSTATE) for v in (B, C))
        self.dt, self.A = normal(tokens, HEADS) - 2, -torch.rand(HEADS)
        self.D, self.dt_bias = normal(HEADS), normal(HEADS)

    def plain(self):
        return self.x, self.dt, self.A, self.B, self.C

    def options(self):
        return {"D": self.D, "dt_bias": self.dt_bias, "dt_softplus": True}

    def expanded(self):
        A = self.A[:, None, None].expand(-1, HEADDIM, DSTATE)
        return self.x, self.dt[..., None].expand(-1, -1, HEADDIM), A, self.B, self.C

    def expanded_options(self):
        D, dt_bias = (v[:, None].expand(-1, HEADDIM) for v in (self.D, self.dt_bias))
        return {"D": D, "dt_bias": dt_bias, "dt_softplus": True}

    def expect(self, starts, bounds):
        """All the outputs, and the state after each token."""
        rows = [
            recurrence(
                *(start, self.x[a:b], self.dt[a:b].double() + self.dt_bias, self.A),
                *(self.B[a:b], self.C[a:b]),
            )
            for start, a, b in zip(starts, bounds[:-1], bounds[1:], strict=True)
        ]
        out, after = map(torch.cat, zip(*rows, strict=True))
        return out + self.D.double()[:, None] * self.x, after


@call
def prefill_into_slots():
    scan, state = Scan(90), states()
    out, after = scan.expect([state[3], 0 * state[1]], [0, 70, 90])
    expected = state.double()
    expected[[3, 1, 5]] = after[[69, 89, 31]]
    rows = ints(0, 70, 90), state, ints(3, 1), torch.tensor([True, False])
    options = scan.options() | {"snapshots": (ints(0, 1, 1), ints(32), ints(5))}
    return Call(
        fm.ssd_prefill, (*scan.plain(), *rows), lambda y: [(y, out), (state, expected)], options
    )


def chunk_scan(kept, has_initial=True, **options):
    scan, initial, y = Scan(90), states()[:2], normal(90, HEADS, HEADDIM)
    out, after = scan.expect(initial * has_initial, [0, 70, 90])
    chunks = 64, ints(0, 70, 90), ints(0, 64, 70, 90), ints(1, 2), ints(0, 0, 1)
    options |= scan.options() | {"initial_states": initial if has_initial else None}

    def pairs(result):
        found = options["final_states_out"][[4, 0]] if result is None else result
        return [(y, out), (found, after[kept])]

    return Call(fm.mamba_chunk_scan_combined_varlen, (*scan.plain(), *chunks, y), pairs, options)


@call
def scan_to_last_states():
    return chunk_scan([69, 89], state_dtype=torch.float32)


@call
def scan_to_every_chunk():
    return chunk_scan([63, 69, 89], return_intermediate_states=True)


@call
def scan_to_slots():
    return chunk_scan([69, 89], False, final_states_out=states(), final_state_indices=ints(4, 0))


@call
def scan_from_states_to_slots():
    return chunk_scan([69, 89], final_states_out=states(), final_state_indices=ints(4, 0))


def step(scan, state, starts, bounds, written, **options):
    out, after = scan.expect(state[starts], bounds)
    expected, y = state.double(), torch.empty(scan.x.shape, dtype=torch.bfloat16)
    expected[written] = after
    options |= scan.expanded_options() | {"out": y}
    arguments = state, *scan.expanded()
    return Call(
        fm.selective_state_update, arguments, lambda _: [(y, out), (state, expected)], options
    )


@call
def step_with_a_slot_for_each_row():
    return step(Scan(2), states()[:2], [0, 1], [0, 1, 2], [0, 1])


@call
def step_into_other_slots():
    slots = {"state_batch_indices": ints(3, 1), "dst_state_batch_indices": ints(2, 5)}
    return step(Scan(2), states(), [3, 1], [0, 1, 2], [2, 5], **slots)


@call
def step_with_drafts():
    table = ints(3, 4, 1, 2).view(2, 2)
    rows = {"num_accepted_tokens": ints(2, 1), "cu_seqlens": ints(0, 2, 3)}
    slots = {"state_batch_indices": table, "dst_state_batch_indices": table}
    return step(Scan(3), states(), [4, 1], [0, 2, 3], [3, 4, 1], **rows, **slots)


def ring(rows):
    x, B = normal(SLOTS, HEADS, rows, HEADDIM), normal(SLOTS, GROUPS, rows, DSTATE)
    return x, B, torch.rand(SLOTS, HEADS, rows) / 4


def folded(state, x, B, steps, A, slot, rows):
    """A slot's state, after those rows of its ring."""
    x, B, steps = (part[slot][:, rows].transpose(0, 1) for part in (x, B, steps))
    return recurrence(state[slot], x, steps.double().expm1().log(), A, B, B)[1][-1]


@call
def replay_on_a_linear_ring():
    scan, state, (x, B, steps) = Scan(2), states(), ring(16)
    rows = (3, range(5)), (1, range(15))
    starts = [folded(state, x, B, steps, scan.A, slot, list(live)) for slot, live in rows]
    out, after = scan.expect(starts, [0, 1, 2])
    expected, y = state.double(), torch.empty(scan.x.shape, dtype=torch.bfloat16)
    expected[1] = after[1]
    options = scan.expanded_options() | {
        "x_cache": x,
        "dt_cache": steps,
        "B_cache": B,
        "bc_pre": torch.empty(2, GROUPS, 16),
        "write_pos": ints(5, 15),
        "is_flush": ints(0, 1).to(torch.int8),
        "state_batch_indices": ints(3, 1),
        "out": y,
    }
    return Call(
        fm.selective_state_update_replayssm_output_only,
        (state, *scan.expanded()),
        lambda _: [(y, out), (state, expected), (x[3, :, 5], scan.x[0])],
        options,
    )


@call
def replay_on_a_circular_ring():
    scan, state, parts = Scan(5), states(), ring(19)
    cursors = ints(0, 2, 0, 17, 0, 0), ints(0, 15, 0, 4, 0, 0)
    rows = (3, [17, 18, 0, 1]), (1, list(range(2, 17)))
    starts = [folded(state, *parts, scan.A, slot, live) for slot, live in rows]
    expected, y = state.double(), torch.empty(scan.x.shape, dtype=torch.bfloat16)
    out, expected[1] = scan.expect(starts, [0, 2, 5])[0], starts[1]
    return Call(
        fm.selective_state_update_replayssm_spec,
        (state, *parts, *cursors, *scan.expanded(), y, ints(0, 2, 5), 3, ints(3, 1)),
        lambda _: [(y, out), (state, expected)],
        scan.expanded_options(),
    )


@call
def materialize_into_another_slot():
    state, parts, A = states(), ring(19), -torch.rand(HEADS)
    expected = state.double()
    expected[5] = folded(state, *parts, A, 3, [17, 18, 0, 1])
    return Call(
        fm.materialize_ssm_state,
        (state, *parts, ints(0, 0, 0, 17, 0, 0), ints(0, 0, 0, 4, 0, 0), A, 3, ints(3)),
        lambda _: [(state, expected)],
        {"dst_state_indices": ints(5)},
    )


def filtered(history, x, weight, bias):
    """A sequence of `[channels, tokens]` through the conv, and its last inputs."""
    inputs = torch.cat([history, x], 1).double()
    return silu(conv1d(inputs, weight.double()[:, None], bias.double(), groups=CHANNELS)), inputs


def conv_parts(columns=3):
    return normal(SLOTS, columns, CHANNELS).mT, normal(CHANNELS, 4), normal(CHANNELS)


@call
def conv_of_prompts():
    (state, *filter), x = conv_parts(), normal(22, CHANNELS).T
    rows = filtered(state[3], x[:, :20], *filter), filtered(0 * state[1], x[:, 20:], *filter)
    out, expected = torch.cat([row[0] for row in rows], 1), state.double()
    expected[[3, 1]] = torch.stack([row[1][:, -3:] for row in rows])
    return Call(
        fm.causal_conv1d_fn,
        (x, *filter, state, ints(0, 20, 22), ints(3, 1), torch.tensor([True, False])),
        lambda y: [(y.T, out.T), (state, expected)],
    )


def conv_step(x):
    state, *filter = conv_parts(2 + x[0, 0].numel())
    sequences = x.view(2, CHANNELS, -1)
    rows = [filtered(state[slot, :, :3], sequences[i], *filter) for i, slot in enumerate((3, 1))]
    out = torch.stack([row[0] for row in rows]).view(x.shape)
    history = torch.stack([row[1][:, -3:] for row in rows])
    return Call(
        fm.causal_conv1d_update,
        (x, state, *filter, "silu", ints(3, 1)),
        lambda y: [(y, out), (x, out), (state[[3, 1], :, :3], history)],
    )


@call
def conv_step_in_place():
    return conv_step(normal(2, CHANNELS))


@call
def conv_step_of_several_tokens():
    return conv_step(normal(2, CHANNELS, 3))


@call
def conv_step_with_drafts():
    (state, *filter), x = conv_parts(5), normal(3, CHANNELS)
    out, inputs = filtered(state[3, :, 1:4], x.T, *filter)
    return Call(
        fm.causal_conv1d_update,
        (x, state, *filter, "silu", ints(3), ints(2), ints(0, 3), 3),
        lambda y: [(y, out.T), (state[3], inputs[:, 1:])],
    )


def normed(x, weight, group=None):
    groups = x.double().unflatten(-1, (-1, group or x.shape[-1]))
    return (groups * (groups.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).flatten(-2) * weight


@call
def norm():
    out, x, weight = normal(5, 256), normal(5, 256), normal(256)
    return Call(fm.rms_norm, (out, x, weight, 1e-5), lambda _: [(out, normed(x, weight))])


@call
def norm_in_place_with_a_residual():
    x, residual, weight = normal(5, 256), normal(5, 256), normal(256)
    total = x.double() + residual
    return Call(
        fm.fused_add_rms_norm,
        (x, residual, weight, 1e-5),
        lambda _: [(x, normed(total, weight)), (residual, total)],
    )


@call
def gated_norm():
    x, z, weight = normal(5, 256), normal(5, 256), normal(256)
    expected = normed(x * silu(z.double()), weight, 128)
    arguments = x, weight, None, z, 1e-5, 128, False
    return Call(fm.rms_norm_gated, arguments, lambda y: [(y, expected)])


def quantizing(function, arguments, values, block, **options):
    def pairs(result):
        codes, scales = result
        largest = values.abs().unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
        scales = scales.view(-1, 1) if scales.dim() < 2 else scales
        return [(dequantize(codes, scales, block), values), (scales, largest.amax((1, 3)) / 448)]

    return Call(function, arguments, pairs, options, 2 * E4M3_ERROR if block[0] > 1 else E4M3_ERROR)


@call
def quantize_the_whole():
    x = normal(5, 256)
    return quantizing(fm.scaled_fp8_quant, (x,), x, (5, 256))


@call
def quantize_each_token():
    x = normal(5, 256)
    return quantizing(fm.scaled_fp8_quant, (x,), x, (1, 256), use_per_token_if_dynamic=True)


@call
def quantize_by_a_given_scale_with_padding():
    x, scale = normal(5, 256), torch.tensor([0.25])
    expected = torch.nn.functional.pad((4 * x).to(E4M3).float(), (0, 0, 0, 3))
    return Call(fm.scaled_fp8_quant, (x, scale, 8), lambda y: [(y[0], expected)], tolerance=0)


@call
def quantize_groups():
    x, layout = normal(5, 256), {"column_major_scales": True, "tma_aligned_scales": True}
    return quantizing(fm.per_token_group_quant_fp8, (x, 128), x, (1, 128), **layout)


@call
def norm_into_tokens():
    x, weight, residual = normal(5, 256), normal(256), normal(5, 256)
    values, function = normed(x.double() + residual, weight), fm.rms_norm_dynamic_per_token_quant
    return quantizing(function, (x, weight, 1e-5, E4M3), values, (1, 256), residual=residual)


@call
def norm_into_groups():
    x, weight = normal(5, 256), normal(256)
    arguments = x, weight, 1e-5, E4M3, [1, 128]
    return quantizing(fm.rms_norm_per_block_quant, arguments, normed(x, weight), (1, 128))


@call
def silu_mul_into_groups():
    x = normal(5, 512)
    values, function = silu(x[:, :256].double()) * x[:, 256:], fm.silu_and_mul_per_block_quant
    return quantizing(function, (x, 128, E4M3), values, (1, 128), is_scale_transposed=True)


def int8_states():
    codes = torch.randint(-127, 128, (SLOTS, HEADS, HEADDIM, DSTATE), dtype=torch.int8)
    return codes, torch.rand(SLOTS, HEADS, HEADDIM)


@call
def quantize_states():
    source, (codes, scales) = states(), int8_states()
    return Call(
        fm.quantize_ssm_state,
        (source, codes, scales, ints(3, 1), ints(0, 4)),
        lambda _: [((codes * scales[..., None])[[3, 1]], source[[0, 4]])],
        tolerance=INT8_ERROR,
    )


@call
def dequantize_states():
    codes, scales = int8_states()
    expected = torch.stack([codes[3] * scales[3, ..., None], 0.0 * codes[1]])
    arguments = codes, scales, ints(3, 1), torch.tensor([True, False])
    return Call(fm.dequantize_ssm_state, arguments, lambda y: [(y, expected)], tolerance=0)


@call
def dense_linear():
    x, weight, bias = normal(2, 3, 256), normal(128, 256), normal(128)
    return Call(
        fm.linear, (x, weight, bias), lambda y: [(y, x.double() @ weight.double().T + bias)]
    )


def blocks(rows, height):
    codes, scales = normal(rows, 384).to(E4M3), torch.rand(-(-rows // height), 3) + 0.5
    return codes, scales, dequantize(codes, scales, (height, 128))


@call
def fp8_linear():
    x, (codes, scales, weight) = normal(5, 384), blocks(256, 128)
    expected = dequantize(*fm.per_token_group_quant_fp8(x, 128), (1, 128)) @ weight.T
    return Call(fm.fp8_linear, (x, codes, scales), lambda y: [(y, expected)])


@call
def block_scaled_product():
    (a, a_scales, x), (b, b_scales, weight) = blocks(5, 1), blocks(256, 128)
    arguments = a, b, a_scales, b_scales, [128, 128], torch.bfloat16
    return Call(fm.w8a8_triton_block_scaled_mm, arguments, lambda y: [(y, x @ weight.T)])


@call
def block_scaled_product_by_columns():
    (a, a_scales, x), (b, b_scales, weight) = blocks(5, 1), blocks(256, 128)
    arguments = a, b.T, a_scales, b_scales.T, torch.bfloat16
    return Call(fm.cutlass_scaled_mm, arguments, lambda y: [(y, x @ weight.T)])


@call
def product_with_a_scale_for_each_token_and_feature():
    a, b, bias = blocks(5, 1)[0], blocks(256, 1)[0], normal(256)
    a_scales, b_scales = torch.rand(5, 1), torch.rand(1, 256)
    expected = a.double() @ b.double().T * a_scales * b_scales + bias
    arguments = a, b.T, a_scales, b_scales, torch.bfloat16, bias
    return Call(fm.cutlass_scaled_mm, arguments, lambda y: [(y, expected)])
