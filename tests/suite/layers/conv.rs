//! The causal convolution.

use ferromamba::cache::{ConvConfig, ReplayConfig, StateCache};
use ferromamba::harness::conv::{ConvCase, download_pool};
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::{HostTensor, Random};
use ferromamba::ssd::{Accept, Blocks, Commit, Materialize, Records, Snapshots, VerifiedRows};
use ferromamba::{DType, Error, Fault, Tensor, Tier};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{TIERS, assert_invalid, cases, seeded_stream, stream, vector};

/// A kernel, a state that it takes, and a margin that keeps rows as aligned as it needs.
fn kernels() -> impl Strategy<Value = (Tier, ConvConfig, usize)> {
    let tuned = (1..40usize, 2..=4usize, select(&[0, 2, 8]))
        .prop_map(|(units, width, margin)| (Tier::Tuned, 8 * units, width, margin));
    let general = (1..70usize, 2..=8usize, 0..3usize)
        .prop_map(|(channels, width, margin)| (Tier::General, channels, width, margin));
    (prop_oneof![tuned, general], select(&[DType::BF16, DType::F16])).prop_map(
        |((tier, channels, width, margin), dtype)| {
            (tier, ConvConfig::new(channels, width).dtype(dtype).max_tokens(16), margin)
        },
    )
}

/// Makes some rows padding and some start afresh, varies the filter, and leaves the buffer's end unused.
fn varied(config: &ConvConfig, lengths: &[usize], seed: u64) -> ConvCase {
    let mut case = ConvCase::random(config, &[lengths, &[seed as usize % 20]].concat(), 1, seed);
    case.cu_seqlens.pop();
    case.state_indices.pop();
    case.has_initial_states.pop();
    for (row, choice) in
        Random::new(seed).permutation(lengths.len() + 2).into_iter().take(lengths.len()).enumerate()
    {
        case.has_initial_states[row] = u8::from(choice % 3 != 1);
        case.state_indices[row] = if choice % 5 == 4 { -1 } else { case.state_indices[row] };
    }
    case.silu = !seed.is_multiple_of(4);
    case.bias = case.bias.filter(|_| !seed.is_multiple_of(3));
    case.weight = case.weight.cast(if seed.is_multiple_of(5) { DType::F32 } else { config.dtype });
    case
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn prefill_matches_the_definition((tier, config, margin) in kernels(), lengths in prop::collection::vec(prop_oneof![0..5usize, 0..50usize], 0..40), seed: u64) {
        let (stream, case) = (seeded_stream(seed), varied(&config, &lengths, seed));
        let (mut cache, mut call) = (case.upload_pool(&stream, &case.cache_config()).unwrap(), case.upload(&stream, margin).unwrap());
        call.prefill(cache.layer_mut(0).unwrap()).unwrap().tier(tier).plan(&stream).unwrap().launch().unwrap();
        case.verify_outputs(&call.out(&stream).unwrap(), 1).unwrap();
        prop_assert_eq!(download_pool(&stream, &cache, 0).unwrap(), case.pool_after(case.live_rows()));
    }

    #[test]
    fn decode_matches_it_too_and_speculation_leaves_the_history((tier, config, margin) in kernels(), lengths in prop::collection::vec(0..=16usize, 0..6), speculative: bool, seed: u64) {
        let (stream, mut case) = (seeded_stream(seed), varied(&config, &lengths, seed));
        case.has_initial_states.fill(1);
        let (mut cache, mut call) = (case.upload_pool(&stream, &case.cache_config()).unwrap(), case.upload(&stream, margin).unwrap());
        let op = call.update(cache.layer_mut(0).unwrap(), Some(16)).unwrap();
        op.speculative(speculative).tier(tier).plan(&stream).unwrap().launch().unwrap();
        case.verify_outputs(&call.out(&stream).unwrap(), 1).unwrap();
        let expected = if speculative { with_pending(&case) } else { case.pool_after(case.live_rows()) };
        prop_assert_eq!(download_pool(&stream, &cache, 0).unwrap(), expected);
    }
}

#[test]
fn single_tokens_get_their_own_kernel_with_the_same_rules() {
    for dtype in [DType::BF16, DType::F16] {
        let (stream, config) = (stream(), ConvConfig::new(264, 4).dtype(dtype));
        let mut case = ConvCase::random(&config, &[1; 5], 1, 0);
        case.state_indices[1] = -1;
        let mut bad = case.clone();
        (case.state_indices[3], bad.state_indices[3]) = (-1, 99);
        let (mut cache, mut call) = (
            case.upload_pool(&stream, &case.cache_config()).unwrap(),
            bad.upload(&stream, 8).unwrap(),
        );
        let plan = call.update(cache.layer_mut(0).unwrap(), None).unwrap().plan(&stream).unwrap();
        assert_eq!(plan.kernels().collect::<Vec<_>>(), ["conv_step"]);
        plan.launch().unwrap();
        let error = stream.synchronize().unwrap_err();
        assert!(
            matches!(error, Error::SkippedRow { row: 3, fault: Fault::SlotOutOfRange, .. }),
            "{error}"
        );
        case.verify_outputs(&call.out(&stream).unwrap(), 1).unwrap();
        assert_eq!(download_pool(&stream, &cache, 0).unwrap(), case.pool_after(case.live_rows()));
    }
}

