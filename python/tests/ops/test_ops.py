"""Each function, in each way that PyTorch can run it."""

import inspect
import statistics
import time

import pytest
import torch
from calls import CALLS, SLOTS, Scan, build, ints, ring, states
from torch.utils._python_dispatch import TorchDispatchMode

import ferromamba as fm
from ferromamba._reference import TOLERANCE, error

each_call = pytest.mark.parametrize("name", CALLS)


class Recorder(TorchDispatchMode):
    """Keeps our ops' calls, in place of running them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ferromamba":
            return self.calls.append((op, args))
        return op(*args, **kwargs or {})


def ops_of(call):
    with Recorder() as recorder:
        call.run()
    return recorder.calls


def test_the_calls_cover_every_function_and_op(device):
    calls = [build(name, device) for name in CALLS]
    functions = {name for name in fm.__all__ if inspect.isfunction(getattr(fm, name))}
    assert functions - {call.function.__name__ for call in calls} == {"synchronize", "warm_up"}
    used = {op.__name__.partition(".")[0] for call in calls for op, _ in ops_of(call)}
    assert used == {schema.partition("(")[0] for schema in fm._native.SCHEMAS}


@each_call
def test_eager(name, device):
    call, before = build(name, device), fm.kernel_counts()
    call.check(call.run())
    assert fm.kernel_counts() != before


@each_call
def test_opcheck(name, device, monkeypatch):
    # It finds what an op changed with allclose, which PyTorch does not have for FP8.
    close = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **how: close(a.double(), b.double(), **how))
    for op, args in ops_of(build(name, device)):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@each_call
def test_compiled(name, device):
    call = build(name, device)
    torch.compiler.reset()
    call.check(call.run(torch.compile(call.function, fullgraph=True)))


@each_call
def test_compiled_for_any_size(name, device):
    call = build(name, device)
    torch.compiler.reset()
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, backend="aot_eager")
    call.check(call.run(compiled))


def test_recoverssm_is_a_replay_on_empty_rings_and_then_a_fold(device):
    with torch.device(device):
        scan, state, parts = Scan(4), states(), ring(8)
        zeros, kept, slots, bounds = ints(*[0] * SLOTS), ints(0, 3, 0, 0, 0, 0), ints(1), ints(0, 4)
    before, out = state.clone(), torch.empty_like(scan.x)
    expected, after = scan.expect(state[1:2], [0, 4])
    fm.selective_state_update_replayssm_spec(
        *(state, *parts, zeros, zeros, *scan.plain(), out, bounds, 4, slots), **scan.options()
    )
    assert torch.equal(state, before)
    fm.materialize_ssm_state(state, *parts, zeros, kept, scan.A, 4, slots)
    assert max(error(out, expected), error(state[1], after[2])) <= TOLERANCE


@pytest.mark.gpu
@each_call
def test_captured(name, device):
    build(name, device).run()
    call, graph = build(name, device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.run()
    graph.replay()
    call.check(result)


@pytest.mark.gpu
def test_work_follows_the_current_stream(device):
    call, stream = build("norm", device), torch.cuda.Stream()
    call.run()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        # On any other stream, the norm would come before its input changed.
        torch.cuda._sleep(10**8)
        call.args[1].neg_()
        call.check(call.run())


@pytest.mark.gpu
@pytest.mark.timing
@pytest.mark.parametrize(
    "name",
    [
        *("prefill_into_slots", "step_into_other_slots", "replay_on_a_linear_ring"),
        *("replay_on_a_circular_ring", "conv_of_prompts", "conv_step_in_place", "gated_norm"),
        *("quantize_groups", "norm_into_groups", "fp8_linear", "block_scaled_product"),
    ],
)
def test_a_call_costs_the_host_under_15_microseconds(name, device):
    call, times = build(name, device), []
    for _ in range(20):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call.run()
        times.append((time.perf_counter() - start) * 1e4)
    print(f"{name}: {statistics.median(times):.1f} us")
    assert statistics.median(times) < 15
