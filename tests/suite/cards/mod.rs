//! The kernels that other cards get: emulated, or forced on the GPU.

mod prefill;

use ferromamba::cache::{ReplayConfig, StateCache};
use ferromamba::harness::HostTensor;
use ferromamba::harness::probe::{self, Probe};
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::states::Stored;
use ferromamba::{DType, Stream, Tier};

use crate::support::stream_of;

#[test]
fn only_hopper_gets_the_kernels_that_need_it() {
    for capability in [80, 86, 89, 100, 120] {
        let stream = stream_of(capability);
        let reason = format!("needs compute capability 9.0, not {}.", capability / 10);
        // No plan stands in the way of a probe, so it is the device that refuses.
        let input = HostTensor::poisoned(DType::BF16, &[128, 128]);
        let refusal = probe::tiles(&stream, Probe::TmaLoad, &input, 0, 64).unwrap_err();
        assert!(refusal.to_string().contains(&reason), "{refusal}");
    }
}

#[test]
fn a_general_prefill_takes_no_more_shared_memory_than_the_card_has() {
    let case = Case::random(Model::new(1, 32, 1000, 1), &[3], 0, 0);
    case.verify(&case.run(&stream_of(86), Placement::default(), None).unwrap()).unwrap();
}

#[test]
fn the_fallbacks_give_what_the_instructions_do() {
    let (hopper, ampere) = (stream_of(90), stream_of(80));
    let floats = (0..1u32 << 14).map(|high| [0, 1, 1 << 17, !0 >> 14].map(|low| high << 18 | low));
    let codes = (0..256u32).filter(|code| code & 0x7f != 0x7f).map(|code| [code * 0x101, 0, 0, 0]);
    for (probe, operands) in
        [(Probe::PackE4m3, Vec::from_iter(floats)), (Probe::E4m3ToF16, codes.collect())]
    {
        let [theirs, ours] =
            [&hopper, &ampere].map(|stream| probe::lanes(stream, probe, &operands).unwrap());
        assert!(theirs == ours, "{probe:?}");
    }
    let elected = probe::lanes(&ampere, Probe::Elect, &[[0; 4]; 64]).unwrap();
    assert!(elected.chunks(32).all(|warp| warp.iter().sum::<u32>() == 1));
}

/// The outputs and the state after enough steps of one row to flush.
fn replayed(stream: &Stream, state: DType) -> (HostTensor, HostTensor) {
    let case = Case::random(Model::new(2, 64, 128, 1), &[4], 0, 0);
    let config =
        case.cache_config().dtype(state).replay(ReplayConfig::new(1).window(4).max_tokens(4));
    let mut cache = StateCache::new(stream, &config).unwrap();
    Stored::round(&case.pool, state).write_to(stream, cache.layer_mut(0).unwrap()).unwrap();
    let mut operands = case.upload_operands(stream, Placement::default()).unwrap();
    for _ in 0..3 {
        let op = operands.replay(cache.layer_mut(0).unwrap()).unwrap().tokens(4).accept_all(true);
        op.tier(Tier::Tuned).plan(stream).unwrap().launch().unwrap();
    }
    (
        operands.out(stream).unwrap(),
        Stored::download(stream, cache.layer(0).unwrap()).unwrap().values(),
    )
}

#[test]
fn ampere_replays_with_hoppers_bits() {
    let (hopper, ampere) = (stream_of(90), stream_of(80));
    for state in [DType::F32, DType::BF16, DType::F16, DType::I8, DType::F8E4M3] {
        assert_eq!(replayed(&ampere, state), replayed(&hopper, state), "{state}");
    }
}
