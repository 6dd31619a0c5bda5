//! `ferromamba info`.

use anyhow::Result;
use ferromamba::cache::{
    CacheConfig, ConvConfig, Gather, Recurrence, ReplayConfig, Scatter, StateCache,
};
use ferromamba::fp8::{Linear, LinearConfig, QuantFp8, Scaling};
use ferromamba::harness::conv::ConvCase;
use ferromamba::harness::dense::DenseCase;
use ferromamba::harness::fp8::{LinearCase, Producer, QuantizeCase};
use ferromamba::harness::ssd::{Case, Model, Placement};
use ferromamba::harness::{HostTensor, delta};
use ferromamba::ssd::Batch;
use ferromamba::{DType, Plan, Stream, Tensor};

use crate::output::say;

/// One layer of each size that published models have.
const MODELS: [(&str, Model); 5] = [
    ("Codestral Mamba, Nemotron-H 8B", Model::new(128, 64, 128, 8)),
    ("Nemotron Nano v2", Model::new(128, 80, 128, 8)),
    ("Nemotron-H 56B", Model::new(256, 64, 256, 8)),
    ("Falcon-H1 7B", Model::new(24, 128, 256, 1)),
    ("Zamba2 7B", Model::new(112, 64, 64, 2)),
];

pub fn run(stream: &Stream) -> Result<()> {
    let info = stream.device().info();
    let (major, minor) = info.compute_capability;
    say!(
        "{}: compute capability {major}.{minor}, {} SMs, {} KiB of shared memory a block\n",
        info.name,
        info.multiprocessors,
        info.shared_bytes_per_block >> 10
    )?;
    for (name, model) in MODELS {
        let mut call = Case::random(model, &[2], 0, 0).upload(stream, Placement::default())?;
        show("ssd_prefill", &format!("{model} ({name})"), call.op()?.plan(stream))?;
    }
    let mut call = Case::random(MODELS[0].1, &[2], 0, 0)
        .cast(DType::F16)
        .upload(stream, Placement::default())?;
    show("ssd_prefill", &format!("{}, f16", MODELS[0].1), call.op()?.plan(stream))?;
    show_decode(stream)?;
    show_delta(stream)?;

    let mut cache = StateCache::new(stream, &CacheConfig::new(1, 1, [1, 64, 128]))?;
    let mut states = Tensor::zeros(stream, DType::F32, &[1, 1, 64, 128])?;
    let slots = Tensor::zeros(stream, DType::I32, &[1])?;
    show(
        "gather",
        "any shape",
        Gather::new(cache.layer(0)?, slots.view(), states.view_mut()).plan(stream),
    )?;
    show(
        "scatter",
        "any shape",
        Scatter::new(states.view(), slots.view(), cache.layer_mut(0)?).plan(stream),
    )?;
    show_fp8(stream)
}

fn show_decode(stream: &Stream) -> Result<()> {
    for (name, model) in MODELS {
        let (case, shape) = (Case::random(model, &[1], 0, 0), format!("{model} ({name})"));
        let mut operands = case.upload_operands(stream, Placement::default())?;
        let mut cache = StateCache::new(stream, &case.cache_config())?;
        show("decode", &shape, operands.decode(cache.layer_mut(0)?)?.plan(stream))?;
        let config = case.cache_config().dtype(DType::I8).replay(ReplayConfig::new(model.groups));
        let mut cache = StateCache::new(stream, &config)?;
        show("replay, INT8", &shape, operands.replay(cache.layer_mut(0)?)?.plan(stream))?;
    }
    let case = ConvCase::random(&ConvConfig::new(1024, 4), &[1], 0, 0);
    let (mut cache, mut call) =
        (case.upload_pool(stream, &case.cache_config())?, case.upload(stream, 0)?);
    let shape = "1024 channels, 4 taps";
    show("conv_prefill", shape, call.prefill(cache.layer_mut(0)?)?.plan(stream))?;
    show("conv_update", shape, call.update(cache.layer_mut(0)?, None)?.plan(stream))
}

