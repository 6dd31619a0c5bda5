//! Long prompts on few heads, with a workspace.

use ferromamba::delta::Prefill;
use ferromamba::harness::HostTensor;
use ferromamba::harness::delta::Case;
use ferromamba::harness::ssd::Model;
use ferromamba::ssd::{Batch, Snapshots};
use ferromamba::{Card, DType, Fault};

use super::rig::{Rig, gates, is_zero};
use crate::support::{faults, stream_on, vector};

/// So little is forgotten or written that every output depends on the first state.
fn with_long_memory(case: &Case) -> Case {
    let lowered =
        |all: &HostTensor| HostTensor::from_fn(all.dtype, &all.shape, |i| all.get(i) - 3.0);
    let gate = HostTensor::from_fn(case.gate.dtype, &case.gate.shape, |i| case.gate.get(i) - 8.0);
    Case { gate, beta: lowered(&case.beta), ..case.clone() }
}

fn rig(case: &Case, slots: usize, dtype: DType) -> Rig {
    let states = Rig::new(&case.cache_config(slots)).before.values();
    let stream = stream_on(Card::sm(90).unwrap().multiprocessors(24));
    Rig::on(stream, &case.cache_config(slots).dtype(dtype), &states)
}

/// Continues in place from each slot, and gives the outputs and how many kernels ran. Slot 9 is out of range.
fn run(rig: &mut Rig, case: &Case, tables: [&[i32]; 5], matrices: usize) -> (HostTensor, usize) {
    let stream = &rig.stream;
    let flags = HostTensor::vector(&vec![1u8; tables[1].len()]).upload(stream).unwrap();
    let bad_rows = Vec::from_iter(
        tables[1].iter().position(|&slot| slot == 9).map(|row| (row, Fault::SlotOutOfRange)),
    );
    let tables = tables.map(|values| vector(stream, values));
    let [cu_seqlens, state_indices, cu_snapshots, offsets, slots] =
        tables.each_ref().map(|table| table.view());
    let bytes = Prefill::workspace_bytes(stream.device()).min(matrices << 16);
    let mut workspace = HostTensor::poisoned(DType::U8, &[bytes]).upload(stream).unwrap();
    let mut operands = case.upload(stream).unwrap();
    let op = operands
        .prefill(Batch { cu_seqlens, state_indices }, rig.cache.layer_mut(0).unwrap())
        .unwrap();
    let op =
        op.has_initial_states(flags.view()).snapshots(Snapshots { cu_snapshots, offsets, slots });
    let plan = op.workspace(workspace.view_mut()).plan(stream).unwrap();
    let kernels = plan.kernels().count();
    plan.launch().unwrap();
    assert_eq!(faults(stream), bad_rows);
    (operands.out(stream).unwrap(), kernels)
}

#[test]
fn a_long_prompt_and_its_snapshots_match_the_reference() {
    let cases = gates(Model::new(1, 128, 128, 1), 2403);
    for (case, dtype) in cases.iter().map(with_long_memory).zip([DType::F32, DType::I8]) {
        let mut rig = rig(&case, 4, dtype);
        let tables = [&[0, 2403][..], &[0], &[0, 4], &[900, 21, 640, 2403], &[-1, 1, 2, 3]];
        let (out, kernels) = run(&mut rig, &case, tables, usize::from(u8::MAX));
        assert_eq!(kernels, 3);
        for (tokens, slot) in [(2403, 0), (21, 1), (640, 2), (2403, 3)] {
            rig.assert_right(&case, &out, 0..tokens, [0, slot]);
        }
    }
}

#[test]
fn short_empty_and_bad_rows_may_be_beside_a_long_one() {
    let case = with_long_memory(&gates(Model::new(1, 128, 128, 1), 12800)[0]);
    let mut rig = rig(&case, 4, DType::F32);
    let tables = [&[0, 20, 20, 30, 1030][..], &[0, 1, 9, 2], &[0, 1, 1, 1, 1], &[10], &[3]];
    let (out, kernels) = run(&mut rig, &case, tables, 20);
    assert_eq!(kernels, 3);
    for (tokens, slots) in [(0..20, [0, 0]), (0..10, [0, 3]), (30..1030, [2, 2])] {
        rig.assert_right(&case, &out, tokens, slots);
    }
    assert_eq!(rig.pool().slot(1), rig.before.slot(1));
    assert!(is_zero(&out.rows(20..30)) && is_zero(&out.rows(1030..12800)));
}

#[test]
fn a_workspace_that_is_too_small_leaves_a_prompt_whole() {
    let case = &gates(Model::new(1, 128, 128, 1), 5000)[0];
    let mut rig = rig(case, 1, DType::F32);
    let (out, kernels) = run(&mut rig, case, [&[0, 40], &[0], &[0, 0], &[1], &[0]], 2);
    assert_eq!(kernels, 1);
    rig.assert_right(case, &out, 0..40, [0, 0]);
}
