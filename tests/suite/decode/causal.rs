//! A rejected draft leaves no trace, whatever it holds.

use ferromamba::DType;
use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Placement};

use super::rig::Rig;
use super::{SMALL, TUNED, config, with_ring};
use crate::support::{TIERS, stream};

/// Runs `len` tokens, of which `kept` are accepted. Gives their outputs, and the slot after one more step.
fn keep(mut rig: Rig, [len, kept]: [usize; 2], edit: impl Fn(&mut Case)) -> (HostTensor, Vec<u8>) {
    let mut case = rig.case(0, &[(0, len)]);
    edit(&mut case);
    let mut operands = case.upload_operands(&rig.stream, Placement::default()).unwrap();
    let op = match &mut rig.records {
        Some(records) => operands.verify(rig.cache.layer(0).unwrap(), records),
        None => operands.replay(rig.cache.layer_mut(0).unwrap()),
    };
    op.unwrap().tokens(len).tier(rig.tier.unwrap()).plan(&rig.stream).unwrap().launch().unwrap();
    rig.expect_pending(0, &case, kept);
    if rig.records.is_some() {
        rig.commit(&[[0, kept as i32]])
    } else {
        rig.accept(&[[0, kept as i32]])
    }
    rig.step(&[(0, 1)], false);
    (operands.out(&rig.stream).unwrap().rows(0..kept), rig.export(&[0]))
}

#[test]
fn kept_tokens_and_the_slot_have_the_same_bits_after_a_draft_that_is_not_finite() {
    let inputs: [fn(&mut Case) -> &mut HostTensor; 4] =
        [|case| &mut case.x, |case| &mut case.b, |case| &mut case.c, |case| &mut case.dt];
    for (tier, replays) in TIERS.into_iter().flat_map(|tier| [(tier, true), (tier, false)]) {
        let rig = || match replays {
            true => {
                Rig::new(stream(), SMALL, &with_ring(SMALL, 1, DType::F32, [16, 16]), Some(tier))
            }
            false => Rig::new(stream(), SMALL, &config(SMALL, 1, 1, DType::F32), Some(tier))
                .with_records(1, 16),
        };
        for (counts @ [len, kept], bad) in
            [([2, 1], f32::NAN), ([8, 6], f32::INFINITY), ([16, 11], f32::NAN)]
        {
            let clean = keep(rig(), counts, |_| {});
            for input in inputs {
                let spoil = |case: &mut Case| {
                    let all = input(case);
                    all.set((kept + 1) * all.len() / len - 1, bad)
                };
                assert!(keep(rig(), counts, spoil) == clean, "{tier:?}, {counts:?}");
            }
        }
    }
}

#[test]
fn a_nan_in_x_spoils_its_own_column_from_its_own_token_on() {
    for tier in TIERS {
        let mut rig =
            Rig::new(stream(), SMALL, &with_ring(SMALL, 1, DType::F32, [8, 8]), Some(tier));
        rig.edit = |case| [64 + 3, 4 * 64 + 50].into_iter().for_each(|at| case.x.set(at, f32::NAN));
        rig.step(&[(0, 7)], false);
    }
}

#[test]
fn a_rate_of_minus_infinity_forgets_at_once_in_every_form() {
    for tier in TIERS {
        let plain = || Rig::new(stream(), TUNED, &config(TUNED, 1, 1, DType::F32), Some(tier));
        let replay =
            Rig::new(stream(), TUNED, &with_ring(TUNED, 1, DType::F32, [4, 3]), Some(tier));
        for mut rig in [plain(), plain().with_records(1, 3), replay] {
            rig.a.view_mut().copy_from_slice(&rig.stream, &[f32::NEG_INFINITY; 4]).unwrap();
            for _ in 0..3 {
                rig.step(&[(0, 3)], rig.cache.config().replay.is_some());
                if rig.records.is_some() {
                    rig.commit(&[[0, 2]]);
                }
            }
            rig.prefill(&[(0, 2)], true);
        }
    }
}