fn show_delta(stream: &Stream) -> Result<()> {
    let (slots, cu_seqlens) =
        (Tensor::from_slice(stream, &[1], &[0])?, Tensor::from_slice(stream, &[2], &[0, 1])?);
    for (rule, recurrence, key_heads, shape) in [
        ("gdn", Recurrence::Gdn, 16, "k16v32 (Qwen3-Next)"),
        ("kda", Recurrence::Kda, 32, "h32 (Kimi Linear)"),
    ] {
        let case = delta::Case::random(recurrence, Model::new(32, 128, 128, key_heads), 1, 0);
        let (mut operands, mut cache) =
            (case.upload(stream)?, StateCache::new(stream, &case.cache_config(1))?);
        let batch = Batch { cu_seqlens: cu_seqlens.view(), state_indices: slots.view() };
        show(
            &format!("{rule}_prefill"),
            shape,
            operands.prefill(batch, cache.layer_mut(0)?)?.plan(stream),
        )?;
        show(
            &format!("{rule}_decode"),
            shape,
            operands.decode(slots.view(), cache.layer_mut(0)?)?.plan(stream),
        )?;
        let ring = ReplayConfig::new(key_heads);
        let mut cache = StateCache::new(stream, &case.cache_config(1).replay(ring))?;
        show(
            &format!("{rule}_replay"),
            shape,
            operands.replay(slots.view(), cache.layer_mut(0)?)?.plan(stream),
        )?;
    }
    Ok(())
}

fn show_fp8(stream: &Stream) -> Result<()> {
    let x = |columns| HostTensor::poisoned(DType::BF16, &[64, columns]);
    let groups = QuantFp8::new(Scaling::PerGroup(128));
    let weight = HostTensor::poisoned(DType::BF16, &[4096]);
    let quantizers = [
        ("quantize", "per tensor", QuantFp8::new(Scaling::PerTensor), Producer::Plain),
        ("quantize", "per token", QuantFp8::new(Scaling::PerToken), Producer::Plain),
        ("quantize", "groups of 128", groups, Producer::Plain),
        (
            "rms_norm",
            "groups of 128",
            groups,
            Producer::RmsNorm { weight, epsilon: 1e-6, residual: None },
        ),
        ("silu_mul", "groups of 128", groups, Producer::SiluMul),
    ];
    for (op, scaling, quant, producer) in quantizers {
        let mut call = QuantizeCase::new(quant, producer, x(4096)).upload(stream, 0)?;
        show(op, &format!("64 x 4096, {scaling}"), call.op()?.plan(stream))?;
    }
    for sizes @ [m, n, k] in [[1, 4096, 1024], [64, 4096, 1024], [1024, 4096, 1024]] {
        let shape = format!("{m} x {n} x {k}");
        for (op, weight_only) in [("linear", false), ("weight-only", true)] {
            let case = LinearCase::random(LinearConfig::new(n, k).weight_only(weight_only), m, 0)?;
            let layer = Linear::new(stream.device(), case.config.clone())?;
            show(op, &shape, case.upload(stream, &layer, 0)?.plan(stream, &layer, false))?;
        }
        show(
            "dense",
            &shape,
            DenseCase::random(DType::BF16, sizes, false).upload(stream)?.op(None).plan(stream),
        )?;
    }
    Ok(())
}

fn show(op: &str, shape: &str, plan: ferromamba::Result<Plan<'_>>) -> Result<()> {
    let choice = plan.map_or_else(
        |error| format!("none: {error}"),
        |plan| {
            let kernels = plan.kernels().collect::<Vec<_>>().join(" + ");
            let declined =
                plan.declined().map(|reason| format!(" (the tuned kernel declines: {reason})"));
            kernels + &declined.unwrap_or_default()
        },
    );
    say!("{op:<14} {shape:<48} {choice}")
}
