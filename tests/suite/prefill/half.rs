//! Activations of f16, whose range the state and the weights may be far outside.

use ferromamba::harness::HostTensor;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::{DType, Tier};

use super::part;
use crate::support::{F16_EXTREMES, stream_of, stretch};

#[test]
fn states_and_weights_may_be_far_outside_its_range() {
    for (sm, dstate) in [(90, 128), (90, 256), (86, 64)] {
        for extreme in F16_EXTREMES {
            let mut case = Case::random(Model::new(1, 32, dstate, 1), &[150], 0, 0);
            stretch(&mut case, extreme);
            let size = extreme[0] * extreme[1] * extreme[3];
            case.pool =
                HostTensor::from_fn(DType::F32, &case.pool.shape, |i| case.pool.get(i) * size);
            let run = |case: &Case| {
                case.run(&stream_of(sm), Placement::default(), Some(Tier::Tuned)).unwrap()
            };
            let whole = run(&case);
            case.verify(&whole).unwrap_or_else(|error| panic!("{sm}, {extreme:?}: {error}"));
            // A prompt that is cut has the same bits, although its state is then counted in other units.
            let first = run(&part(&case, 0, 0..64));
            let rest = run(&Case { pool: first.pool, ..part(&case, 0, 64..150) });
            assert_eq!((rest.out, rest.pool), (whole.out.rows(64..150), whole.pool));
        }
    }
}

#[test]
fn one_row_of_the_state_does_not_set_the_unit_of_another() {
    for sm in [90, 86] {
        let clean = Case::random(Model::new(1, 16, 64, 1), &[70], 0, 0).cast(DType::F16);
        let mut spoilt = clean.clone();
        spoilt.pool.set(3 * 64, 1e30);
        spoilt.pool.set(11 * 64, f32::INFINITY);
        let [expected, out]: [HostTensor; 2] = [clean, spoilt].map(|case| {
            case.run(&stream_of(sm), Placement::default(), Some(Tier::Tuned)).unwrap().out
        });
        assert!(
            (0..out.len()).all(|i| [3, 11].contains(&(i % 16)) || out.get(i) == expected.get(i))
        );
    }
}
