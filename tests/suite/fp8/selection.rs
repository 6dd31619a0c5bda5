//! How a layer chooses its kernel.

use ferromamba::fp8::{
    DynamicKernel, GeneralKernel, Linear, LinearCall, LinearConfig, LinearKernel, PersistentKernel,
    Scaling, SwapAbKernel, WeightScaling,
};
use ferromamba::harness::fp8::LinearCase;
use ferromamba::harness::plans::{Choice, likely_choices};
use ferromamba::{Card, DType, Device, Plan, Stream};

use crate::support::{stream, stream_of};

/// A user's kernel, which gives one answer to both questions.
struct Answers(Option<&'static str>);

impl LinearKernel for Answers {
    fn name(&self) -> String {
        "mine".into()
    }

    fn is_supported(&self, _: Option<(u32, u32)>) -> Result<(), String> {
        self.0.map_or(Ok(()), |reason| Err(reason.into()))
    }

    fn can_implement(&self, _: &LinearConfig) -> Result<(), String> {
        self.is_supported(None)
    }

    fn plan<'a>(&self, call: &LinearCall<'a>) -> ferromamba::Result<Plan<'a>> {
        GeneralKernel::default().plan(call)
    }
}

/// The kernels of a call from bf16, and why faster ones declined.
fn choice(stream: &Stream, layer: &Linear, tokens: usize, margin: usize) -> (String, String) {
    let case = LinearCase::random(layer.config().clone(), tokens, 0).unwrap();
    let mut call = case.upload(stream, layer, margin).unwrap();
    let plan = call.plan(stream, layer, false).unwrap();
    (plan.kernels().collect::<Vec<_>>().join(" "), plan.declined().unwrap_or_default().into())
}

#[test]
fn a_dynamic_kernel_combines_its_parts_reasons() {
    let expected = [
        (None, None, None),
        (Some("r1"), None, Some("base V due to r1")),
        (None, Some("r2"), Some("fallback V due to r2")),
        (Some("r1"), Some("r2"), Some("base V due to r1; fallback V due to r2")),
    ];
    for (base, fallback, reason) in expected {
        let kernel = DynamicKernel::new(Answers(base), Answers(fallback), 32);
        let with = |verb| reason.map(|reason| reason.replace('V', verb));
        assert_eq!(kernel.is_supported(None).err(), with("is not supported"));
        assert_eq!(kernel.can_implement(&LinearConfig::new(8, 16)).err(), with("cannot implement"));
    }
}

#[test]
fn a_dynamic_kernel_chooses_at_each_call_unless_batch_invariant() {
    let stream = stream_of(90);
    let layer = |config| {
        let kernel = DynamicKernel::new(SwapAbKernel::default(), Answers(None), 32);
        Linear::with_kernels(stream.device(), config, vec![Box::new(kernel)]).unwrap()
    };
    let dynamic = layer(LinearConfig::new(64, 128));
    assert_eq!(choice(&stream, &dynamic, 1, 0).0, "gemm_narrow_8_fused");
    assert_eq!(choice(&stream, &dynamic, 31, 0).0, "quantize gemm_narrow_32");
    assert_eq!(choice(&stream, &dynamic, 32, 0).0, "quantize gemm_general");
    let invariant = layer(LinearConfig::new(64, 128).batch_invariant(true));
    assert_eq!(choice(&stream, &invariant, 1, 0).0, "quantize gemm_general");
}

#[test]
fn what_tma_cannot_take_goes_to_the_general_kernel_with_a_reason() {
    let stream = stream_of(90);
    let layer = |n, k| Linear::new(stream.device(), LinearConfig::new(n, k)).unwrap();
    let (kernels, declined) = choice(&stream, &layer(64, 128), 2100, 0);
    assert!(kernels.contains("gemm_wide") && declined.is_empty(), "{kernels} {declined}");
    for (layer, margin, reason) in [
        (layer(64, 136), 0, "not 136"),
        (layer(63, 128), 0, "not 63"),
        (layer(64, 128), 1, "`out` needs"),
    ] {
        let (kernels, declined) = choice(&stream, &layer, 300, margin);
        assert!(
            kernels.ends_with("gemm_general") && declined.contains(reason),
            "{kernels} {declined}"
        );
    }
}

#[test]
fn with_no_kernel_the_error_lists_every_reason() {
    let device = stream().device().clone();
    let config = LinearConfig::new(64, 128).scaling(WeightScaling::Block, Scaling::PerGroup(64));
    let kernels: Vec<Box<dyn LinearKernel>> =
        vec![Box::new(Answers(Some("busy"))), Box::new(GeneralKernel::default())];
    let error = Linear::with_kernels(&device, config, kernels).unwrap_err().to_string();
    assert!(
        error.contains(
            "mine: busy; the general kernel: it takes activations in groups of 128, not 64"
        ),
        "{error}"
    );
}

#[test]
fn each_kernel_knows_its_devices() {
    let supports = |kernel: &dyn LinearKernel| {
        [Some((7, 5)), Some((8, 9)), Some((9, 0)), Some((10, 0)), None]
            .map(|cc| kernel.is_supported(cc).is_ok())
    };
    assert_eq!(supports(&SwapAbKernel::default()), [false, false, true, false, true]);
    assert_eq!(supports(&PersistentKernel::default()), [false, false, true, false, true]);
    assert_eq!(supports(&GeneralKernel::default()), [false, true, true, true, true]);
}

#[test]
fn the_cost_model_fills_a_whole_card() {
    let device = Device::emulating(Card::sm(90).unwrap().multiprocessors(132), 0).unwrap();
    let best = |operands, shape| likely_choices(&device, [operands; 2], shape)[0].0;
    for operands in [DType::F8E4M3, DType::BF16] {
        // Few tiles and a long K: only a split gives most SMs something to stream.
        for [m, n, k] in [[1, 2112, 7168], [40, 1024, 8192], [96, 5120, 25600]] {
            let choice @ Choice::Narrow { row, split, .. } = best(operands, [m, n, k]) else {
                panic!("{m} tokens got the wide kernel");
            };
            let blocks = m.div_ceil(row.tokens) * n.div_ceil(row.features) * split as usize;
            assert!(row.tokens >= m && blocks >= 64, "{choice}");
        }
    }
    // Tiles of 192 would leave a second round 70% full.
    let Choice::Wide { row, .. } = best(DType::BF16, [2048, 2560, 5120]) else { panic!("narrow") };
    assert_eq!(row.features, 160);
}

#[test]
fn other_cards_stream_few_tokens_and_tile_many_whatever_their_size() {
    for (sm, multiprocessors) in [(80, 108), (86, 20), (89, 58), (100, 148), (120, 48)] {
        let device =
            Device::emulating(Card::sm(sm).unwrap().multiprocessors(multiprocessors), 0).unwrap();
        for operands in [[DType::F8E4M3; 2], [DType::F16; 2], [DType::BF16, DType::F8E4M3]] {
            let best = |m| likely_choices(&device, operands, [m, 2112, 7168])[0].0;
            let choice @ Choice::Streaming { row, split, .. } = best(1) else { panic!("tiled") };
            let blocks = 2112 * split as usize / (8 * row.features);
            assert!(row.tokens == 8 && 4 * blocks >= 3 * multiprocessors, "{sm}: {choice}");
            assert!(matches!(best(2048), Choice::Tiled { .. }), "{sm}: {}", best(2048));
        }
    }
}
