//! No output depends on a later token.

use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::{DType, Tier};

use super::{SMALL, part, run, verified};
use crate::support::{TIERS, sm, stream_of};

#[test]
fn earlier_tokens_keep_their_bits_whatever_a_later_one_holds() {
    let inputs: [fn(&mut Case) -> &mut HostTensor; 4] =
        [|case| &mut case.x, |case| &mut case.b, |case| &mut case.c, |case| &mut case.dt];
    let (tuned, odd, wide) = (Tier::Tuned, Model::new(1, 80, 64, 1), Model::new(1, 16, 256, 1));
    let usual = [SMALL, odd, wide]
        .into_iter()
        .flat_map(|model| TIERS.map(|tier| (model, tier, sm(), DType::BF16)));
    let small = Model::new(1, 16, 64, 1);
    for (model, tier, sm, dtype) in usual.chain([
        (small, tuned, 90, DType::F16),
        (small, tuned, 86, DType::BF16),
        (small, tuned, 86, DType::F16),
    ]) {
        let run =
            |case: &Case| case.run(&stream_of(sm), Placement::default(), Some(tier)).unwrap().out;
        let clean = Case::random(model, &[100], 0, 0).cast(dtype);
        let expected = run(&clean);
        for (input, (token, bad)) in inputs.iter().flat_map(|input| {
            [(1, f32::NAN), (41, f32::INFINITY), (63, f32::NAN), (88, -3e38)]
                .map(|place| (input, place))
        }) {
            let mut case = clean.clone();
            let input = input(&mut case);
            input.set((token + 1) * input.len() / 100 - 1, bad);
            assert_eq!(run(&case).rows(0..token), expected.rows(0..token), "{tier:?}, {token}");
        }
    }
}

#[test]
fn a_nan_in_x_spoils_its_own_column_from_its_own_token_on() {
    let mut case = Case {
        snapshots: Some(vec![vec![(1, 1)]]),
        state_indices: vec![0],
        ..Case::random(SMALL, &[70], 1, 0)
    };
    for (token, column) in [(1, 5), (20, 64 + 62), (33, 5), (34, 9)] {
        case.x.set(token * 128 + column, f32::NAN);
    }
    for outcome in verified(&case) {
        assert!(outcome.pool.rows(1..2).to_f32().iter().all(|value| value.is_finite()));
    }
}

#[test]
fn a_row_that_continues_from_a_snapshot_has_the_bits_of_the_one_that_took_it() {
    let case = Case {
        snapshots: Some(vec![vec![(48, 1)]]),
        state_indices: vec![0],
        ..Case::random(SMALL, &[400], 1, 0)
    };
    for (tier, whole) in TIERS.into_iter().zip(verified(&case)) {
        let rest = Case {
            snapshots: None,
            state_indices: vec![1],
            pool: whole.pool.clone(),
            ..part(&case, 0, 48..400)
        };
        assert_eq!(run(&rest, tier).out, whole.out.rows(48..400));
    }
}
