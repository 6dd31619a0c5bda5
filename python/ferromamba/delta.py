"""The gated delta rule. Gates come before any activation, and KDA's have an axis more than GDN's."""

from torch import Tensor, bfloat16, float16

from ._runtime import NULL_BLOCK_ID, dense_like, ops, renamed, require


def delta_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    state: Tensor,
    state_indices: Tensor,
    has_initial_states: Tensor,
    *,
    lower_bound: float | None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    state_scale: Tensor | None = None,
    snapshots: tuple[Tensor, Tensor, Tensor] | None = None,
    batch_invariant: bool = True,
    null_block_id: int = NULL_BLOCK_ID,
    out: Tensor | None = None,
) -> Tensor:
    """Runs packed sequences from and to their slots, as `ssd_prefill` does.

    With `batch_invariant` off, a few long prompts are cut up so that they fill the card.
    """
    out = dense_like(v) if out is None else out
    ops.delta_prefill(
        *(q, k, v, gate, beta, A_log, dt_bias, lower_bound, beta_scale, scale),
        *(state, state_scale, state_indices, null_block_id, cu_seqlens, out, has_initial_states),
        *(snapshots or (None, None, None)),
        batch_invariant,
    )
    return out


def delta_replay(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    state: Tensor,
    state_indices: Tensor,
    x_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    ring_start: Tensor,
    num_live: Tensor,
    max_seqlen: int,
    *,
    lower_bound: float | None,
    beta_scale: float = 1.0,
    scale: float | None = None,
    state_scale: Tensor | None = None,
    null_block_id: int = NULL_BLOCK_ID,
    out: Tensor | None = None,
) -> Tensor:
    """ReplaySSM's step on circular rings of corrections, keys and gates. It moves no cursor."""
    out = dense_like(v) if out is None else out
    ops.delta_replay(
        *(q, k, v, gate, beta, A_log, dt_bias, lower_bound, beta_scale, scale),
        *(state, state_scale, state_indices, null_block_id, cu_seqlens, out),
        *(x_cache, k_cache, g_cache, ring_start, num_live, max_seqlen),
    )
    return out


def _step(names: tuple[str, str, str], *arguments: object) -> None:
    """`names` are the caller's for the gate, for beta and for the slots."""
    try:
        ops.delta_step(*arguments)
    except ValueError as error:
        raise renamed(error, gate=names[0], beta=names[1], state_indices=names[2]) from None


def _tokens(name: str, batched: Tensor) -> Tensor:
    require(batched.dim() > 1 and len(batched) == 1, name, "be a batch of one", batched.shape)
    return batched[0]


def _split(mixed_qkv: Tensor, state: Tensor) -> list[Tensor]:
    require(mixed_qkv.dtype in (bfloat16, float16), "mixed_qkv", "be bf16 or f16", mixed_qkv.dtype)
    require(state.dim() == 4, "initial_state", "have 4 axes", state.shape)
    (_, heads, value_dim, key_dim), shape = state.shape, mixed_qkv.shape
    keys = (shape[-1] - heads * value_dim) // 2
    fits = len(shape) == 2 and keys > 0 and (shape[-1] - heads * value_dim) % (2 * key_dim) == 0
    require(fits, "mixed_qkv", "have each token's q, k and v, for these states", shape)
    parts = mixed_qkv.split_with_sizes([keys, keys, heads * value_dim], 1)
    sizes = key_dim, key_dim, value_dim
    return [
        part.view(len(part), part.shape[1] // size, size)
        for part, size in zip(parts, sizes, strict=True)
    ]


def _by_key(dt_bias: Tensor | None, gate: Tensor) -> Tensor:
    """KDA's bias, which vLLM keeps flat."""
    if dt_bias is None:
        return gate.new_zeros(gate.shape[1:])
    fits = dt_bias.numel() == gate.shape[1:].numel()
    require(fits, "dt_bias", "have a value for each of a token's gates", dt_bias.shape)
    return dt_bias.view(gate.shape[1:])


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """GDN's plain step, or with a slot for each token its speculative one."""
    require(beta == 1 and threshold == 20, "beta", "be 1, and `threshold` 20", (beta, threshold))
    require(use_qk_l2norm_in_kernel, "use_qk_l2norm_in_kernel", "be True", False)
    require(inplace_final_state, "inplace_final_state", "be True", False)
    require(not is_kda, "is_kda", "be False: KDA has `fused_recurrent_kda`", True)
    if initial_state is None or ssm_state_indices is None or cu_seqlens is None:
        raise ValueError("`initial_state`, `ssm_state_indices` and `cu_seqlens` must be given")
    out = dense_like(v)
    _step(
        ("a", "b", "ssm_state_indices"),
        *(_tokens("q", q), _tokens("k", k), _tokens("v", v), a.flatten(0, -2), b.flatten(0, -2)),
        *(A_log, dt_bias, None, beta_scale, scale, initial_state, ssm_state_indices, NULL_BLOCK_ID),
        *(cu_seqlens, out[0], _accepted(num_accepted_tokens, ssm_state_indices)),
    )
    return out, initial_state


def _accepted(counts: Tensor | None, slots: Tensor) -> Tensor | None:
    """vLLM stores each token's state in its own column, with these counts or without."""
    return slots.new_ones(len(slots)) if counts is None and slots.dim() == 2 else counts


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """GDN's plain step of one token a row, from the conv's output."""
    require(use_qk_l2norm_in_kernel, "use_qk_l2norm_in_kernel", "be True", False)
    require(out.dim() == 4, "out", "have the shape [batch, 1, heads, value_dim]", out.shape)
    _step(
        ("a", "b", "ssm_state_indices"),
        *(*_split(mixed_qkv, initial_state), a, b, A_log, dt_bias, None, 1.0, scale),
        *(initial_state, ssm_state_indices, NULL_BLOCK_ID, None, out.squeeze(1), None),
    )
    return out, initial_state


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    out: Tensor | None = None,
    fuse_gate: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """KDA's plain step, or with a slot for each token its speculative one."""
    out, gate = dense_like(v) if out is None else out, _tokens("raw_g", raw_g)
    _step(
        ("raw_g", "raw_beta", "ssm_state_indices"),
        *(_tokens("q", q), _tokens("k", k), _tokens("v", v), gate, _tokens("raw_beta", raw_beta)),
        *(A_log, _by_key(dt_bias, gate), lower_bound, 1.0, None),
        *(initial_state, ssm_state_indices, NULL_BLOCK_ID, cu_seqlens, _tokens("out", out)),
        _accepted(num_accepted_tokens, ssm_state_indices),
    )
    return out, initial_state


def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    state_indices: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """KDA's plain step of one token a row, from the conv's output."""
    (q, k, v), gate = _split(mixed_qkv, initial_state), _tokens("raw_g", raw_g)
    out = dense_like(v)[None] if out is None else out
    _step(
        ("raw_g", "raw_beta", "state_indices"),
        *(q, k, v, gate, _tokens("raw_beta", raw_beta), A_log, _by_key(dt_bias, gate)),
        *(lower_bound, 1.0, scale, initial_state, state_indices, NULL_BLOCK_ID),
        *(None, _tokens("out", out), None),
    )
    return out, initial_state
