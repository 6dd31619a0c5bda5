//! The coordinator's protocol.

use std::collections::HashMap;

use ferromamba::harness::states::Stored;
use ferromamba::ssd::{
    Blocks, Coordinator, Mamba2Group, Mamba2Step, Recoverable, RequestTables, Sampled, VerifiedRows,
};
use ferromamba::{DType, Result, Stream, Tensor, View};

use super::rig::Rig;
use super::{SMALL, config, vector};
use crate::support::{assert_invalid, stream};

/// Another recurrence, whose states are a log of its commits. One with no name is attention.
#[derive(Clone)]
struct Logged(&'static str);

impl Recoverable<Vec<&'static str>> for Logged {
    fn supports_recovery(&self) -> bool {
        !self.0.is_empty()
    }

    fn commit(
        &self,
        log: &mut Vec<&'static str>,
        _: View<'_>,
        _: &Stream,
    ) -> Result<Option<VerifiedRows<'_>>> {
        log.push(self.0);
        Ok(None)
    }
}

fn groups(names: &[&[&[&str]]]) -> Vec<Vec<Vec<String>>> {
    let layers = |layers: &&[&str]| layers.iter().map(|&name| name.into()).collect();
    names.iter().map(|cache_group| cache_group.iter().map(layers).collect()).collect()
}

#[test]
fn a_step_commits_each_supporting_groups_first_layer_in_order_at_most_once() {
    let stream = stream();
    let metadata: HashMap<String, _> = [("0", "a"), ("1", "x"), ("2", ""), ("3", "b"), ("4", "c")]
        .map(|(layer, name)| (layer.into(), Logged(name)))
        .into();
    let all = groups(&[&[&["3"], &["2"]], &[&["0", "1"], &["4"]]]);
    let (counts, mut accepted, mut coordinator) =
        (vector(&stream, &[1]), vector(&stream, &[1]), Coordinator::default());
    let mut commit = |coordinator: &mut Coordinator<Logged>, sampled| {
        let tables = RequestTables {
            idx_mapping: counts.view(),
            state_columns: None,
            num_accepted: accepted.view_mut(),
        };
        let mut log = Vec::new();
        coordinator.commit_step(&mut log, sampled, tables, &stream).unwrap();
        log.concat()
    };
    let on_device = Sampled::Device(counts.view());
    assert_eq!(commit(&mut coordinator, on_device), "");

    coordinator.record_step(&metadata, &all, false).unwrap();
    assert_eq!([(); 2].map(|()| commit(&mut coordinator, on_device)), ["bac", ""]);

    coordinator.record_step(&metadata, &all, false).unwrap();
    assert_eq!(
        [Sampled::Host(1), on_device].map(|sampled| commit(&mut coordinator, sampled)),
        ["", ""]
    );

    // A capture, an empty list and a refused one each replace what was pending.
    for (later, for_capture) in
        [(all.clone(), true), (groups(&[&[&["2"]]]), false), (groups(&[&[&["0"], &["9"]]]), false)]
    {
        coordinator.record_step(&metadata, &all, false).unwrap();
        let is_refused = coordinator.record_step(&metadata, &later, for_capture).is_err();
        assert_eq!(
            (is_refused, commit(&mut coordinator, on_device)),
            (later[0].len() == 2 && !for_capture, String::new())
        );
    }
}

#[test]
fn mamba2_groups_commit_and_in_align_mode_update_the_tables() {
    let stream = stream();
    let (mut states, mut before, mut expected) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..3 {
        let mut rig = Rig::new(stream.clone(), SMALL, &config(SMALL, 1, 2, DType::F32), None)
            .with_records(1, 4);
        let seed = rig.seed;
        rig.step(&[(0, 4)], false);
        rig.seed = seed;
        expected.push(rig.case(0, &[(0, 4)]).state_after(0, 3));
        before.push(Stored::download(&stream, rig.cache.layer(0).unwrap()).unwrap());
        states.push(Mamba2Group { cache: rig.cache, records: rig.records.unwrap(), a: rig.a });
    }
    let table = Tensor::from_slice(&stream, &[1, 2], &[0, 1]).unwrap();
    let [slots, computed, counts, mapping, mut columns, mut accepted] =
        [0, 8, 3, 0, 0, 3].map(|value| vector(&stream, &[value]));
    let in_place = VerifiedRows::new(slots.view());
    let aligned =
        in_place.aligned(Blocks { table: table.view(), computed: computed.view(), block_size: 8 });
    let steps = [Some(in_place), None, Some(aligned)].into_iter().enumerate();
    let metadata: HashMap<_, _> =
        steps.map(|(group, rows)| (group.to_string(), Mamba2Step { group, rows })).collect();

    let mut coordinator = Coordinator::default();
    coordinator.record_step(&metadata, &groups(&[&[&["0"], &["1"]], &[&["2"]]]), false).unwrap();
    let tables = RequestTables {
        idx_mapping: mapping.view(),
        state_columns: Some(columns.view_mut()),
        num_accepted: accepted.view_mut(),
    };
    coordinator
        .commit_step(&mut states[..], Sampled::Device(counts.view()), tables, &stream)
        .unwrap();

    let after: Vec<_> = states
        .iter()
        .map(|group| Stored::download(&stream, group.cache.layer(0).unwrap()).unwrap())
        .collect();
    after[0].slot(0).verify(&expected[0], states[0].cache.config()).unwrap();
    after[2].slot(1).verify(&expected[2], states[2].cache.config()).unwrap();
    assert_eq!((&after[1], after[2].slot(0)), (&before[1], before[2].slot(0)));
    assert_eq!(
        [&columns, &accepted].map(|table| table.view().to_vec::<i32>(&stream).unwrap()),
        [[1], [1]]
    );

    coordinator.record_step(&metadata, &groups(&[&[&["2"]]]), false).unwrap();
    let tables = RequestTables {
        idx_mapping: mapping.view(),
        state_columns: None,
        num_accepted: accepted.view_mut(),
    };
    assert_invalid(
        coordinator.commit_step(&mut states[..], Sampled::Device(counts.view()), tables, &stream),
        "state_columns",
        "align mode",
    );
}