/// The pool after a speculative step.
fn with_pending(case: &ConvCase) -> HostTensor {
    let mut pool = case.pool.clone();
    for (row, _, slot) in case.live_rows() {
        let inputs = case.inputs_of(row).bytes;
        pool.row_mut(slot as usize)[..inputs.len()].copy_from_slice(&inputs);
    }
    pool
}

#[test]
fn snapshots_and_destinations_get_their_histories_and_nan_stays_in_its_sequence() {
    let stream = stream();
    for (tier, width) in TIERS.into_iter().flat_map(|tier| [(tier, 2), (tier, 4)]) {
        let mut case = ConvCase {
            state_indices: vec![0, 0, 1],
            has_initial_states: vec![1, 1, 0],
            ..ConvCase::random(&ConvConfig::new(16, width), &[40, 2, 20], 5, 0)
        };
        case.x.row_mut(41).fill(0xff);
        case.pool.row_mut(1).fill(0xff);
        let (mut cache, mut call) = (
            case.upload_pool(&stream, &case.cache_config()).unwrap(),
            case.upload(&stream, 0).unwrap(),
        );
        let [destinations, bounds, offsets, slots] =
            [&[2, 3, 1][..], &[0, 3, 3, 4], &[1, 17, 40, 19], &[4, 5, 6, 7]]
                .map(|all| vector(&stream, all));
        let snapshots =
            Snapshots { cu_snapshots: bounds.view(), offsets: offsets.view(), slots: slots.view() };
        let op = call
            .prefill(cache.layer_mut(0).unwrap())
            .unwrap()
            .destination_indices(destinations.view());
        op.snapshots(snapshots).tier(tier).plan(&stream).unwrap().launch().unwrap();
        case.verify_outputs(&call.out(&stream).unwrap(), 1).unwrap();
        let stores =
            [(0, 40, 2), (1, 2, 3), (2, 20, 1), (0, 1, 4), (0, 17, 5), (0, 40, 6), (2, 19, 7)];
        assert_eq!(download_pool(&stream, &cache, 0).unwrap(), case.pool_after(stores));
    }
}

#[test]
fn a_step_can_take_in_the_last_ones_accepted_inputs_itself() {
    let stream = stream();
    for tier in TIERS {
        let first = ConvCase::random(&ConvConfig::new(8, 4).max_tokens(3), &[3, 3, 3], 0, 0);
        let mut cache = first.upload_pool(&stream, &first.cache_config()).unwrap();
        let mut call = first.upload(&stream, 0).unwrap();
        call.update(cache.layer_mut(0).unwrap(), Some(3))
            .unwrap()
            .speculative(true)
            .tier(tier)
            .plan(&stream)
            .unwrap()
            .launch()
            .unwrap();

        let pool =
            first.pool_after((0..3).map(|row| (row, [0, 1, 3][row], first.state_indices[row])));
        let second = ConvCase {
            x: Random::new(1).normal(DType::BF16, &[9, 8], 0.0, 1.0),
            pool,
            ..first.clone()
        };
        let (mut call, accepted) =
            (second.upload(&stream, 0).unwrap(), vector(&stream, &[-1, 1, 9]));
        let op = call.update(cache.layer_mut(0).unwrap(), Some(3)).unwrap().speculative(true);
        op.accepted(accepted.view()).tier(tier).plan(&stream).unwrap().launch().unwrap();
        second.verify_outputs(&call.out(&stream).unwrap(), 1).unwrap();
        assert_eq!(download_pool(&stream, &cache, 0).unwrap(), with_pending(&second));
    }
}

