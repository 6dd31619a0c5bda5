//! Random lives of requests, against the f64 recurrence.

use ferromamba::cache::{CacheConfig, ReplayConfig};
use ferromamba::harness::states::STATE_TYPES;
use ferromamba::{DType, Tier};
use proptest::prelude::*;

use super::rig::Rig;
use super::{ODD, SMALL, config};
use crate::support::{cases, seeded_stream};

const SLOTS: i32 = 3;

#[derive(Clone, Debug)]
enum Event {
    /// Frees a slot and gives it to a new request, whose prompt may be empty.
    Admit(i32, usize),
    Prefill(i32, usize),
    /// Each slot's length and accepted count.
    Speculate(Vec<(usize, i32)>),
    Decode,
    Reset(i32),
    Fork(i32, i32),
    Export(i32),
    Import(i32),
    Materialize(i32, i32),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        1 => (0..SLOTS, 0..20usize).prop_map(|(slot, len)| Event::Admit(slot, len)),
        1 => (0..SLOTS, 0..70usize).prop_map(|(slot, len)| Event::Prefill(slot, len)),
        5 => prop::collection::vec((0..=4usize, -1..6), SLOTS as usize).prop_map(Event::Speculate),
        2 => Just(Event::Decode),
        1 => (0..SLOTS).prop_map(Event::Reset),
        1 => (0..SLOTS, 0..SLOTS).prop_map(|(from, to)| Event::Fork(from, to)),
        1 => (0..SLOTS).prop_map(Event::Export),
        1 => (0..SLOTS).prop_map(Event::Import),
        1 => (0..SLOTS, 0..SLOTS).prop_map(|(from, to)| Event::Materialize(from, to)),
    ]
}

fn live(mut rig: Rig, events: &[Event]) {
    let (replays, mut offloaded) = (rig.records.is_none(), None);
    let speculate = |rig: &mut Rig, rows: &[(usize, i32)]| {
        rig.step(&(0..).zip(rows).map(|(slot, row)| (slot, row.0)).collect::<Vec<_>>(), false);
        let counts: Vec<_> = (0..).zip(rows).map(|(slot, row)| [slot, row.1]).collect();
        if replays { rig.accept(&counts) } else { rig.commit(&counts) }
    };
    for event in events {
        match *event {
            Event::Admit(slot, len) => {
                rig.reuse(slot);
                if len > 0 {
                    rig.prefill(&[(slot, len)], false)
                }
            }
            Event::Prefill(slot, len) => rig.prefill(&[(slot, len)], true),
            Event::Reset(slot) => rig.reset(slot),
            Event::Speculate(ref rows) => speculate(&mut rig, rows),
            Event::Decode if replays => rig.step(&[(2, 1), (0, 1), (-1, 1), (1, 1)], true),
            Event::Decode => speculate(&mut rig, &[(1, 1); SLOTS as usize]),
            Event::Materialize(from, to) if replays => rig.materialize(&[[from, to]], None),
            Event::Fork(from, to) | Event::Materialize(from, to) => rig.copy(from, to),
            Event::Export(slot) => {
                offloaded = Some((rig.export(&[slot]), rig.shadows[slot as usize].clone()))
            }
            Event::Import(slot) => {
                if let Some((file, shadows)) = &offloaded {
                    rig.cache.import(&rig.stream, &[rig.handle(slot)], file).unwrap();
                    rig.shadows[slot as usize].clone_from(shadows);
                }
            }
        }
    }
    // Every slot's whole state shows in one more step.
    speculate(&mut rig, &[(1, 1); SLOTS as usize]);
}

proptest! {
    #![proptest_config(cases(3))]

    #[test]
    fn every_state_type_follows_the_recurrence(events in prop::collection::vec(event(), 12..20), window in 4..10usize, seed: u64) {
        for (index, dtype) in STATE_TYPES.into_iter().enumerate() {
            for (model, tier) in [(SMALL, Tier::Tuned), (ODD, Tier::General)] {
                let mut config = config(model, 2, SLOTS as usize, dtype);
                let can_dither = !matches!(dtype, DType::F32 | DType::BF16);
                config.stochastic_rounding = (can_dither && tier == Tier::Tuned && seed % 2 == 0).then_some(seed);
                let rig = |config: &CacheConfig| Rig::new(seeded_stream(seed), model, config, Some(tier));
                live(rig(&config.clone().replay(ReplayConfig::new(model.groups).window(window).max_tokens(4))), &events);
                if index == window % STATE_TYPES.len() {
                    live(rig(&config).with_records(SLOTS as usize, 4), &events);
                }
            }
        }
    }
}

/// Stores come so often here that a state stays close to its last codes.
#[test]
fn stochastic_rounding_meets_its_bound_close_to_the_grid() {
    use Event::{Admit, Decode, Materialize, Speculate};
    let events = [
        Decode,
        Admit(0, 1),
        Speculate(vec![(0, 0), (0, 0), (1, 1)]),
        Speculate(vec![(0, 0), (0, 3), (3, 4)]),
        Admit(1, 14),
        Decode,
        Speculate(vec![(1, 0), (4, -1), (4, 3)]),
        Decode,
        Speculate(vec![(4, 3), (3, -1), (3, 3)]),
        Speculate(vec![(2, -1), (2, 1), (0, -1)]),
        Speculate(vec![(0, 5), (1, 5), (4, 1)]),
        Materialize(2, 1),
    ];
    let config = config(SMALL, 2, SLOTS as usize, DType::F8E4M3)
        .stochastic_rounding(1_749_191_351_794_359_430)
        .replay(ReplayConfig::new(1).window(7).max_tokens(4));
    live(Rig::new(seeded_stream(0), SMALL, &config, Some(Tier::Tuned)), &events);
}
