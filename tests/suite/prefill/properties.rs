//! Random lengths, shapes, slots, options and layouts against the reference.

use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::{Random, plans};
use ferromamba::{Card, DType, Tier};
use proptest::prelude::*;
use proptest::sample::select;

use crate::support::{cases, seeded_stream_of, sm, stream_of, stream_on};

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

#[derive(Clone, Debug)]
struct Row {
    len: usize,
    is_padding: bool,
    has_initial_state: bool,
    /// Where its snapshots are, as fractions of its length.
    snapshots: Vec<f32>,
}

#[derive(Clone, Debug)]
struct Options {
    /// The types of the state, of dt, and of A, D and dt_bias.
    dtypes: [DType; 3],
    /// z, D, D for each dimension, a limit, separate destinations, a null slot.
    flags: [bool; 6],
    unused_tokens: usize,
    seed: u64,
}

fn rows(longest: usize) -> impl Strategy<Value = Vec<Row>> {
    let len = prop_oneof![3 => 0..longest, 1 => select(&[0, 1, 15, 16, 17, 63, 64, 65, 128])];
    let snapshots = prop_oneof![Just(vec![]), prop::collection::vec(0f32..1.0, 1..4)];
    let row = (len, prop::bool::weighted(0.15), any::<bool>(), snapshots).prop_map(
        |(len, is_padding, has_initial_state, snapshots)| Row {
            len,
            is_padding,
            has_initial_state,
            snapshots,
        },
    );
    prop::collection::vec(row, 1..6)
}

fn options() -> impl Strategy<Value = Options> {
    ([(); 3].map(|()| select(&FLOATS)), any::<[bool; 6]>(), 1..40usize, any::<u64>()).prop_map(
        |(dtypes, flags, unused_tokens, seed)| Options { dtypes, flags, unused_tokens, seed },
    )
}

fn build(model: Model, activations: DType, rows: &[Row], options: &Options) -> Case {
    let [state_type, dt_type, head_type] = options.dtypes;
    let [has_z, has_d, d_by_dimension, has_limit, has_destinations, has_null_slot] = options.flags;
    let lengths: Vec<_> = rows.iter().map(|row| row.len).chain([options.unused_tokens]).collect();
    let mut case = Case::random(model, &lengths, 4 * rows.len(), options.seed);
    case.cu_seqlens.pop();

    let mut random = Random::new(!options.seed);
    let mut slots = random.permutation(case.pool.shape[0]).into_iter();
    let mut next_slot = || slots.next().unwrap();
    case.null_slot = has_null_slot.then(|| next_slot() as usize);
    let padding = case.null_slot.map_or(-1, |slot| slot as i32);
    case.state_indices =
        rows.iter().map(|row| if row.is_padding { padding } else { next_slot() }).collect();
    case.destination_indices = has_destinations.then(|| rows.iter().map(|_| next_slot()).collect());
    case.has_initial_states = Some(rows.iter().map(|row| row.has_initial_state.into()).collect());
    let snapshots = |row: &Row| {
        let offset = |fraction: &f32| (fraction * row.len as f32).round() as i32;
        let mut entries: Vec<_> =
            row.snapshots.iter().map(|at| (offset(at), next_slot())).collect();
        entries.sort();
        entries
    };
    case.snapshots = Some(rows.iter().map(snapshots).collect());

    let d_shape = [model.heads, model.headdim];
    case.d = has_d
        .then(|| random.normal(head_type, &d_shape[..1 + usize::from(d_by_dimension)], 1.0, 0.25));
    case.z = has_z.then(|| random.normal(activations, &case.x.shape, 0.0, 1.0));
    case.dt_limit = if has_limit { [0.005, 0.05] } else { case.dt_limit };
    [case.x, case.b, case.c] = [&case.x, &case.b, &case.c].map(|tensor| tensor.cast(activations));
    (case.pool, case.dt, case.a) =
        (case.pool.cast(state_type), case.dt.cast(dt_type), case.a.cast(head_type));
    case.dt_bias = case.dt_bias.map(|bias| bias.cast(head_type));
    case
}

/// Runs a case twice, with different schedules on the emulator.
fn check(
    case: &Case,
    placement: Placement,
    (sm, tier): (u32, Tier),
    seed: u64,
) -> Result<(), TestCaseError> {
    let outcome = case.run(&seeded_stream_of(sm, seed), placement, Some(tier))?;
    case.verify(&outcome).map_err(|error| TestCaseError::fail(error.to_string()))?;
    prop_assert_eq!(case.run(&seeded_stream_of(sm, !seed), placement, Some(tier))?, outcome);
    Ok(())
}

