"""The calls of the delta rule's functions."""

import torch
from calls import SLOTS, Call, call, ints, normal, normed
from torch.nn.functional import silu, softplus

import ferromamba as fm
from ferromamba._reference import delta_rule

HEADS, DIM = 2, 128
BOUND = -5.0


def states():
    return torch.randn(SLOTS, HEADS, DIM, DIM)


class Rule:
    """Inputs whose q, k and v are columns of one tensor. KDA's gate has a bound."""

    def __init__(self, tokens, is_kda):
        key_heads, gates = (HEADS, (HEADS, DIM)) if is_kda else (1, (HEADS,))
        self.qkv = normal(tokens, (2 * key_heads + HEADS) * DIM)
        self.q, self.k, self.v = self.qkv.view(tokens, -1, DIM).split([key_heads] * 2 + [HEADS], 1)
        self.gate, self.beta = normal(tokens, *gates), normal(tokens, HEADS)
        self.A_log, self.dt_bias = torch.randn(HEADS) / 4, torch.randn(gates) - 3
        self.bound = BOUND if is_kda else None
        biased, rates = self.gate.double() + self.dt_bias, self.A_log.double().exp()
        self.g = (
            BOUND * (rates[:, None] * biased).sigmoid() if is_kda else -rates * softplus(biased)
        )

    def plain(self):
        return self.q, self.k, self.v, self.gate, self.beta, self.A_log, self.dt_bias

    def expect(self, starts, bounds):
        """All the outputs, and the state after each token."""
        parts = self.q, self.k, self.v, self.g, self.beta
        rows = [
            delta_rule(start, *(part[a:b] for part in parts))
            for start, a, b in zip(starts, bounds[:-1], bounds[1:], strict=True)
        ]
        return map(torch.cat, zip(*rows, strict=True))


def prefill(is_kda, **options):
    rule, state = Rule(50, is_kda), states()
    out, after = rule.expect([state[3], 0 * state[1]], [0, 40, 50])
    expected = state.double()
    expected[[3, 1, 5]] = after[[39, 49, 19]]
    rows = ints(0, 40, 50), state, ints(3, 1), torch.tensor([True, False])
    options |= {"lower_bound": rule.bound, "snapshots": (ints(0, 1, 1), ints(20), ints(5))}
    return Call(
        fm.delta_prefill, (*rule.plain(), *rows), lambda y: [(y, out), (state, expected)], options
    )


@call
def gdn_prefill():
    return prefill(False, batch_invariant=False)


@call
def kda_prefill():
    return prefill(True)


def step(function, arguments, rule, state, starts, bounds, written, **options):
    out, after = rule.expect(state[starts], bounds)
    expected = state.double()
    expected[written] = after
    return Call(
        function, arguments, lambda y: [(y[0].view(out.shape), out), (y[1], expected)], options
    )


@call
def gdn_step_from_the_conv():
    rule, state = Rule(2, False), states()
    gates = rule.gate, rule.beta, rule.A_log, rule.dt_bias
    arguments = rule.qkv, *gates, DIM**-0.5, state, normal(2, 1, HEADS, DIM), ints(3, 1), True
    function = fm.fused_recurrent_gated_delta_rule_packed_decode
    return step(function, arguments, rule, state, [3, 1], [0, 1, 2], [3, 1])


@call
def gdn_step_with_drafts():
    rule, state = Rule(3, False), states()
    gates = rule.A_log, rule.gate, rule.beta, rule.dt_bias
    return step(
        *(
            fm.fused_sigmoid_gating_delta_rule_update,
            (*gates, *(x[None] for x in rule.plain()[:3])),
        ),
        *(rule, state, [4, 1], [0, 2, 3], [3, 4, 1]),
        initial_state=state,
        cu_seqlens=ints(0, 2, 3),
        ssm_state_indices=ints(3, 4, 1, 2).view(2, 2),
        num_accepted_tokens=ints(2, 1),
        use_qk_l2norm_in_kernel=True,
    )


@call
def kda_step_from_the_conv():
    rule, state = Rule(2, True), states()
    gates = rule.gate[None], rule.beta[None], rule.A_log, rule.dt_bias.flatten(), BOUND
    function, arguments = (
        fm.fused_recurrent_kda_packed_decode,
        (rule.qkv, *gates, state, ints(3, 1)),
    )
    return step(function, arguments, rule, state, [3, 1], [0, 1, 2], [3, 1])


@call
def kda_step_with_a_slot_for_each_token():
    rule, state = Rule(3, True), states()
    inputs = *(x[None] for x in rule.plain()[:5]), rule.A_log, rule.dt_bias.flatten(), BOUND
    arguments = *inputs, state, ints(0, 2, 3), ints(3, 4, 1, 2).view(2, 2)
    return step(fm.fused_recurrent_kda, arguments, rule, state, [3, 1], [0, 2, 3], [3, 4, 1])


def ring(is_kda):
    shape = SLOTS, HEADS, 19
    x, keys = torch.randn(*shape, DIM) / 8, normal(SLOTS, HEADS if is_kda else 1, 19, DIM)
    return x, keys, -torch.rand(*shape, *[DIM] * is_kda) / 8


def folded(state, x, keys, gates, slot, rows):
    state = state[slot].double()
    for row in rows:
        decay = gates[slot, :, row].double().exp().view(HEADS, 1, -1)
        state = state * decay + x[slot, :, row, :, None].double() * keys[slot, :, row, None]
    return state


@call
def gdn_replay():
    rule, state, parts = Rule(5, False), states(), ring(False)
    cursors = ints(0, 2, 0, 17, 0, 0), ints(0, 15, 0, 4, 0, 0)
    starts = [folded(state, *parts, *row) for row in ((3, [17, 18, 0, 1]), (1, range(2, 17)))]
    (out, _), expected = rule.expect(starts, [0, 2, 5]), state.double()
    expected[1] = starts[1]
    return Call(
        fm.delta_replay,
        (*rule.plain(), ints(0, 2, 5), state, ints(3, 1), *parts, *cursors, 3),
        lambda y: [(y, out), (state, expected)],
        {"lower_bound": None},
    )


@call
def kda_materialize():
    state, parts = states(), ring(True)
    expected = state.double()
    expected[3] = folded(state, *parts, 3, [17, 18, 0, 1])
    return Call(
        fm.materialize_ssm_state,
        (state, *parts, ints(0, 0, 0, 17, 0, 0), ints(0, 0, 0, 4, 0, 0), None, 3, ints(3)),
        lambda _: [(state, expected)],
    )


@call
def norm_then_gate():
    x, z, weight = normal(5, DIM), normal(5, DIM), normal(DIM)
    expected = normed(x, weight) * silu(z.double())
    return Call(fm.rms_norm_gated, (x, weight, None, z, 1e-5), lambda y: [(y, expected)])
