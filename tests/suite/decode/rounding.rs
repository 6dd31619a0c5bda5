//! Stochastic rounding, and drift over many steps.

use ferromamba::cache::{CacheConfig, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::drift::measure_drift;
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::{DType, Graph, Stream, Tier};

use super::rig::Rig;
use super::{SMALL, config, with_ring};
use crate::support::{TIERS, assert_invalid, stream};

/// The plain step of f16, and the flush of each type that can round at random.
fn configs() -> Vec<CacheConfig> {
    let rings =
        [DType::F16, DType::I8, DType::F8E4M3].map(|dtype| with_ring(SMALL, 1, dtype, [1, 1]));
    [config(SMALL, 1, 1, DType::F16)]
        .into_iter()
        .chain(rings)
        .map(|config| config.stochastic_rounding(7))
        .collect()
}

/// A graph that stores a state of zeros plus one token. Its values are exact in every kernel.
struct Store {
    stream: Stream,
    cache: StateCache<'static>,
    graph: Graph,
    exact: HostTensor,
}

impl Store {
    fn new(config: &CacheConfig, tier: Tier) -> Self {
        let stream = stream();
        let mut case = Case {
            dt_softplus: false,
            dt_bias: None,
            has_initial_states: None,
            ..Case::random(SMALL, &[1], 0, 0)
        };
        case.dt.set(0, 0.5);
        let mut cache = StateCache::new(&stream, config).unwrap();
        let (slot, mut operands) = (
            cache.allocate().unwrap(),
            case.upload_operands(&stream, Placement::default()).unwrap(),
        );
        let graph = stream.capture(|| {
            cache.reset(&stream, slot)?;
            if config.replay.is_none() {
                return operands.decode(cache.layer_mut(0)?)?.tier(tier).plan(&stream)?.launch();
            }
            (0..2).try_for_each(|_| {
                operands
                    .replay(cache.layer_mut(0)?)?
                    .accept_all(true)
                    .tier(tier)
                    .plan(&stream)?
                    .launch()
            })
        });
        Self { graph: graph.unwrap(), stream, cache, exact: case.state_after(0, 1) }
    }

    fn draw(&self) -> HostTensor {
        self.graph.replay().unwrap();
        Stored::download(&self.stream, self.cache.layer(0).unwrap()).unwrap().values()
    }

    fn rewind(&mut self) {
        self.cache.rounding_counter().unwrap().copy_from_slice(&self.stream, &[0i64]).unwrap();
    }
}

#[test]
fn replays_of_a_graph_differ_and_rewinding_the_counter_repeats_them_in_either_kernel() {
    for config in configs() {
        let [mut tuned, general] = TIERS.map(|tier| Store::new(&config, tier));
        let draws = [tuned.draw(), tuned.draw()];
        assert_ne!(draws[0], draws[1]);
        assert_eq!([general.draw(), general.draw()], draws);
        tuned.rewind();
        assert_eq!([tuned.draw(), tuned.draw()], draws);
        let tuned = Store::new(&config.stochastic_rounding(8), TIERS[0]);
        assert_ne!(tuned.draw(), draws[0]);
    }
}

#[test]
fn the_mean_of_many_draws_is_the_exact_value() {
    const DRAWS: usize = 64;
    for config in configs() {
        let store = Store::new(&config, Tier::Tuned);
        let errors: Vec<Vec<f64>> = (0..DRAWS)
            .map(|_| {
                store
                    .draw()
                    .to_f32()
                    .iter()
                    .zip(store.exact.to_f32())
                    .map(|(&drawn, exact)| f64::from((drawn - exact) * exact.signum()))
                    .collect()
            })
            .collect();
        let (all, len) = (errors.concat(), store.exact.len());
        let squares = all.iter().map(|error| error * error).sum::<f64>();
        // No bias away from zero or towards it, to four standard errors.
        assert!(all.iter().sum::<f64>().abs() < 4.0 * squares.sqrt(), "{:?}", config.dtype);
        // Nor in any element: independent, unbiased errors add up as their squares do.
        let of_sums =
            (0..len).map(|i| errors.iter().map(|draw| draw[i]).sum::<f64>().powi(2)).sum::<f64>();
        assert!(
            (0.8..1.25).contains(&(of_sums / squares)),
            "{:?}: {}",
            config.dtype,
            of_sums / squares
        );
    }
}

#[test]
fn stochastic_stores_stay_within_their_bound() {
    for (config, tier) in configs().iter().flat_map(|config| TIERS.map(|tier| (config, tier))) {
        let mut rig = Rig::new(stream(), SMALL, config, Some(tier));
        (0..3).for_each(|_| rig.step(&[(0, 1)], true));
    }
    assert_invalid(
        StateCache::new(&stream(), &config(SMALL, 1, 1, DType::BF16).stochastic_rounding(0)),
        "dtype",
        "stochastic",
    );
}

#[test]
#[cfg_attr(not(feature = "gpu"), ignore = "thousands of steps: GPU only")]
fn drift_is_bounded_early_and_late() {
    let runs = measure_drift(
        &stream(),
        ferromamba::cache::Recurrence::Mamba2,
        Model::new(32, 64, 128, 1),
        2048,
    )
    .unwrap();
    for run in runs.iter().filter(|run| run.memory == "typical") {
        // Twice what the type's own precision gives when rounding errors add up over the memory.
        let bound = match (run.state.as_str(), run.form) {
            ("f32", "plain") => 1.8e-3,
            ("f32" | "f16", _) => 3e-3,
            ("bf16", "plain") => 2e-2,
            ("bf16", _) => 6e-3,
            ("i8", _) => 2e-2,
            _ => 8e-2,
        };
        assert!(run.errors.iter().all(|&(_, error)| error < bound), "{run:?}");
    }
}
