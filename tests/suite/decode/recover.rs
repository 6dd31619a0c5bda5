//! RecoverSSM's verify, commit and post-process.

use ferromamba::harness::states::STATE_TYPES;
use ferromamba::ssd::{Align, Blocks, Commit, VerifiedRows};
use ferromamba::{DType, Error, Fault, Tensor, Tier};

use super::rig::Rig;
use super::{ODD, SMALL, config, vector};
use crate::support::{TIERS, stream};

#[test]
fn every_count_commits_that_prefix_in_every_layer_and_state_type() {
    for (dtype, tier) in STATE_TYPES.into_iter().flat_map(|dtype| TIERS.map(|tier| (dtype, tier))) {
        let model = if tier == Tier::Tuned { SMALL } else { ODD };
        let mut rig =
            Rig::new(stream(), model, &config(model, 2, 7, dtype), Some(tier)).with_records(8, 4);
        rig.step(&[(6, 4), (0, 4), (-1, 4), (1, 4), (2, 4), (3, 4), (4, 2), (5, 0)], false);
        rig.commit(&[[6, 0], [0, 1], [-1, 2], [1, 2], [2, 4], [3, -1], [4, 3], [5, 1]]);
    }
}

#[test]
fn a_row_that_became_padding_leaves_no_records_from_before() {
    for tier in TIERS {
        let mut rig = Rig::new(stream(), SMALL, &config(SMALL, 1, 2, DType::F32), Some(tier))
            .with_records(2, 2);
        rig.step(&[(0, 2), (1, 2)], false);
        rig.commit(&[[0, 2], [1, 2]]);
        rig.step(&[(0, 0), (-1, 2)], false);
        rig.commit(&[[0, 2], [1, 0]]);
    }
}

#[test]
fn align_mode_stores_the_last_state_and_the_boundarys() {
    // Tokens before and accepted, the source's column, and each `[column, count]` that is stored.
    let cases: [(i32, i32, i32, &[[i32; 2]]); 8] = [
        (8188, 4, 3, &[[3, 4]]),
        (8190, 4, 3, &[[4, 4], [3, 2]]),
        (8190, 4, 4, &[[4, 4], [3, 2]]),
        (8180, 4, 3, &[[3, 4]]),
        (8192, 1, 3, &[[4, 1]]),
        (2047, 1, 0, &[[0, 1]]),
        (8190, 0, 3, &[]),
        (20_000, 2, 4, &[[4, 2]]),
    ];
    for tier in TIERS {
        let model = if tier == Tier::Tuned { SMALL } else { ODD };
        let mut rig = Rig::new(stream(), model, &config(model, 2, 5, DType::BF16), Some(tier))
            .with_records(1, 4);
        // The row is request 1, whose column `j` is slot `j`.
        let table =
            Tensor::from_slice(&rig.stream, &[2, 5], &[-1, -1, -1, -1, -1, 0, 1, 2, 3, 4]).unwrap();
        for (computed, count, source, stores) in cases {
            rig.step(&[(source, 4)], false);
            let [slots, requests, computed, counts] =
                [&[source][..], &[1], &[0, computed], &[4, count]]
                    .map(|all| vector(&rig.stream, all));
            let blocks =
                Blocks { table: table.view(), computed: computed.view(), block_size: 2048 };
            let rows =
                VerifiedRows::new(slots.view()).request_indices(requests.view()).aligned(blocks);
            let op = Commit::new(
                &mut rig.cache,
                rig.records.as_ref().unwrap(),
                rig.a.view(),
                rows,
                counts.view(),
            );
            op.tier(tier).plan(&rig.stream).unwrap().launch().unwrap();
            rig.expect_folds(
                &stores.iter().map(|&[slot, count]| [source, slot, count]).collect::<Vec<_>>(),
            );
        }
    }
}

#[test]
fn a_padding_boundary_drops_only_that_store_and_a_bad_one_the_row() {
    let mut rig =
        Rig::new(stream(), SMALL, &config(SMALL, 1, 2, DType::F32), None).with_records(1, 4);
    for (first_block, stores) in [(9, &[][..]), (-1, &[[0, 1, 4]])] {
        rig.step(&[(0, 4)], false);
        let table = Tensor::from_slice(&rig.stream, &[1, 2], &[first_block, 1]).unwrap();
        let [slots, computed, counts] = [0, 6, 4].map(|value| vector(&rig.stream, &[value]));
        let rows = VerifiedRows::new(slots.view()).aligned(Blocks {
            table: table.view(),
            computed: computed.view(),
            block_size: 8,
        });
        let op = Commit::new(
            &mut rig.cache,
            rig.records.as_ref().unwrap(),
            rig.a.view(),
            rows,
            counts.view(),
        );
        op.plan(&rig.stream).unwrap().launch().unwrap();
        let is_skipped = matches!(
            rig.stream.synchronize(),
            Err(Error::SkippedRow { fault: Fault::SlotOutOfRange, .. })
        );
        assert_eq!(is_skipped, stores.is_empty());
        rig.expect_folds(stores);
    }
}

#[test]
fn the_post_process_takes_counts_unclamped_and_skips_unmapped_rows() {
    let stream = stream();
    let table = Tensor::zeros(&stream, DType::I32, &[5, 4]).unwrap();
    let [slots, computed, counts, mapping] =
        [[0; 5], [15, 15, 0, 60, 3], [1, 2, 0, 90, 1], [3, 0, 1, 2, -1]]
            .map(|all| vector(&stream, &all));
    let [mut columns, mut accepted] = [(); 2].map(|()| vector(&stream, &[7; 5]));
    let rows = VerifiedRows::new(slots.view()).aligned(Blocks {
        table: table.view(),
        computed: computed.view(),
        block_size: 16,
    });
    Align::new(rows, counts.view(), mapping.view(), columns.view_mut(), accepted.view_mut())
        .plan(&stream)
        .unwrap()
        .launch()
        .unwrap();
    assert_eq!(columns.view().to_vec::<i32>(&stream).unwrap(), [1, 0, 3, 0, 7]);
    assert_eq!(accepted.view().to_vec::<i32>(&stream).unwrap(), [1, 1, 1, 1, 7]);

    let mapping = vector(&stream, &[0, 5, 1, 2, 3]);
    Align::new(rows, counts.view(), mapping.view(), columns.view_mut(), accepted.view_mut())
        .plan(&stream)
        .unwrap()
        .launch()
        .unwrap();
    assert!(matches!(
        stream.synchronize(),
        Err(Error::SkippedRow { row: 1, fault: Fault::IndexOutOfRange, .. })
    ));
}

#[test]
fn rows_of_sixteen_tokens_commit_eleven_and_all() {
    for tier in TIERS {
        let config = config(SMALL, 1, 3, DType::F32);
        let mut rig = Rig::new(stream(), SMALL, &config, Some(tier)).with_records(3, 16);
        for short in [5, 9] {
            rig.step(&[(0, 16), (1, 16), (2, short)], false);
            rig.commit(&[[0, 11], [1, 16], [2, 16]]);
        }
    }
}
