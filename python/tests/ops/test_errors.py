"""Bad arguments are refused by name, and bad rows are reported."""

import inspect

import pytest
import torch
from calls import CALLS, build

import ferromamba as fm


def arguments_of(call):
    return inspect.signature(call.function).bind(*call.args, **call.kwargs).arguments


def changed(name, device, argument, change):
    call = build(name, device)
    arguments = arguments_of(call)
    arguments[argument] = change(arguments.get(argument))
    return lambda: call.function(**arguments)


@pytest.mark.parametrize(
    "change",
    [torch.Tensor.double, lambda t: t[None, None].expand(2, 2, *t.shape)],
    ids=["type", "axes"],
)
@pytest.mark.parametrize("name", CALLS)
def test_any_wrong_tensor_is_named(name, change, device):
    arguments = arguments_of(build(name, device))
    tensors = [key for key, value in arguments.items() if torch.is_tensor(value)]
    # They only choose among results, or are copied, so PyTorch takes any that make sense.
    not_ours = {"bc_pre", "cu_chunk_seqlens", "last_chunk_indices", "seq_idx", "initial_states"}
    wrong = {}
    for argument in set(tensors) - not_ours:
        try:
            fm.declined(changed(name, device, argument, change))
            wrong[argument] = "accepted"
        except ValueError as error:
            # Of two shapes that disagree, either may be blamed.
            blamed = [argument] if change is torch.Tensor.double else tensors
            if not any(str(error).startswith(f"`{key}`") for key in blamed):
                wrong[argument] = str(error)
        except Exception as error:
            wrong[argument] = repr(error)
    assert not wrong


@pytest.mark.parametrize(
    ("name", "argument", "change"),
    [
        ("step_into_other_slots", "A", torch.Tensor.contiguous),
        ("step_into_other_slots", "dt", torch.Tensor.contiguous),
        ("step_with_drafts", "dst_state_batch_indices", torch.clone),
        ("step_with_drafts", "cu_seqlens", lambda _: None),
        ("replay_on_a_linear_ring", "max_cache_len", lambda _: 8),
        ("conv_of_prompts", "activation", lambda _: "gelu"),
        ("conv_of_prompts", "pad_slot_id", lambda _: 2),
        ("norm_then_gate", "group_size", lambda _: 64),
        ("quantize_groups", "eps", lambda _: 1e-3),
        ("quantize_groups", "group_size", lambda _: 0),
        ("quantize_groups", "dtype", lambda _: torch.int8),
        ("block_scaled_product", "block_size", lambda _: [64, 64]),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(name, argument, change, device):
    with pytest.raises(ValueError, match=f"^`{argument}` must"):
        changed(name, device, argument, change)()


def test_an_output_may_not_be_another_argument(device):
    x = torch.ones(4, 4, device=device).bfloat16()
    with pytest.raises(ValueError, match="`residual` must not share its memory with `input`"):
        fm.fused_add_rms_norm(x, x, None, 1e-5)


def test_a_slot_out_of_range_is_reported_once_and_the_other_rows_run(device):
    call = build("step_into_other_slots", device)
    call.kwargs["state_batch_indices"][1] = 99
    (found, expected), _ = call.pairs(call.run())
    with pytest.raises(fm.SkippedRowError, match="row 1"):
        fm.synchronize()
    fm.synchronize()
    assert fm._reference.error(found[:1], expected[:1]) <= call.tolerance


def test_declined_gives_the_reason_and_launches_nothing(device):
    call, before = build("prefill_into_slots", device), fm.kernel_counts()
    assert fm.declined(call.run) is None
    x, dt, A, B, C, *rest = call.args
    call.args = x.mT.contiguous().mT, dt, A, B, C, *rest
    assert "`x`" in fm.declined(call.run)
    assert fm.kernel_counts() == before


@pytest.mark.gpu
def test_tensors_must_share_a_device(device):
    with pytest.raises(ValueError, match="`weight` must be on cuda:0, as `out` is"):
        changed("norm", device, "weight", torch.Tensor.cpu)()