#[test]
fn the_history_follows_accept_materialize_commit_and_copy_in_every_layer() {
    let stream = stream();
    for (channels, replays) in [(8, true), (5, true), (8, false), (5, false)] {
        let case = ConvCase {
            state_indices: vec![0, 1],
            ..ConvCase::random(&ConvConfig::new(channels, 4).max_tokens(4), &[4, 4], 2, 0)
        };
        let mut config = case.cache_config();
        (config.layers, config.replay) = (2, replays.then(|| ReplayConfig::new(1).max_tokens(4)));
        let (mut cache, mut records) = (
            StateCache::new(&stream, &config).unwrap(),
            Records::new(&stream, &config, 2, 4, 1, DType::BF16).unwrap(),
        );
        let handles = [(); 4].map(|()| cache.allocate().unwrap());
        let mut conv = case.upload(&stream, 0).unwrap();
        let scan = Case {
            state_indices: vec![0, 1],
            ..Case::random(Model::new(1, 1, 1, 1), &[4, 4], 0, 0)
        };
        let mut scan = scan.upload_operands(&stream, Placement::default()).unwrap();
        for layer in 0..2 {
            case.pool
                .write_to(&stream, cache.layer_mut(layer).unwrap().conv_states().unwrap())
                .unwrap();
            conv.update(cache.layer_mut(layer).unwrap(), Some(4))
                .unwrap()
                .speculative(true)
                .plan(&stream)
                .unwrap()
                .launch()
                .unwrap();
            let op = if replays {
                scan.replay(cache.layer_mut(layer).unwrap())
            } else {
                scan.verify(cache.layer(layer).unwrap(), &mut records)
            };
            op.unwrap().tokens(4).plan(&stream).unwrap().launch().unwrap();
        }

        // Row 0 keeps three tokens, of which the first ends a block. Row 1 keeps none.
        let a = Tensor::zeros(&stream, DType::F32, &[2, 1]).unwrap();
        let [slots, counts, boundaries, ones] =
            [[0, 1], [3, 0], [2, -1], [1, 1]].map(|all| vector(&stream, &all));
        if replays {
            let op = Materialize::new(&mut cache, a.view(), slots.view())
                .destination_indices(boundaries.view());
            op.accepted(ones.view()).plan(&stream).unwrap().launch().unwrap();
            Accept::new(&mut cache, slots.view(), counts.view())
                .plan(&stream)
                .unwrap()
                .launch()
                .unwrap();
        } else {
            let (table, computed) = (
                Tensor::from_slice(&stream, &[2, 2], &[2, 0, 1, 1]).unwrap(),
                vector(&stream, &[7, 7]),
            );
            let rows = VerifiedRows::new(slots.view()).aligned(Blocks {
                table: table.view(),
                computed: computed.view(),
                block_size: 8,
            });
            Commit::new(&mut cache, &records, a.view(), rows, counts.view())
                .plan(&stream)
                .unwrap()
                .launch()
                .unwrap();
        }
        cache.copy(&stream, handles[0], handles[3]).unwrap();

        let expected = case.pool_after([(0, 3, 0), (0, 1, 2), (0, 3, 3)]);
        for (layer, slot) in (0..8).map(|i| (i / 4, i % 4)) {
            let history = 2 * 3 * channels;
            assert_eq!(
                download_pool(&stream, &cache, layer).unwrap().row(slot)[..history],
                expected.row(slot)[..history],
                "slot {slot}"
            );
        }
    }
}

#[test]
fn bad_rows_are_skipped_and_bad_arguments_refused() {
    let stream = stream();
    let good = ConvCase {
        state_indices: vec![0, -1],
        ..ConvCase::random(&ConvConfig::new(8, 4), &[5, 6], 0, 0)
    };
    for (tier, is_prefill) in TIERS.into_iter().flat_map(|tier| [(tier, false), (tier, true)]) {
        let mut cache = good.upload_pool(&stream, &good.cache_config()).unwrap();
        let mut call =
            ConvCase { state_indices: vec![0, if is_prefill { 2 } else { 1 }], ..good.clone() }
                .upload(&stream, 0)
                .unwrap();
        let layer = cache.layer_mut(0).unwrap();
        let plan = if is_prefill {
            call.prefill(layer).unwrap().tier(tier).plan(&stream)
        } else {
            call.update(layer, Some(5)).unwrap().tier(tier).plan(&stream)
        };
        plan.unwrap().launch().unwrap();
        let expected = if is_prefill { Fault::SlotOutOfRange } else { Fault::TooManyTokens };
        assert!(
            matches!(stream.synchronize(), Err(Error::SkippedRow { row: 1, fault, .. }) if fault == expected)
        );
        good.verify_outputs(&call.out(&stream).unwrap(), 1).unwrap();
        assert_eq!(download_pool(&stream, &cache, 0).unwrap(), good.pool_after(good.live_rows()));
    }

    let mut call = good.upload(&stream, 0).unwrap();
    let mut refused = |conv: Option<ConvConfig>, argument, detail| {
        let mut config = good.cache_config();
        config.conv = conv;
        let mut cache = StateCache::new(&stream, &config).unwrap();
        assert_invalid(
            call.update(cache.layer_mut(0).unwrap(), Some(6))
                .unwrap()
                .speculative(true)
                .plan(&stream),
            argument,
            detail,
        );
    };
    refused(None, "layer", "have a conv state");
    refused(Some(ConvConfig::new(8, 4)), "layer", "to speculate");
    refused(Some(ConvConfig::new(8, 4).max_tokens(5)), "tokens", "1..=5");
    refused(Some(ConvConfig::new(9, 4).max_tokens(6)), "x", "[11, 9]");
    refused(Some(ConvConfig::new(8, 3).max_tokens(6)), "weight", "[8, 3]");
}