proptest! {
    #![proptest_config(cases(40))]

    #[test]
    fn the_tuned_kernel_is_right_and_repeatable(
        groups in 1..3usize,
        heads_per_group in 1..5usize,
        (sm, activations) in (select(vec![sm(), sm(), 86]), select(&[DType::BF16, DType::F16])),
        rows in rows(330),
        options in options(),
        (margin, slot_gap, wide_indices) in (0..3usize, 0..3usize, any::<bool>()),
    ) {
        let case = build(Model::new(groups * heads_per_group, 64, 128, groups), activations, &rows, &options);
        let placement = Placement { margin: 8 * margin, slot_gap: 8 * slot_gap, wide_indices };
        check(&case, placement, (sm, Tier::Tuned), options.seed)?;
    }

    #[test]
    fn the_general_kernel_is_right_and_repeatable(
        groups in 1..3usize,
        heads_per_group in 1..4usize,
        headdim in select(&[7, 16, 32, 33, 80, 128]),
        dstate in select(&[1, 5, 16, 64, 65, 128, 256]),
        activations in select(&[DType::BF16, DType::F16]),
        rows in rows(50),
        options in options(),
        (margin, slot_gap, wide_indices) in (0..4usize, 0..4usize, any::<bool>()),
    ) {
        let case = build(Model::new(groups * heads_per_group, headdim, dstate, groups), activations, &rows, &options);
        check(&case, Placement { margin, slot_gap, wide_indices }, (sm(), Tier::General), options.seed)?;
    }
}

#[test]
fn every_published_shape_takes_the_tuned_kernel() {
    for (headdim, dstate) in [(80, 128), (64, 64), (32, 64), (64, 256), (128, 256)] {
        let mut case = Case::random(Model::new(2, headdim, dstate, 1), &[70, 0, 3, 9], 1, 0);
        let mut random = Random::new(1);
        (case.z, case.d) = (
            Some(random.normal(DType::BF16, &case.x.shape, 0.0, 1.0)),
            Some(random.normal(DType::F32, &case.x.shape[1..], 1.0, 1.0)),
        );
        case.state_indices[3] = -1;
        for (sm, dtype) in
            [(90, DType::BF16), (90, DType::F16), (86, DType::BF16), (120, DType::F16)]
        {
            let case = case.clone().cast(dtype);
            case.verify(
                &case.run(&stream_of(sm), Placement::default(), Some(Tier::Tuned)).unwrap(),
            )
            .unwrap();
        }
    }
}

#[test]
fn a_split_sequence_has_the_bits_of_an_unsplit_one() {
    // The fewest SMs with which each split is the best for some number of items.
    let stream = stream_on(Card::sm(90).unwrap().multiprocessors(12));
    let run = |case: &Case, expected: [u32; 2]| {
        let mut call = case.upload(&stream, Placement::default()).unwrap();
        let plan = call.op().unwrap().plan(&stream).unwrap();
        assert_eq!(plans::prefill_split(&plan), Some(expected));
        plan.launch().unwrap();
        call.outcome(&stream).unwrap()
    };
    // Alone, the rows' heads leave much of the device idle. Among padding rows they do not.
    let padding = stream.device().info().multiprocessors;
    for (expected @ [parts, bundle], [headdim, dstate], lengths) in [
        ([4, 1], [64, 128], &[640][..]),
        ([3, 1], [80, 64], &[257]),
        ([2, 1], [16, 256], &[300]),
        ([2, 2], [16, 128], &[1300]),
        ([2, 3], [16, 256], &[1800]),
        // The short rows have no first part.
        ([2, 3], [16, 64], &[5400, 0, 70]),
    ] {
        let most_items = bundle * plans::clusters_at_once(stream.device(), parts + bundle - 1);
        let heads = most_items as usize / (lengths.len() * usize::div_ceil(headdim, 64));
        let model = Model::new(heads, headdim, dstate, 1);
        let rows = lengths.len();
        let mut snapshots = vec![Vec::new(); rows];
        snapshots[0] = [1, 200, 256].into_iter().zip(rows as i32..).collect();
        let split = Case {
            state_indices: (0..rows as i32).collect(),
            snapshots: Some(snapshots),
            ..Case::random(model, lengths, 3, 0)
        };
        let mut whole = split.clone();
        whole.cu_seqlens.resize(rows + 1 + padding, split.cu_seqlens[rows]);
        whole.state_indices.resize(rows + padding, -1);
        whole.has_initial_states.as_mut().unwrap().resize(rows + padding, 0);
        whole.snapshots.as_mut().unwrap().resize(rows + padding, Vec::new());
        let outcome = run(&split, expected);
        split.verify(&outcome).unwrap();
        assert_eq!(outcome, run(&whole, [1, 1]));
    }
}

#[test]
fn rows_far_longer_than_the_rest_leave_no_item_undone() {
    for sm in [90, 86] {
        let stream = stream_on(Card::sm(sm).unwrap().multiprocessors(8));
        let (heads, mut lengths) = (stream.device().info().multiprocessors / 4, vec![3; 13]);
        (lengths[4], lengths[9]) = (500, 400);
        let case = Case::random(Model::new(heads, 16, 64, 1), &lengths, 0, 0);
        case.verify(&case.run(&stream, Placement::default(), Some(Tier::Tuned)).unwrap()).unwrap();
    }
}

#[test]
fn a_tokens_own_term_may_cancel_against_the_skip() {
    let mut case = Case {
        has_initial_states: None,
        dt_softplus: false,
        dt_bias: None,
        ..Case::random(Model::new(1, 64, 128, 1), &[1], 0, 0)
    };
    case.dt.set(0, 0.1);
    let own: f32 = (0..128).map(|n| case.b.get(n) * case.c.get(n)).sum::<f32>() * case.dt.get(0);
    case.d = Some(ferromamba::harness::HostTensor::vector(&[-0.99 * own]));
    super::verified(&case);
}
